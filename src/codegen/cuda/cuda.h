// Kernels for NVIDIA GPUs.
#pragma once

#include "base/util.h"
#include "codegen/codegen.h"

namespace flyback::codegen::cuda {

std::vector<Candidate> candidates(const Job& job);

// One for each family of kernels.
std::vector<Candidate> light_candidates(const Job& job);
std::vector<Candidate> skinny_gemm_candidates(const Job& job);
std::vector<Candidate> streaming_gemm_candidates(const Job& job);
std::vector<Candidate> tiled_gemm_candidates(const Job& job);
std::vector<Candidate> attention_candidates(const Job& job);
// These add to those of the two before, or say why they cannot.
Refusal add_hopper_gemm_candidates(const Job& job, std::vector<Candidate>& found);
Refusal add_hopper_attention_candidates(const Job& job, std::vector<Candidate>& found);

/// A candidate for each offer of a family, which `emitter->generate(offer)` writes.
template <class Config, class Emitter>
std::vector<Candidate> candidates_of(const select::Support<Config>& support,
                                     std::shared_ptr<Emitter> emitter) {
  return mapped(support.offers, [&](const select::Offer<Config>& offer) {
    return Candidate{offer.seconds, [=] { return emitter->generate(offer); }};
  });
}

struct Launch {
  Expr blocks;
  int threads;
  int shared_bytes = 0;
  int min_blocks_per_sm = 1;  ///< For `__launch_bounds__`, which limits registers.
  int cluster = 1;
  std::string tile = {};  ///< The configuration, as `explain` prints it.
  std::vector<MappedBuffer> maps = {};
};

inline std::string stages_text(int64_t stages) {
  return text("{} stage{}", stages, stages == 1 ? "" : "s");
}

/// Finishes a kernel whose body is the statement `call`.
Generated finish(const Job& job, Printer& printer, std::string_view header, std::string_view call,
                 Launch launch);

}  // namespace flyback::codegen::cuda

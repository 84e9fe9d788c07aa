// Kernels for NVIDIA GPUs.
#pragma once

#include "codegen/codegen.h"

namespace flyback::codegen::cuda {

std::vector<Candidate> candidates(const Job& job);

// One for each family of kernels. A family that cannot run the job offers nothing.
std::vector<Candidate> light_candidates(const Job& job);
std::vector<Candidate> skinny_gemm_candidates(const Job& job);
std::vector<Candidate> tiled_gemm_candidates(const Job& job);
std::vector<Candidate> attention_candidates(const Job& job);
std::vector<Candidate> hopper_gemm_candidates(const Job& job);
std::vector<Candidate> hopper_attention_candidates(const Job& job);

/// Rough rates for the models that rank candidates.
struct Rates {
  explicit Rates(const Target& target);

  double clock, memory_bytes, launch_seconds;  ///< Per second, but for the last.
  double l2_bytes_per_cycle;                   ///< Into one SM, with all of them busy.
};

inline double real(int64_t number) { return static_cast<double>(number); }

/// The occupancy of blocks that each take this much shared memory and these many registers.
int64_t blocks_per_sm(const Target& target, int64_t shared_bytes, int64_t registers);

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

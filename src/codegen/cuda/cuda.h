// Kernels for NVIDIA GPUs.
#pragma once

#include "codegen/codegen.h"

namespace flyback::codegen::cuda {

std::vector<Candidate> candidates(const Job& job);

// One for each family of kernels. A family that cannot run the job offers nothing.
std::vector<Candidate> light_candidates(const Job& job);
std::vector<Candidate> skinny_candidates(const Job& job);
std::vector<Candidate> tiled_candidates(const Job& job);
std::vector<Candidate> attention_candidates(const Job& job);
std::vector<Candidate> hopper_contraction_candidates(const Job& job);
std::vector<Candidate> hopper_attention_candidates(const Job& job);

/// Rough rates for the models that rank candidates.
struct Rates {
  explicit Rates(const Target& target);

  double clock, memory_bytes, launch_seconds;  ///< Per second, but for the last.
  double cache_bytes_per_cycle;  ///< From L2 into one multiprocessor, with all of them busy.
};

struct Launch {
  Expr blocks;
  int threads;
  int shared_bytes = 0;
  int blocks_per_processor = 1;  ///< How many must fit, which limits registers.
  int cluster = 1;
  std::string tile = {};
  std::vector<MappedBuffer> maps = {};
};

/// Finishes a kernel whose body is the statement `call`.
Generated finish(const Job& job, Printer& printer, std::string_view header, std::string_view call,
                 Launch launch);

}  // namespace flyback::codegen::cuda

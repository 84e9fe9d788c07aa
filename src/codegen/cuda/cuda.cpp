#include "codegen/cuda/cuda.h"

#include <algorithm>

namespace flyback::codegen::cuda {

Rates::Rates(const Target& target)
    : clock(target.chip().clock_hz),
      memory_bytes(target.chip().memory_bytes_per_second),
      launch_seconds(target.chip().launch_seconds()),
      l2_bytes_per_cycle(28) {}

int64_t blocks_per_sm(const Target& target, int64_t shared_bytes, int64_t registers) {
  // An SM has 1 KiB more than the largest block may use, since the driver takes that of each.
  const int64_t sm_shared_bytes = target.shared_bytes + 1024, sm_registers = 65536;
  return std::max<int64_t>(std::min(sm_shared_bytes / shared_bytes, sm_registers / registers), 1);
}

std::vector<Candidate> candidates(const Job& job) {
  const bool is_attention = job.kernel.kind == schedule::Kind::Attention;
  if (!is_attention && job.kernel.kind != schedule::Kind::Contraction) return light_candidates(job);
  if (is_skinny(job.module, job.kernel)) return skinny_gemm_candidates(job);
  std::vector<Candidate> found =
      is_attention ? attention_candidates(job) : tiled_gemm_candidates(job);
  if (job.target.chip().has.wgmma) {
    std::ranges::move(is_attention ? hopper_attention_candidates(job) : hopper_gemm_candidates(job),
                      std::back_inserter(found));
  }
  return found;
}

Generated finish(const Job& job, Printer& printer, std::string_view header, std::string_view call,
                 Launch launch) {
  const std::string cluster =
      launch.cluster > 1 ? text(" __cluster_dims__({}, 1, 1)", launch.cluster) : "";
  const std::string entry = text(
      "extern \"C\" __global__ void __launch_bounds__({}, {}){}\n{}(const __grid_constant__ "
      "fly::Params p) {{\n  __builtin_assume(threadIdx.x < {});\n  {};\n}}\n",
      launch.threads, launch.min_blocks_per_sm, cluster, job.name(), launch.threads, call);
  Generated generated = assemble(job, printer, header, entry, static_cast<int>(launch.maps.size()));
  generated.maps = std::move(launch.maps);
  generated.blocks = launch.blocks;
  generated.threads = launch.threads;
  generated.scratch_bytes = launch.shared_bytes;
  generated.tile = std::move(launch.tile);
  return generated;
}

}  // namespace flyback::codegen::cuda

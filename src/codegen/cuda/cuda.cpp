#include "codegen/cuda/cuda.h"

#include "select/families/gpu_model.h"

namespace flyback::codegen::cuda {
namespace {

/// Below about 5 microseconds of `mma.sync`, it is no slower than `wgmma`.
constexpr int64_t kLeastRemarkedFlops = 2'000'000'000;

}  // namespace

std::vector<Candidate> candidates(const Job& job) {
  const bool is_attention = job.kernel.kind == schedule::Kind::Attention;
  if (!is_attention && job.kernel.kind != schedule::Kind::Contraction) return light_candidates(job);
  if (is_skinny(job.module, job.kernel)) return skinny_gemm_candidates(job);
  if (!is_attention &&
      first_heavy(job.module, job.kernel)->gemm().family == graph::GemmFamily::Streaming) {
    std::vector<Candidate> found = streaming_gemm_candidates(job);
    if (gemm_problem(job.module, job.kernel).has_a_scales) add_hopper_gemm_candidates(job, found);
    return found;
  }
  std::vector<Candidate> found =
      is_attention ? attention_candidates(job) : tiled_gemm_candidates(job);
  if (!is_attention) std::ranges::move(streaming_gemm_candidates(job), std::back_inserter(found));
  if (!job.target.chip().has.wgmma) return found;
  const Refusal why = is_attention ? add_hopper_attention_candidates(job, found)
                                   : add_hopper_gemm_candidates(job, found);
  const auto suits_wgmma = [&](const select::GemmProblem& gemm) {
    return gemm.uses_tensor_cores() || select::splits_float32(gemm, job.target);
  };
  const bool has_tensor_cores = is_attention || suits_wgmma(gemm_problem(job.module, job.kernel));
  if (why.empty() || !has_tensor_cores ||
      flops(job.module, job.kernel).hint() < kLeastRemarkedFlops)
    return found;
  for (Candidate& candidate : found) {
    candidate.generate = [=, generate = candidate.generate] {
      Generated generated = generate();
      generated.remarks.push_back(
          text("{} misses wgmma, since {}", is_attention ? "attention" : "a GEMM", why));
      return generated;
    };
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

// Instantiates `kernels/cuda/tiled_gemm.h`.
#include "select/families/tiled_gemm.h"

#include "codegen/cuda/hooks.h"
#include "select/families/gpu_model.h"

namespace flyback::codegen::cuda {
namespace {

using select::TiledConfig;

class TiledGemm {
 public:
  explicit TiledGemm(const Job& job)
      : problem_(job), described_(problem_.described(/*may_be_transposed=*/true)) {}

  select::Support<TiledConfig> support() const {
    return select::tiled_gemm(described_, problem_.job.target);
  }

  Generated generate(const select::Offer<TiledConfig>& offer) const {
    const TiledConfig& config = offer.config;
    Hooks hooks(problem_);
    hooks.constant("kTileM", config.tile_m);
    hooks.constant("kTileN", config.tile_n);
    hooks.constant("kWarpsM", config.warps_m);
    hooks.constant("kWarpsN", config.warps_n);
    hooks.constant("kSplitK", config.split_k);
    hooks.constant("kStagesA", config.stages_a);
    hooks.constant("kStagesB", config.stages_b);
    hooks.constant("kPrefetchA", config.prefetch_a);
    hooks.constant("kPrefetchB", config.prefetch_b);
    const bool splits = select::splits_float32(described_, problem_.job.target);
    hooks.constant("kUsesTensorCores", described_.uses_tensor_cores() || splits);
    hooks.constant("kSplits", splits);
    hooks.constant("kPrefetchesBToL2", config.prefetches_b_to_l2);
    write_k_range(hooks);
    write_a(hooks, described_.a_path);
    write_b(hooks, described_.b_path);
    write_prologue(hooks, config.threads_per_row());
    write_epilogue(hooks);
    return hooks.finish(
        "cuda/tiled_gemm.h", "TiledGemm",
        {.blocks = config.blocks(described_),
         .threads = static_cast<int>(config.threads()),
         .shared_bytes = static_cast<int>(offer.shared_bytes),
         .min_blocks_per_sm = static_cast<int>(std::min<int64_t>(config.blocks_per_sm, 2)),
         .tile = text("mma {}x{}, warps {}x{}, split-K {}, prefetch {}+{}{}", config.tile_m,
                      config.tile_n, config.warps_m, config.warps_n, config.split_k,
                      config.prefetch_a, config.prefetch_b, splits ? ", 3xTF32" : "")});
  }

 private:
  Problem problem_;
  select::GemmProblem described_;
};

}  // namespace

std::vector<Candidate> tiled_gemm_candidates(const Job& job) {
  const auto emitter = std::make_shared<TiledGemm>(job);
  return candidates_of(emitter->support(), emitter);
}

}  // namespace flyback::codegen::cuda

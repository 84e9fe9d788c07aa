// Instantiates `kernels/cuda/skinny_gemm.h`.
#include "select/families/skinny_gemm.h"

#include <bit>

#include "base/util.h"
#include "codegen/cuda/hopper.h"

namespace flyback::codegen::cuda {
namespace {

using select::kSkinnyTileN;
using select::SkinnyConfig;

constexpr TmaB kTmaB{.lines = kSkinnyTileN, .line_bytes = select::kSkinnyStepChunks * kVectorBytes};

class SkinnyGemm {
 public:
  explicit SkinnyGemm(const Job& job)
      : problem_(job), described_(problem_.described(/*may_be_transposed=*/false)) {
    described_.b_fits_tma = kTmaB.fits(problem_);
  }

  select::Support<SkinnyConfig> support() const {
    return select::skinny_gemm(described_, problem_.job.target);
  }

  Generated generate(const select::Offer<SkinnyConfig>& offer) const {
    const SkinnyConfig& config = offer.config;
    Hooks hooks(problem_);
    hooks.constant("kMaxM", described_.most_m);
    hooks.constant("kK", problem_.k->value);
    hooks.constant("kTiles", config.tiles);
    hooks.constant("kSplitK", config.split_k);
    hooks.constant("kStages", config.stages);
    hooks.constant("kEarlyStages", early_stages(config));
    hooks.constant("kUsesTma", config.uses_tma);
    hooks.constant("kElementsPerChunkB", per_chunk(problem_.op->operands[kB]));
    hooks.constant("kKOutermost", config.k_outermost);
    hooks.constant("kAIsResident", config.a_is_resident);
    hooks.constant("kUsesFixedPoint", config.uses_fixed_point);
    hooks.constant("kStreamsScales", config.streams_scales);
    hooks.constant("kScalesRunAlongN", scales_run_along_n());
    write_lookups(hooks);
    write_a(hooks, described_.a_path);
    std::vector<MappedBuffer> maps;
    if (config.uses_tma) {
      kTmaB.write(hooks, maps);
    } else {
      write_b(hooks, described_.b_path);
    }
    write_quantization(hooks);
    write_prologue(
        hooks, config.threads / static_cast<int64_t>(std::bit_ceil<uint64_t>(described_.most_m)));
    // Short runs give more threads a share of a small C.
    const int64_t outputs = described_.most_m * config.tiles * kSkinnyTileN;
    write_epilogue(hooks, {.max_width = outputs <= 2 * config.threads ? 2 : 4});
    write_next_weights(hooks);

    // With less than half of an SM's shared memory, PDL may start two of the blocks on one SM.
    const int64_t used = offer.shared_bytes,
                  shared_bytes = std::max<int64_t>(used, problem_.job.target.shared_bytes / 2);
    return hooks.finish(
        "cuda/skinny_gemm.h", "SkinnyGemm",
        {.blocks = described_.batches * ceil_div(ceil_div(problem_.n, kSkinnyTileN), config.tiles),
         .threads = static_cast<int>(config.threads),
         .shared_bytes = static_cast<int>(shared_bytes),
         .tile =
             text("skinny N={}, {} threads, split-K {}, {}{}{}{}", config.tiles * kSkinnyTileN,
                  config.threads, config.split_k, stages_text(config.stages),
                  config.k_outermost ? ", K outermost" : "",
                  config.uses_fixed_point ? ", fixed-point A" : "", config.uses_tma ? ", TMA" : ""),
         .maps = std::move(maps)},
        /*padding_bytes=*/shared_bytes - used);
  }

 private:
  /// Usually few, since the loads of A queue behind them. But many rows without a prologue come
  /// from a short kernel, during which DRAM would be idle.
  int64_t early_stages(const SkinnyConfig& config) const {
    if (!problem_.has_prologue() && described_.most_m > 2) return config.stages;
    return config.threads > 256 || config.stages == 1 ? 1 : 2;
  }

  bool scales_run_along_n() const {
    const Scalar scales = problem_.op->gemm_operands().scales;
    if (scales == nullptr) return false;
    const Expr column = Expr::index(loops::kColumn, problem_.spans[0].part->columns),
               group = Expr::index(loops::kKey, problem_.k / problem_.gemm().b_format.block.k);
    return std::ranges::any_of(loops::all_of_kind({&scales, 1}, loops::Kind::Load),
                               [&](Scalar load) {
                                 return load->uses(loops::kColumn) &&
                                        slope(load->index, column) < slope(load->index, group);
                               });
  }

  /// The indices that data gives to B for a whole batch.
  std::vector<Scalar> lookups() const {
    std::vector<Scalar> found =
        loops::all_of_kind(std::span(problem_.op->operands).subspan(kB, 1), loops::Kind::Checked);
    std::erase_if(found, [](Scalar lookup) {
      return (lookup->indices & ~symbolic::index_bit(loops::kBatch)) != 0;
    });
    return found;
  }

  /// A thread's loads return in order, so reading them again would wait for its scales.
  void write_lookups(Hooks& hooks) const {
    Printer& out = hooks.out;
    const std::vector<Scalar> all = lookups();
    hooks.constant("kLookups", std::ssize(all));
    if (all.empty()) return;
    out.line(
        "static FLY_INLINE Index* lookups() {{ __shared__ Index all[kLookups]; return all; }}");
    out.open("static FLY_INLINE void look_up(const Params& p, Index batch)");
    for (const int i : sequence(all.size())) out.line("lookups()[{}] = {};", i, out.value(all[i]));
    out.close();
    for (const int i : sequence(all.size())) out.bind(all[i], text("lookups()[{}]", i));
  }

  void write_next_weights(Hooks& hooks) const {
    const auto& [buffers, every] = problem_.job.kernel.reads_ahead;
    hooks.out.open("static FLY_INLINE void prefetch_next_weights(const Params& p, u32 warp)");
    for (const BufferId buffer : buffers) {
      const loops::Buffer& held = problem_.job.module.buffers[buffer];
      hooks.out.line("prefetch_slices<{}>({}, {}, warp);", every, hooks.out.buffer(buffer),
                     held.elements.hint() * bytes_of(held.dtype));
    }
    hooks.out.close();
  }

  Problem problem_;
  select::GemmProblem described_;
};

}  // namespace

std::vector<Candidate> skinny_gemm_candidates(const Job& job) {
  const auto emitter = std::make_shared<SkinnyGemm>(job);
  std::vector<Candidate> found = candidates_of(emitter->support(), emitter);
  // The tuner's batches would all read one matrix, from L2.
  for (Candidate& candidate : found) candidate.can_be_timed = job.kernel.batches == 1;
  return found;
}

}  // namespace flyback::codegen::cuda

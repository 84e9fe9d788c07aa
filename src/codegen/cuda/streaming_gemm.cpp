// Instantiates `kernels/cuda/streaming_gemm.h`.
#include "select/families/streaming_gemm.h"

#include "codegen/cuda/hopper.h"

namespace flyback::codegen::cuda {
namespace {

using loops::kRow;
using select::StreamingConfig;

constexpr int64_t kMostRivalRows = 128, kLeastRivalWeights = 1 << 22;

class StreamingGemm {
 public:
  explicit StreamingGemm(const Job& job)
      : problem_(job), described_(problem_.described(/*may_be_transposed=*/false)) {
    if (!job.target.chip().has.wgmma) return;
    source_of_a_ =
        TmaSource::of(job.module, problem_.op->operands[kA], Expr::index(kRow, problem_.m),
                      k_variable(problem_.op, kA), select::kStreamingMaxTileM);
    // A box of any height may start at any row, so its lines must be the rows themselves.
    described_.a_fits_tma =
        source_of_a_ && source_of_a_->coordinates[0] == Expr::index(kRow, problem_.m);
    described_.b_fits_tma = TmaB{.lines = select::kStreamingWarpgroupN}.fits(problem_);
  }

  select::Support<StreamingConfig> support() const {
    return select::streaming_gemm(described_, problem_.job.target);
  }
  /// Whether it may beat the tiled families on a GEMM of theirs, which few rows leave short of
  /// tiles.
  bool rivals_tiled() const {
    const int64_t tiles = (described_.batches * ceil_div(described_.n, 128)).hint();
    return loads_all_by_tma() && is_half(problem_.element) &&
           tiles * 4 <= problem_.job.target.processors && described_.m.hint() <= kMostRivalRows &&
           (described_.n * described_.k).hint() >= kLeastRivalWeights;
  }
  bool loads_all_by_tma() const { return described_.a_fits_tma && described_.b_fits_tma; }

  Generated generate(const select::Offer<StreamingConfig>& offer) const {
    const StreamingConfig& config = offer.config;
    const bool uses_wgmma = problem_.job.target.chip().has.wgmma;
    Hooks hooks(problem_);
    hooks.constant("kK", problem_.k->value);
    hooks.constant("kTileM", config.tile_m);
    hooks.constant("kWarpgroups", config.warpgroups);
    hooks.constant("kStepK", config.step_k);
    hooks.constant("kStages", config.stages);
    hooks.constant("kSplitK", config.split_k);
    hooks.constant("kBlocksN", config.blocks_n);
    hooks.constant("kConsumerRegisters", config.consumer_registers);
    hooks.constant("kProducerRegisters", config.producer_registers);
    hooks.constant("kUsesWgmma", uses_wgmma);
    hooks.constant("kWgmmaRows", config.wgmma_rows);
    // With TMA, a thread's two columns are of one GEMM, and lie in one run of 16.
    hooks.constant("kColumnsShareScales",
                   described_.b_fits_tma && problem_.columns_share_scales(16));
    std::vector<MappedBuffer> maps = write_operands(hooks, config);
    write_groups(hooks);
    write_a_scales(hooks);
    write_quantization(hooks);
    if (uses_wgmma) {
      write_wgmma(hooks.out, "wgmma",
                  {.element = problem_.element, .n = config.wgmma_rows, .a_in_registers = true});
    }
    write_epilogue(hooks, {.max_width = config.split_k > 1 ? 4 : 8});

    const int64_t shared_bytes = std::max(offer.shared_bytes, least_shared_bytes(config));
    return hooks.finish(
        "cuda/streaming_gemm.h", "StreamingGemm",
        {.blocks = config.blocks,
         .threads = static_cast<int>(config.threads()),
         .shared_bytes = static_cast<int>(shared_bytes),
         .min_blocks_per_sm = static_cast<int>(config.blocks_per_sm),
         .cluster = static_cast<int>(config.split_k * config.blocks_n),
         .tile = text("streaming {}x{}x{}, split-K {}, {}, {} per SM{}{}", config.tile_m,
                      config.tile_n(), config.step_k, config.split_k, stages_text(config.stages),
                      config.blocks_per_sm, described_.groups != 0 ? ", grouped" : "",
                      config.blocks_n > 1  ? ", TMA multicast"
                      : loads_all_by_tma() ? ", TMA"
                                           : ""),
         .maps = std::move(maps)},
        /*padding_bytes=*/shared_bytes - offer.shared_bytes);
  }

 private:
  /// PDL puts blocks on the first SMs to come free, as many as fit. So a block takes its whole
  /// share of an SM's memory, which spreads them evenly. Clusters of more than two cannot use every
  /// SM.
  int64_t least_shared_bytes(const StreamingConfig& config) const {
    const Target& target = problem_.job.target;
    const int64_t usable = target.processors * (config.split_k > 2 ? 3 : 4) / 4;
    const int64_t per_sm = ceil_div(config.blocks, std::max<int64_t>(usable, 1))->high;
    return target.shared_bytes / (std::clamp<int64_t>(per_sm, 1, config.blocks_per_sm) + 1);
  }

  std::vector<MappedBuffer> write_operands(Hooks& hooks, const StreamingConfig& config) const {
    std::vector<MappedBuffer> maps;
    hooks.constant("kTmaLoadsA", described_.a_fits_tma);
    hooks.constant("kTmaLoadsB", described_.b_fits_tma);
    if (described_.a_fits_tma) {
      write_tma_operand(hooks.out, maps, "A", source_of_a_.value(), kRow,
                        {.lines = config.tile_m / config.blocks_n, .line_bytes = 128});
    } else {
      write_a(hooks, described_.a_path);
    }
    if (described_.b_fits_tma) {
      TmaB{.lines = select::kStreamingWarpgroupN, .line_bytes = config.b_line_bytes}.write(hooks,
                                                                                           maps);
    } else {
      write_b(hooks, described_.b_path);
    }
    return maps;
  }

  void write_groups(Hooks& hooks) const {
    hooks.constant("kRowGroups", described_.groups->value);
    const Scalar ends = problem_.op->gemm_operands().group_ends;
    if (ends == nullptr) return;
    hooks.out.open("static FLY_INLINE i64 group_end(const Params& p, Index key)");
    hooks.out.line("return {};", hooks.out.value(ends));
    hooks.out.close();
  }

  Problem problem_;
  select::GemmProblem described_;
  std::optional<TmaSource> source_of_a_;
};

}  // namespace

std::vector<Candidate> streaming_gemm_candidates(const Job& job) {
  const auto emitter = std::make_shared<StreamingGemm>(job);
  const bool is_own =
      first_heavy(job.module, job.kernel)->gemm().family == graph::GemmFamily::Streaming;
  if (!is_own && !emitter->rivals_tiled()) return {};
  return candidates_of(emitter->support(), emitter);
}

}  // namespace flyback::codegen::cuda

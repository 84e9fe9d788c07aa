// Chooses configurations of `kernels/cuda/hopper_gemm.h`, and instantiates it.
#include "base/util.h"
#include "codegen/cuda/hopper.h"

namespace flyback::codegen::cuda {
namespace {

using loops::kColumn;
using loops::kRow;

constexpr int64_t kTileN = 128, kConsumerN = 64, kMaxTileM = 256, kMaxStages = 8;
/// Two consumer warpgroups and the producer's warp. The other threads run the epilogue.
constexpr int kMainLoopThreads = 2 * 128 + 32;

// The cost model, fitted on an H100. Times are in cycles of one SM.

/// For each row of a tile and step. The tensor cores' peak rate would make it 4.
constexpr double kWgmmaCycles = 4.3;
/// Shared memory moves a line of 128 bytes in a cycle. TMA writes each line of A, and both
/// consumers read it. Each of B's 128 is written and read once.
constexpr double kSharedCyclesPerRow = 3, kSharedCyclesOfB = 2 * kTileN;
/// From L2 through TMA, and from a load's issue to its data.
constexpr double kTmaBytesPerCycle = 48, kTmaLatency = 1300;
/// Loads slow a step by a cycle for this many bytes, even where they do not bound it.
constexpr double kInterferingBytes = 1000;
/// Filling the pipeline, and for each row the last epilogue, which nothing overlaps.
constexpr double kStartCycles = 1500, kLastEpilogueCycles = 12;
/// The epilogue of one row, were one thread to do it.
constexpr double kEpilogueThreadCycles = 7000;
/// Starting a cluster, for each of its blocks.
constexpr double kClusterCycles = 1000;

/// See `HopperGemmProblem`.
struct Config {
  int64_t tile_m, cluster;
  bool is_persistent;
  int64_t stages = 0, shared_bytes = 0;

  /// A `wgmma`'s operands must fit in the registers that each thread starts with.
  int threads() const { return tile_m > 192 ? 384 : 512; }
};

class HopperGemm {
 public:
  explicit HopperGemm(const Job& job) : problem_(job) {
    const Scalar b = problem_.op->operands[kB];
    converts_b_ =
        b->kind == loops::Kind::Apply && b->op() == Op::Cast && b->operands[0]->dtype == DType::I8;
    b_ = {.lines = kConsumerN, .line_bytes = converts_b_ ? 64 : 128, .before_cast = converts_b_};
    b_.is_transposed = is_half(problem_.element) && !converts_b_ && !b_.fits(problem_);
    const auto rounding = [&](const Problem::Span& span) {
      return first_rounding(job.module.pool, span.part->stores).rounded;
    };
    const Scalar first = rounding(problem_.spans[0]);
    const bool all_round = std::ranges::all_of(problem_.spans, [&](const Problem::Span& span) {
      return rounding(span) != nullptr && rounding(span)->dtype == first->dtype;
    });
    c_dtype_ = (all_round ? first : problem_.op)->dtype;
  }

  bool applies() const {
    return schedule::is_narrow(problem_.element) && !problem_.has_prologue() &&
           problem_.k->low > 0 && source_of_a() && b_.fits(problem_);
  }

  bool fit(Config& config) const {
    // Registers hold the accumulators, and beside them a second set or converted weights.
    if (config.tile_m > (promotes() ? 128 : converts_b_ ? 240 : kMaxTileM)) return false;
    // The blocks of a cluster take their steps together, so they need the same K range.
    if (!problem_.allows_tile_m(config.tile_m) ||
        (problem_.gemm().is_banded && has_odd_tile_n(config)))
      return false;
    const Target& target = problem_.job.target;
    const int64_t c_bytes = config.tile_m * kTileN * bytes_of(c_dtype_);
    const int64_t room =
        target.shared_bytes - kStaticSharedBytes - (config.is_persistent ? c_bytes : 0);
    config.stages = std::min(room / stage_bytes(config), kMaxStages);
    if (!config.is_persistent)
      config.stages = std::min(config.stages, std::max<int64_t>(steps()->high, 2));
    const int64_t pipeline_bytes = config.stages * stage_bytes(config);
    config.shared_bytes =
        config.is_persistent ? pipeline_bytes + c_bytes : std::max(pipeline_bytes, c_bytes);
    const bool is_one_wave = tiles(config)->high <= target.processors;
    return config.is_persistent ? config.stages >= 3 && !is_one_wave : config.stages >= 2;
  }

  double estimate(const Config& config) const {
    const Rates rates(problem_.job.target);
    const double rows = real(config.tile_m),
                 waves = real(ceil_div(tiles(config).hint(), problem_.job.target.processors));
    // Multicast spares each block a part of A.
    const double loaded = real(stage_bytes(config)) - rows * 128 * (1 - 1 / real(config.cluster));
    const double step =
        std::max({kWgmmaCycles * rows, kSharedCyclesPerRow * rows + kSharedCyclesOfB,
                  loaded / kTmaBytesPerCycle, kTmaLatency / real(config.stages - 1)}) +
        loaded / kInterferingBytes;
    const double store_c = rows * bytes_of(c_dtype_) / 2,
                 main_loop = real(steps().hint()) * step + store_c,
                 epilogue = rows * kEpilogueThreadCycles / (config.threads() - kMainLoopThreads),
                 ends = kStartCycles + kLastEpilogueCycles * rows;
    const double cycles = config.is_persistent ? waves * std::max(main_loop, epilogue) + ends
                                               : waves * (main_loop + ends);
    return rates.launch_seconds + (cycles + kClusterCycles * real(config.cluster)) / rates.clock;
  }

  Generated generate(const Config& config) const {
    Hooks hooks(problem_);
    Printer& out = hooks.out;
    std::vector<MappedBuffer> maps;
    out.line("using ElementC = {};", stored_type(c_dtype_));
    hooks.constant("kTileM", config.tile_m);
    hooks.constant("kStages", config.stages);
    hooks.constant("kCluster", config.cluster);
    hooks.constant("kHasOddTileN", has_odd_tile_n(config));
    hooks.constant("kPersistent", config.is_persistent);
    hooks.constant("kLeadSteps", lead_steps(config));
    hooks.constant("kEpiloguePrefetch", epilogue_prefetch(config));
    hooks.constant("kConvertsB", converts_b_);
    hooks.constant("kPromotes", promotes());
    write_k_range(hooks);
    write_tma_operand(out, maps, "A", source_of_a().value(), kRow,
                      {.lines = config.tile_m / config.cluster, .line_bytes = 128});
    b_.write(hooks, maps);
    // The kernel computes C^T, so B is the instruction's a.
    write_wgmma(out, "wgmma",
                {.element = problem_.element,
                 .n = config.tile_m,
                 .a_in_registers = converts_b_,
                 .a_is_transposed = b_.is_transposed});
    write_bias(hooks);
    write_epilogue(hooks, {.takes_rounded = is_half(c_dtype_)});
    const int64_t max_blocks = problem_.job.target.processors / config.cluster * config.cluster;
    return hooks.finish(
        "cuda/hopper_gemm.h", "HopperGemm",
        {.blocks = config.is_persistent ? min(tiles(config), max_blocks) : tiles(config),
         .threads = config.threads(),
         .shared_bytes = static_cast<int>(config.shared_bytes),
         .cluster = static_cast<int>(config.cluster),
         .tile = text("wgmma {}x{}, {}{}{}", config.tile_m, kTileN, stages_text(config.stages),
                      config.is_persistent ? ", persistent" : "",
                      config.cluster > 1 ? ", cluster of 2" : ""),
         .maps = std::move(maps)});
  }

 private:
  std::optional<TmaSource> source_of_a() const {
    return TmaSource::of(problem_.job.module, problem_.op->operands[kA],
                         Expr::index(kRow, problem_.m), k_variable(problem_.op, kA), kMaxTileM);
  }

  void write_bias(Hooks& hooks) const {
    Printer& out = hooks.out;
    out.open("static FLY_INLINE f32 bias(const Params& p, Index batch, Index column)");
    hooks.for_each_span("column", [&](const Problem::Span& span) {
      const Scalar bias =
          is_half(c_dtype_) ? first_rounding(out.pool(), span.part->stores).bias : nullptr;
      out.line("return {};", bias != nullptr ? out.value(bias) : "-0.0F");  // x + -0 is always x.
    });
    out.close();
  }

  /// Tensor cores accumulate fp8 in reduced precision, which only fast accumulation accepts.
  bool promotes() const { return is_float8(problem_.element) && !problem_.gemm().coarse_sums; }

  /// A lead leaves fewer stages to load into, which costs a long K more than it saves.
  int64_t lead_steps(const Config& config) const {
    return !config.is_persistent || steps().hint() > 32 ? 0 : config.stages > 4 ? 2 : 1;
  }

  /// As many runs as keep their inputs within about 24 registers, or 48 in a block of 384 threads.
  int64_t epilogue_prefetch(const Config& config) const {
    int64_t bytes = 0;
    for (const Problem::Span& span : problem_.spans) {
      for (const Scalar load : loops::in_order(problem_.job.module.pool.roots_of(span.part->stores),
                                               [](Scalar scalar) { return scalar->is_heavy(); })) {
        if (load->kind == loops::Kind::Load && load->uses(kRow))
          bytes += bytes_of(load->dtype) * (load->uses(kColumn) ? 8 : 2);
      }
    }
    return (bytes <= 16 ? 4 : bytes <= 48 ? 2 : 1) * (config.threads() == 384 ? 2 : 1);
  }

  Expr steps() const { return ceil_div(problem_.k, 128 / bytes_of(problem_.element)); }
  int64_t stage_bytes(const Config& config) const {
    return config.tile_m * 128 + kTileN * b_.line_bytes;
  }
  bool has_odd_tile_n(const Config& config) const {
    return config.cluster > 1 && ceil_div(problem_.n, kTileN) % 2 == 1 &&
           problem_.m.hint() > config.tile_m;
  }
  /// Rounded up to whole clusters.
  Expr tiles(const Config& config) const {
    const int64_t along_m = has_odd_tile_n(config) ? 2 : 1, along_n = config.cluster / along_m;
    return problem_.job.kernel.batches * ceil_div(problem_.m, config.tile_m * along_m) *
           ceil_div(problem_.n, kTileN * along_n) * config.cluster;
  }

  Problem problem_;
  bool converts_b_ = false;
  TmaB b_;
  DType c_dtype_;  ///< Of the C tile in shared memory.
};

}  // namespace

std::vector<Candidate> hopper_gemm_candidates(const Job& job) {
  const auto family = std::make_shared<HopperGemm>(job);
  std::vector<Candidate> found;
  if (!family->applies()) return found;
  for (int64_t tile_m = 32; tile_m <= kMaxTileM; tile_m += 16) {
    for (const bool is_persistent : {true, false}) {
      for (const int64_t cluster : {1, 2}) {
        Config config{.tile_m = tile_m, .cluster = cluster, .is_persistent = is_persistent};
        if (family->fit(config))
          found.push_back({family->estimate(config), [=] { return family->generate(config); }});
      }
    }
  }
  return found;
}

}  // namespace flyback::codegen::cuda

// Chooses configurations of `kernels/cuda/tiled_gemm.h`, and instantiates it.
#include "base/util.h"
#include "codegen/cuda/hooks.h"

namespace flyback::codegen::cuda {
namespace {

/// Static shared memory, and the driver's own.
constexpr int64_t kReservedBytes = 3 << 10;
/// Weights up to this size are worth prefetching into L2.
constexpr int64_t kMaxL2PrefetchBytes = 16 << 20;
// How many steps ahead to load. In a grid of many waves, other blocks hide the latency.
constexpr int64_t kMaxPrefetch = 3, kMaxPrefetchInOneWave = 6, kMaxPrefetchBeforeWait = 24;

// The cost model, fitted on an H100. Times are in cycles of one SM.

/// For each element of C and K tile, on tensor cores and without.
constexpr double kMmaCycles = 1.0 / 20, kSimtCycles = 0.4;
/// A gathered line costs as much as this many copied ones.
constexpr double kGatherCost = 3;
/// How much of its cost a load saves by coming before the PDL wait.
constexpr double kEarlyLoadSaving = 0.8;
/// Fewer than 8 warps do not keep shared memory busy.
constexpr double kFewWarpsPenalty = 1.15;
/// From issuing a load to its data, and for a step's barrier.
constexpr double kLoadLatency = 700, kBarrierCycles = 40;
/// With 8 warps: for each element of A, for each of C, and more for each split of K.
constexpr double kPrologueCycles = 0.2, kEpilogueCycles = 0.25, kSplitKCycles = 0.03;
/// However many warps there are, those take at least this fraction of that.
constexpr double kMinFraction = 0.8;

/// See `TiledGemmProblem`.
struct Config {
  int64_t tile_m, tile_n;
  int64_t warps_m, warps_n, split_k;
  int64_t prefetch_a = 0, prefetch_b = 0, stages_a = 0, stages_b = 0;
  int64_t shared_bytes = 0;

  int64_t threads() const { return 32 * warps_m * warps_n * split_k; }
};

struct Estimated {
  double seconds;
  Config config;
};

class TiledGemm {
 public:
  explicit TiledGemm(const Job& job)
      : problem_(job),
        uses_tensor_cores_(schedule::is_narrow(problem_.element) || problem_.gemm().tf32),
        a_(problem_.has_prologue() ? OperandPath::Copy
                                   : problem_.path(kA, /*may_be_transposed=*/true)),
        b_(problem_.path(kB, /*may_be_transposed=*/true)),
        b_is_constant_(problem_.b_is_constant()) {}

  /// For each tile, the best arrangement of warps, with and without room for a second block.
  std::vector<Estimated> configs() const {
    std::vector<Estimated> found;
    const int64_t room = problem_.job.target.shared_bytes;
    for (const int64_t tile_m : {16, 32, 48, 64, 96, 128}) {
      if (!problem_.allows_tile_m(tile_m)) continue;
      for (const int64_t tile_n : {16, 32, 48, 64, 96, 128, 192, 256}) {
        int64_t last_bytes = 0;
        for (const int64_t budget : {room / 2 - kReservedBytes, room - kReservedBytes}) {
          const std::optional<Estimated> best = best_warps(tile_m, tile_n, budget);
          if (best && best->config.shared_bytes != last_bytes) found.push_back(*best);
          last_bytes = best ? best->config.shared_bytes : 0;
        }
      }
    }
    return found;
  }

  Generated generate(const Config& config) const {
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
    hooks.constant("kUsesTensorCores", uses_tensor_cores_);
    hooks.constant("kPrefetchesBToL2", prefetches_b_to_l2(config));
    write_k_range(hooks);
    write_a(hooks, a_);
    write_b(hooks, b_);
    write_prologue(hooks, threads_per_row(config));
    write_epilogue(hooks);
    return hooks.finish(
        "cuda/tiled_gemm.h", "TiledGemm",
        {.blocks = blocks(config),
         .threads = static_cast<int>(config.threads()),
         .shared_bytes = static_cast<int>(config.shared_bytes),
         .min_blocks_per_sm = static_cast<int>(std::min<int64_t>(occupancy(config), 2)),
         .tile = text("mma {}x{}, warps {}x{}, split-K {}, prefetch {}+{}", config.tile_m,
                      config.tile_n, config.warps_m, config.warps_n, config.split_k,
                      config.prefetch_a, config.prefetch_b)});
  }

 private:
  Expr blocks(const Config& config) const {
    return problem_.job.kernel.batches * ceil_div(problem_.m, config.tile_m) *
           ceil_div(problem_.n, config.tile_n);
  }
  Expr steps(const Config& config) const {
    return ceil_div(problem_.k, 128 / bytes_of(problem_.element) * config.split_k);
  }
  int64_t max_steps(const Config& config) const {
    return std::max<int64_t>(steps(config)->high, 1);
  }

  bool prefetches_b_to_l2(const Config& config) const {
    const int64_t bytes =
        (problem_.job.kernel.batches * problem_.n * problem_.k).hint() * bytes_of(problem_.element);
    return b_is_constant_ && b_ == OperandPath::Copy && problem_.op->operands[kB]->guard == 1 &&
           config.prefetch_b < max_steps(config) && bytes <= kMaxL2PrefetchBytes;
  }

  /// The fewest, up to a warp, with which the prologue's iterations cover the tile's rows evenly.
  static int64_t threads_per_row(const Config& config) {
    int64_t threads = 1;
    while (threads < 32 && config.tile_m % (config.threads() / threads) != 0) threads *= 2;
    return threads;
  }

  int64_t accumulator_registers(const Config& config) const {
    return config.tile_m / config.warps_m * config.tile_n / config.warps_n / 32 *
           bytes_of(problem_.op->dtype) / 4;
  }

  int64_t occupancy(const Config& config) const {
    // Fragments take about a quarter as many as the accumulators. The rest is a guess at the hooks.
    const int64_t registers =
        accumulator_registers(config) * 5 / 4 + (problem_.has_prologue() ? 96 : 72);
    return blocks_per_sm(problem_.job.target, config.shared_bytes + kReservedBytes,
                         registers * config.threads());
  }

  /// Mirrors `TiledGemm::kSharedBytes`.
  int64_t shared_bytes(const Config& config) const {
    const auto k_tile_bytes = [](int64_t lines, OperandPath path) {
      return path == OperandPath::TransposedCopy ? 64 * (lines * 2 + 16) : lines * 128;
    };
    return config.split_k *
           std::max(config.stages_a * k_tile_bytes(config.tile_m, a_) +
                        config.stages_b * k_tile_bytes(config.tile_n, b_),
                    config.tile_m * (config.tile_n + 8) * bytes_of(problem_.op->dtype));
  }

  /// Deepens both pipelines as far as `budget` allows. Constant weights get what is left over.
  bool fit(Config& config, int64_t budget) const {
    const int64_t all = max_steps(config);
    const auto try_prefetch = [&](int64_t a, int64_t b) {
      Config trial = config;
      trial.prefetch_a = a;
      trial.prefetch_b = b;
      trial.stages_a = problem_.has_prologue() ? all : std::min(a + 1, all);
      trial.stages_b = std::min(b + 1, all);
      trial.shared_bytes = shared_bytes(trial);
      if (trial.shared_bytes > budget) return false;
      config = trial;
      return true;
    };
    const bool is_one_wave = blocks(config).hint() <= 2 * problem_.job.target.processors;
    if (!try_prefetch(1, 1)) return false;
    const int64_t most = std::min(all, is_one_wave ? kMaxPrefetchInOneWave : kMaxPrefetch);
    for (int64_t both = 2; both <= most && try_prefetch(both, both);) ++both;
    while (is_one_wave && b_is_constant_ &&
           config.prefetch_b < std::min(all, kMaxPrefetchBeforeWait) &&
           try_prefetch(config.prefetch_a, config.prefetch_b + 1)) {
    }
    return true;
  }

  double estimate(const Config& config) const {
    const Target& target = problem_.job.target;
    const Rates rates(target);
    const double step_count = real(steps(config).hint()),
                 k_tiles = step_count * real(config.split_k);
    const double warps = real(config.threads() / 32), area = real(config.tile_m * config.tile_n);
    // For each K tile, the lines of 128 bytes that warps read from shared memory, and that fill it.
    const double read_lines = real(config.tile_m * config.warps_n + config.tile_n * config.warps_m);
    const auto lines = [](int64_t count, OperandPath path) {
      return real(count) * (path == OperandPath::Gather ? kGatherCost : 1);
    };
    const double early_share = b_is_constant_ && blocks(config).hint() <= target.processors
                                   ? std::min(real(config.prefetch_b) / step_count, 1.0)
                                   : 0;
    const double loaded_lines =
        lines(config.tile_m, a_) + lines(config.tile_n, b_) * (1 - kEarlyLoadSaving * early_share);

    // Cycles of one block that has an SM to itself. Warps are dealt to four schedulers.
    const double arithmetic = k_tiles * area * (uses_tensor_cores_ ? kMmaCycles : kSimtCycles) *
                              real(round_up(config.threads(), 128)) / real(config.threads());
    const double shared =
        k_tiles * (read_lines + loaded_lines) * (warps < 8 ? kFewWarpsPenalty : 1);
    const double l2 = k_tiles * loaded_lines * 128 / rates.l2_bytes_per_cycle;
    const double latency =
        kLoadLatency * step_count / real(config.prefetch_a) + kBarrierCycles * step_count;
    // Prologues and epilogues are chains of dependent instructions, which only more warps hide.
    const double prologue =
        problem_.has_prologue() ? kPrologueCycles * real(config.tile_m * problem_.k.hint()) : 0;
    const double ends =
        (area * (kEpilogueCycles + kSplitKCycles * real(config.split_k)) + prologue) *
        std::max(8 / warps, kMinFraction);

    // Blocks that share an SM hide each other's waits, but not each other's work.
    const double blocks_on_sm = real(ceil_div(blocks(config).hint(), target.processors));
    const double resident = std::min(real(occupancy(config)), blocks_on_sm),
                 busy = std::max({arithmetic, shared, l2});
    const double cycles =
        blocks_on_sm * (busy + ends / resident + std::max(latency - busy, kLoadLatency) / resident);
    return rates.launch_seconds + cycles / rates.clock;
  }

  bool is_legal(const Config& config) const {
    const int64_t threads = config.threads();
    if (config.tile_m % (16 * config.warps_m) != 0 || config.tile_n % (16 * config.warps_n) != 0 ||
        threads < 128 || threads > 512)
      return false;
    return accumulator_registers(config) <= (uses_tensor_cores_ && threads <= 256 ? 128 : 64) &&
           (!problem_.has_prologue() || config.tile_m % (threads / threads_per_row(config)) == 0);
  }

  std::optional<Estimated> best_warps(int64_t tile_m, int64_t tile_n, int64_t budget) const {
    std::optional<Estimated> best;
    for (const int64_t warps_m : {1, 2, 3, 4}) {
      for (const int64_t warps_n : {1, 2, 3, 4, 6, 8}) {
        for (const int64_t split_k : {1, 2, 3, 4}) {
          Config config{.tile_m = tile_m,
                        .tile_n = tile_n,
                        .warps_m = warps_m,
                        .warps_n = warps_n,
                        .split_k = split_k};
          if (!is_legal(config) || !fit(config, budget)) continue;
          const double seconds = estimate(config);
          if (!best || seconds < best->seconds) best = {seconds, config};
        }
      }
    }
    return best;
  }

  Problem problem_;
  bool uses_tensor_cores_;
  OperandPath a_, b_;
  bool b_is_constant_;
};

}  // namespace

std::vector<Candidate> tiled_gemm_candidates(const Job& job) {
  const auto family = std::make_shared<TiledGemm>(job);
  return mapped(family->configs(), [&](const Estimated& entry) {
    return Candidate{entry.seconds, [=] { return family->generate(entry.config); }};
  });
}

}  // namespace flyback::codegen::cuda

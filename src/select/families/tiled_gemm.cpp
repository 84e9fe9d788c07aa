#include "select/families/tiled_gemm.h"

#include "base/util.h"
#include "graph/products.h"
#include "select/families/gpu_model.h"

namespace flyback::select {
namespace {

/// Static shared memory, and the driver's own.
constexpr int64_t kReservedBytes = 3 << 10;
/// A prologue's A may take this much, which leaves most of the memory to B's stages.
constexpr int64_t kMaxResidentABytes = 64 << 10;
/// Weights up to this size are worth prefetching into L2.
constexpr int64_t kMaxL2PrefetchBytes = 16 << 20;
// How many steps ahead to load. In a grid of many waves, other blocks hide the latency.
constexpr int64_t kMaxPrefetch = 3, kMaxPrefetchInOneWave = 6, kMaxPrefetchBeforeWait = 24;

// The cost model, fitted on an H100. Times are in cycles of one SM.

/// For each element of C and K tile, on tensor cores, in 3xTF32, and without.
constexpr double kMmaCycles = 1.0 / 20, kSplitCycles = 0.17, kSimtCycles = 0.4;
/// Splitting one line of a K tile, which each warp that reads it does again.
constexpr double kSplitLineCycles = 1.25;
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

class TiledGemm {
 public:
  TiledGemm(const GemmProblem& problem, const Target& target)
      : problem_(problem), target_(target) {}

  /// For each tile, the best arrangement of warps, with and without room for a second block.
  std::vector<Offer<TiledConfig>> offers() const {
    std::vector<Offer<TiledConfig>> found;
    const int64_t room = target_.shared_bytes;
    for (const int64_t tile_m : kTiledHeights) {
      if (!problem_.allows_tile_m(tile_m)) continue;
      for (const int64_t tile_n : {16, 32, 48, 64, 96, 128, 192, 256}) {
        int64_t last_bytes = 0;
        for (const int64_t budget : {room / 2 - kReservedBytes, room - kReservedBytes}) {
          const std::optional<Offer<TiledConfig>> best = best_warps(tile_m, tile_n, budget);
          if (best && best->shared_bytes != last_bytes) found.push_back(*best);
          last_bytes = best ? best->shared_bytes : 0;
        }
      }
    }
    return found;
  }

 private:
  Expr steps(const TiledConfig& config) const {
    return ceil_div(problem_.k, 128 / bytes_of(problem_.a_dtype) * config.split_k);
  }
  int64_t max_steps(const TiledConfig& config) const {
    return std::max<int64_t>(steps(config)->high, 1);
  }

  bool prefetches_b_to_l2(const TiledConfig& config) const {
    const int64_t bytes =
        (problem_.batches * problem_.n * problem_.k).hint() * bytes_of(problem_.a_dtype);
    return problem_.b_is_constant && problem_.b_path == OperandPath::Copy &&
           !problem_.b_has_guard && config.prefetch_b < max_steps(config) &&
           bytes <= kMaxL2PrefetchBytes;
  }

  int64_t accumulator_registers(const TiledConfig& config) const {
    return config.tile_m / config.warps_m * config.tile_n / config.warps_n / 32 *
           bytes_of(graph::accumulator_of(problem_.a_dtype)) / 4;
  }

  int64_t occupancy(const TiledConfig& config) const {
    // Fragments take about a quarter as many as the accumulators. The rest is a guess at the hooks.
    const int64_t registers =
        accumulator_registers(config) * (splits_float32(problem_, target_) ? 7 : 5) / 4 +
        (problem_.has_prologue() ? 96 : 72);
    return blocks_per_sm(target_, shared_bytes(config) + kReservedBytes,
                         registers * config.threads());
  }

  /// Mirrors `TiledGemm::kSharedBytes`.
  int64_t shared_bytes(const TiledConfig& config) const {
    const auto k_tile_bytes = [](int64_t lines, OperandPath path) {
      return path == OperandPath::TransposedCopy ? 64 * (lines * 2 + 16) : lines * 128;
    };
    return config.split_k *
           std::max(config.stages_a * k_tile_bytes(config.tile_m, problem_.a_path) +
                        config.stages_b * k_tile_bytes(config.tile_n, problem_.b_path),
                    config.tile_m * (config.tile_n + 8) *
                        bytes_of(graph::accumulator_of(problem_.a_dtype)));
  }

  /// Deepens both pipelines as far as `budget` allows. Constant weights get what is left over.
  bool fit(TiledConfig& config, int64_t budget) const {
    const int64_t all = max_steps(config);
    const auto try_prefetch = [&](int64_t a, int64_t b) {
      TiledConfig trial = config;
      trial.prefetch_a = a;
      trial.prefetch_b = b;
      trial.stages_a = problem_.has_prologue() ? all : std::min(a + 1, all);
      trial.stages_b = std::min(b + 1, all);
      if (shared_bytes(trial) > budget) return false;
      config = trial;
      return true;
    };
    const bool is_one_wave = config.blocks(problem_).hint() <= 2 * target_.processors;
    if (!try_prefetch(1, 1)) return false;
    const int64_t most = std::min(all, is_one_wave ? kMaxPrefetchInOneWave : kMaxPrefetch);
    for (int64_t both = 2; both <= most && try_prefetch(both, both);) ++both;
    while (is_one_wave && problem_.b_is_constant &&
           config.prefetch_b < std::min(all, kMaxPrefetchBeforeWait) &&
           try_prefetch(config.prefetch_a, config.prefetch_b + 1)) {
    }
    return true;
  }

  double estimate(const TiledConfig& config) const {
    const double step_count = real(steps(config).hint()),
                 k_tiles = step_count * real(config.split_k);
    const double warps = real(config.threads() / 32), area = real(config.tile_m * config.tile_n);
    // For each K tile, the lines of 128 bytes that warps read from shared memory, and that fill it.
    const double read_lines = real(config.tile_m * config.warps_n + config.tile_n * config.warps_m);
    const auto lines = [](int64_t count, OperandPath path) {
      return real(count) * (path == OperandPath::Gather ? kGatherCost : 1);
    };
    const double early_share =
        problem_.b_is_constant && config.blocks(problem_).hint() <= target_.processors
            ? std::min(real(config.prefetch_b) / step_count, 1.0)
            : 0;
    const double loaded_lines =
        lines(config.tile_m, problem_.a_path) +
        lines(config.tile_n, problem_.b_path) * (1 - kEarlyLoadSaving * early_share);

    // Cycles of one block that has an SM to itself. Warps are dealt to four schedulers.
    const double per_element = problem_.uses_tensor_cores() ? kMmaCycles
                               : splits_float32(problem_, target_)
                                   ? kSplitCycles + kSplitLineCycles * read_lines / area
                                   : kSimtCycles;
    const double arithmetic = k_tiles * area * per_element * real(round_up(config.threads(), 128)) /
                              real(config.threads());
    const double shared =
        k_tiles * (read_lines + loaded_lines) * (warps < 8 ? kFewWarpsPenalty : 1);
    const double l2 = k_tiles * loaded_lines * 128 / kL2BytesPerCycle;
    const double latency =
        kLoadLatency * step_count / real(config.prefetch_a) + kBarrierCycles * step_count;
    // Prologues and epilogues are chains of dependent instructions, which only more warps hide.
    const double prologue =
        problem_.has_prologue() ? kPrologueCycles * real(config.tile_m * problem_.k.hint()) : 0;
    const double ends =
        (area * (kEpilogueCycles + kSplitKCycles * real(config.split_k)) + prologue) *
        std::max(8 / warps, kMinFraction);

    // Blocks that share an SM hide each other's waits, but not each other's work.
    const double blocks_on_sm = real(ceil_div(config.blocks(problem_).hint(), target_.processors));
    const double resident = std::min(real(occupancy(config)), blocks_on_sm),
                 // Splitting leaves no spare instructions to issue the loads with.
        busy = splits_float32(problem_, target_) ? arithmetic + l2 / 2
                                                 : std::max({arithmetic, shared, l2});
    const double cycles =
        blocks_on_sm * (busy + ends / resident + std::max(latency - busy, kLoadLatency) / resident);
    return seconds_of(cycles, target_);
  }

  bool is_legal(const TiledConfig& config) const {
    const int64_t threads = config.threads();
    if (config.tile_m % (16 * config.warps_m) != 0 || config.tile_n % (16 * config.warps_n) != 0 ||
        threads < 128 || threads > 512)
      return false;
    // Split fragments take twice the registers, which 64 accumulators leave only to 256 threads.
    if (splits_float32(problem_, target_) && threads > 256 && accumulator_registers(config) > 32)
      return false;
    return accumulator_registers(config) <=
               (problem_.uses_tensor_cores() && threads <= 256 ? 128 : 64) &&
           (!problem_.has_prologue() || config.tile_m % (threads / config.threads_per_row()) == 0);
  }

  std::optional<Offer<TiledConfig>> best_warps(int64_t tile_m, int64_t tile_n,
                                               int64_t budget) const {
    std::optional<Offer<TiledConfig>> best;
    for (const int64_t warps_m : {1, 2, 3, 4}) {
      for (const int64_t warps_n : {1, 2, 3, 4, 6, 8}) {
        for (const int64_t split_k : {1, 2, 3, 4}) {
          TiledConfig config{.tile_m = tile_m,
                             .tile_n = tile_n,
                             .warps_m = warps_m,
                             .warps_n = warps_n,
                             .split_k = split_k};
          if (!is_legal(config) || !fit(config, budget)) continue;
          const double seconds = estimate(config);
          if (best && seconds >= best->seconds) continue;
          config.blocks_per_sm = occupancy(config);
          config.prefetches_b_to_l2 = prefetches_b_to_l2(config);
          best = {config, shared_bytes(config), seconds};
        }
      }
    }
    return best;
  }

  const GemmProblem& problem_;
  const Target& target_;
};

}  // namespace

Support<TiledConfig> tiled_gemm(const GemmProblem& problem, const Target& target) {
  if (problem.how.b_format.is_quantized()) return {"it does not decode quantized weights"};
  return {.offers = TiledGemm(problem, target).offers()};
}

bool tiled_gemm_holds_a(const GemmProblem& problem, const Target& target) {
  const int64_t bytes = kTiledHeights.front() * problem.k->value * bytes_of(problem.a_dtype);
  return bytes <= std::min<int64_t>(kMaxResidentABytes, target.shared_bytes * 2 / 3);
}

}  // namespace flyback::select

#include "select/families/hopper_gemm.h"

#include "base/util.h"
#include "select/families/gpu_model.h"

namespace flyback::select {
namespace {

constexpr int64_t kMaxStages = 8;
/// Two consumer warpgroups and the producer's warp. The other threads run the epilogue.
constexpr int kMainLoopThreads = 2 * 128 + 32;

// The cost model, fitted on an H100. Times are in cycles of one SM.

/// For each row of a tile and step. The tensor cores' peak rate would make it 4.
constexpr double kWgmmaCycles = 4.3;
/// Shared memory moves a line of 128 bytes in a cycle. TMA writes each line of A, and both
/// consumers read it. Each of B's 128 is written and read once.
constexpr double kSharedCyclesPerRow = 3, kSharedCyclesOfB = 2 * kHopperTileN;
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

class HopperGemm {
 public:
  HopperGemm(const GemmProblem& problem, const HopperOperands& operands, const Target& target)
      : problem_(problem), operands_(operands), target_(target) {}

  std::optional<Offer<HopperConfig>> offer(HopperConfig config) const {
    config.promotes = promotes();
    config.has_odd_tile_n = has_odd_tile_n(config);
    // Registers hold the accumulators, and beside them a second set or converted weights.
    if (config.tile_m > (config.promotes ? 128 : operands_.converts_b ? 240 : kHopperMaxTileM))
      return std::nullopt;
    // The blocks of a cluster take their steps together, so they need the same K range.
    if (!problem_.allows_tile_m(config.tile_m) || (problem_.how.k_ranges && config.has_odd_tile_n))
      return std::nullopt;
    const int64_t c_bytes = config.tile_m * kHopperTileN * bytes_of(operands_.c_dtype);
    const int64_t room =
        target_.shared_bytes - kStaticSharedBytes - (config.is_persistent ? c_bytes : 0);
    config.stages = std::min(room / stage_bytes(config), kMaxStages);
    if (!config.is_persistent)
      config.stages = std::min(config.stages, std::max<int64_t>(steps()->high, 2));
    const bool is_one_wave = tiles(config)->high <= target_.processors;
    if (config.is_persistent ? config.stages < 3 || is_one_wave : config.stages < 2)
      return std::nullopt;

    const int64_t max_blocks = target_.processors / config.cluster * config.cluster;
    config.blocks = config.is_persistent ? min(tiles(config), max_blocks) : tiles(config);
    config.lead_steps = lead_steps(config);
    const int64_t pipeline_bytes = config.stages * stage_bytes(config);
    return {{config,
             config.is_persistent ? pipeline_bytes + c_bytes : std::max(pipeline_bytes, c_bytes),
             estimate(config)}};
  }

 private:
  double estimate(const HopperConfig& config) const {
    const double rows = real(config.tile_m),
                 waves = real(ceil_div(tiles(config).hint(), target_.processors));
    // Multicast spares each block a part of A.
    const double loaded = real(stage_bytes(config)) - rows * 128 * (1 - 1 / real(config.cluster));
    const double step =
        std::max({kWgmmaCycles * rows, kSharedCyclesPerRow * rows + kSharedCyclesOfB,
                  loaded / kTmaBytesPerCycle, kTmaLatency / real(config.stages - 1)}) +
        loaded / kInterferingBytes;
    const double store_c = rows * bytes_of(operands_.c_dtype) / 2,
                 main_loop = real(steps().hint()) * step + store_c,
                 epilogue = rows * kEpilogueThreadCycles / (config.threads() - kMainLoopThreads),
                 ends = kStartCycles + kLastEpilogueCycles * rows;
    const double cycles = config.is_persistent ? waves * std::max(main_loop, epilogue) + ends
                                               : waves * (main_loop + ends);
    return seconds_of(cycles + kClusterCycles * real(config.cluster), target_);
  }

  /// Tensor cores accumulate fp8 in reduced precision, which only fast accumulation accepts.
  bool promotes() const { return is_float8(problem_.a_dtype) && !problem_.how.fast_accumulation; }

  /// A lead leaves fewer stages to load into, which costs a long K more than it saves.
  int64_t lead_steps(const HopperConfig& config) const {
    return !config.is_persistent || steps().hint() > 32 ? 0 : config.stages > 4 ? 2 : 1;
  }

  Expr steps() const { return ceil_div(problem_.k, 128 / bytes_of(problem_.a_dtype)); }
  int64_t stage_bytes(const HopperConfig& config) const {
    return config.tile_m * 128 + kHopperTileN * (operands_.converts_b ? 64 : 128);
  }
  bool has_odd_tile_n(const HopperConfig& config) const {
    return config.cluster > 1 && ceil_div(problem_.n, kHopperTileN) % 2 == 1 &&
           problem_.m.hint() > config.tile_m;
  }
  /// Rounded up to whole clusters.
  Expr tiles(const HopperConfig& config) const {
    const int64_t along_m = has_odd_tile_n(config) ? 2 : 1, along_n = config.cluster / along_m;
    return problem_.batches * ceil_div(problem_.m, config.tile_m * along_m) *
           ceil_div(problem_.n, kHopperTileN * along_n) * config.cluster;
  }

  const GemmProblem& problem_;
  const HopperOperands& operands_;
  const Target& target_;
};

Refusal refusal_of(const GemmProblem& problem, const Target& target) {
  if (!target.chip().has.wgmma) return "the target lacks it";
  if (!problem.uses_tensor_cores() || problem.how.tf32)
    return "it is not in half precision, int8 or float8";
  if (problem.has_prologue()) return "it has a prologue";
  if (problem.k->low <= 0) return "its K may be 0";
  if (!problem.a_fits_tma) return "TMA cannot describe its input";
  return problem.b_fits_tma ? "" : "TMA cannot describe its weights";
}

}  // namespace

Support<HopperConfig> hopper_gemm(const GemmProblem& problem, const HopperOperands& operands,
                                  const Target& target) {
  Support<HopperConfig> support{refusal_of(problem, target)};
  if (!support.refusal.empty()) return support;
  const HopperGemm family(problem, operands, target);
  for (int64_t tile_m = 32; tile_m <= kHopperMaxTileM; tile_m += 16) {
    for (const bool is_persistent : {true, false}) {
      for (const int64_t cluster : {1, 2}) {
        if (const auto offer = family.offer({tile_m, cluster, is_persistent}))
          support.offers.push_back(*offer);
      }
    }
  }
  return support;
}

}  // namespace flyback::select

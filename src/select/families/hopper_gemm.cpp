#include "select/families/hopper_gemm.h"

#include "base/util.h"
#include "select/families/gpu_model.h"

namespace flyback::select {
namespace {

constexpr int64_t kMaxStages = 8;
/// Two consumer warpgroups and the producer's warp. The other threads run the epilogue.
constexpr int kMainLoopThreads = 2 * 128 + 32;
/// Those that split a float32 A are also not the epilogue's.
constexpr int kSplitterThreads = 128;

// The cost model, fitted on an H100. Times are in cycles of one SM.

/// For each row of a tile and step. The tensor cores' peak rate would make it 4.
constexpr double kWgmmaCycles = 4.3;
/// Up to this many steps, the consumers may have time for half of each epilogue.
constexpr int64_t kMostSharingSteps = 6;
/// From L2 through TMA, and from a load's issue to its data.
constexpr double kTmaBytesPerCycle = 48, kTmaLatency = 1300;
/// For TMA to load a line of im2col that starts inside a sector, and to fill the rest with zeros.
constexpr double kMisalignedLineCycles = 11;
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
    config.splits = splits_float32(problem_, target_);
    config.promotes = promotes() || config.splits;
    config.has_odd_tile_n = has_odd_tile_n(config);
    // Registers hold the accumulators, and beside them a second set or converted weights.
    if (config.consumer_m() > (config.promotes        ? 128
                               : operands_.converts_b ? 240
                                                      : kHopperMaxTileM))
      return std::nullopt;
    // The splitting warps have registers for 128 rows.
    if (config.consumer_m() % 16 != 0 || (config.splits && config.tile_m > 128))
      return std::nullopt;
    if (problem_.has_a_scales && (config.tile_m != 128 || config.tile_n != 128))
      return std::nullopt;
    if (operands_.a_has_gaps && kHopperMaxTileM % config.tile_m != 0) return std::nullopt;
    if (config.cluster > 1 && problem_.n->high <= config.tile_n) return std::nullopt;
    if (config.shares_epilogue && (!config.is_persistent || config.threads() < 512 ||
                                   config.splits || steps().hint() > kMostSharingSteps))
      return std::nullopt;
    // The blocks of a cluster take their steps together, so they need the same K range.
    if (!problem_.allows_tile_m(config.tile_m) || (problem_.how.k_ranges && config.has_odd_tile_n))
      return std::nullopt;
    const int64_t c_bytes = config.tile_m * config.tile_n * bytes_of(operands_.c_dtype);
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
    const double rows = real(config.consumer_m()),
                 waves = real(ceil_div(tiles(config).hint(), target_.processors));
    // Multicast spares each block a part of A.
    const double loaded = real(b_bytes(config) + config.tile_m * 128 / config.cluster);
    // Shared memory moves a line in a cycle. TMA writes each, and splitting reads one and writes
    // two. Each consumer reads its lines of B once, and those of A for each product.
    const double products = config.splits ? 3 : 1;
    const double lines = real(config.tile_m * (config.splits ? 4 : 1) + config.tile_n) +
                         2 * (kHopperBoxN + products * rows);
    const double step = std::max({kWgmmaCycles * rows * products, lines, loaded / kTmaBytesPerCycle,
                                  kTmaLatency / real(config.stages - 1),
                                  operands_.a_is_misaligned
                                      ? kMisalignedLineCycles * real(config.tile_m / config.cluster)
                                      : 0}) +
                        loaded / kInterferingBytes;
    const int epilogue_threads = config.threads() -
                                 (config.shares_epilogue ? 32 : kMainLoopThreads) -
                                 (config.splits ? kSplitterThreads : 0);
    const double store_c = rows * bytes_of(operands_.c_dtype) / 2,
                 main_loop = real(steps().hint()) * step + store_c,
                 epilogue = rows * kEpilogueThreadCycles / epilogue_threads,
                 ends = kStartCycles + kLastEpilogueCycles * rows;
    const double cycles = config.shares_epilogue ? waves * (main_loop + epilogue) + kStartCycles
                          : config.is_persistent ? waves * std::max(main_loop, epilogue) + ends
                                                 : waves * (main_loop + ends);
    return seconds_of(cycles + kClusterCycles * real(config.cluster), target_);
  }

  /// Tensor cores accumulate fp8 in reduced precision, which only fast accumulation accepts.
  bool promotes() const {
    return is_float8(problem_.a_dtype) &&
           (!problem_.how.fast_accumulation || problem_.has_a_scales);
  }

  /// A lead leaves fewer stages to load into, which costs a long K more than it saves.
  int64_t lead_steps(const HopperConfig& config) const {
    return !config.is_persistent || config.shares_epilogue || steps().hint() > 32 ? 0
           : config.stages > 4                                                    ? 2
                                                                                  : 1;
  }

  Expr steps() const { return ceil_div(problem_.k, 128 / bytes_of(problem_.a_dtype)); }
  int64_t b_bytes(const HopperConfig& config) const {
    return config.tile_n * (operands_.converts_b ? 64 : 128);
  }
  int64_t stage_bytes(const HopperConfig& config) const {
    return config.tile_m * 128 * (config.splits ? 2 : 1) + b_bytes(config);
  }
  bool has_odd_tile_n(const HopperConfig& config) const {
    return config.cluster > 1 && ceil_div(problem_.n, config.tile_n) % 2 == 1 &&
           problem_.m.hint() > config.tile_m;
  }
  /// Rounded up to whole clusters.
  Expr tiles(const HopperConfig& config) const {
    const int64_t along_m = has_odd_tile_n(config) ? 2 : 1, along_n = config.cluster / along_m;
    return problem_.batches * ceil_div(problem_.m, config.tile_m * along_m) *
           ceil_div(problem_.n, config.tile_n * along_n) * config.cluster;
  }

  const GemmProblem& problem_;
  const HopperOperands& operands_;
  const Target& target_;
};

Refusal refusal_of(const GemmProblem& problem, const Target& target) {
  if (!target.chip().has.wgmma) return "the target lacks it";
  if (!problem.uses_tensor_cores() && !splits_float32(problem, target))
    return "tensor cores do not take its dtype";
  if (problem.has_prologue()) return "it has a prologue";
  if (problem.groups != 0) return "its rows are in groups";
  if (problem.k->low <= 0) return "its K may be 0";
  if (!problem.a_fits_tma && problem.how.window) {
    const Refusal why = im2col_refusal(*problem.how.window, problem.batches, problem.a_dtype);
    if (!why.empty()) return why;
  }
  if (!problem.a_fits_tma) return "TMA cannot describe its input";
  return problem.b_fits_tma ? "" : "TMA cannot describe its weights";
}

}  // namespace

Refusal im2col_refusal(const graph::Window& window, Expr groups, DType dtype) {
  if (window.is_transposed) return "it is a transposed convolution";
  if (window.axes.empty() || window.axes.size() > 3) return "its image has more than 3 sides";
  // A step past a tap's last channel must find zeros, and not the next group.
  if (groups != 1 && !symbolic::divides(128 / bytes_of(dtype), window.channels))
    return "its groups are not whole multiples of 128 bytes";
  // A tensor map shares 16 bits between the corners of all sides.
  const int64_t reach = int64_t{1} << (16 / window.axes.size() - 1);
  for (const graph::Window::Axis& axis : window.axes) {
    const Expr span = (axis.taps - 1) * axis.dilation;
    for (const Expr corner : {-axis.padding, axis.padding_after - span}) {
      if (!corner.is_constant() || corner->value < -reach || corner->value >= reach)
        return "its padding is too wide for TMA";
    }
    if (!span.is_constant() || span->value >= 2 * reach) return "its window is too wide for TMA";
    if (!axis.stride.is_constant() || axis.stride->value > 8) return "its stride is above 8";
    if (axis.size->low < 1) return "its image may be empty";
  }
  return {};
}

Support<HopperConfig> hopper_gemm(const GemmProblem& problem, const HopperOperands& operands,
                                  const Target& target) {
  Support<HopperConfig> support{refusal_of(problem, target)};
  if (!support.refusal.empty()) return support;
  const HopperGemm family(problem, operands, target);
  const auto add = [&](int64_t tile_m, int64_t tile_n) {
    for (const int64_t cluster : {1, 2}) {
      for (const auto& [is_persistent, shares] :
           {std::pair(true, false), {false, false}, {true, true}}) {
        if (const auto offer = family.offer({tile_m, tile_n, cluster, is_persistent, shares}))
          support.offers.push_back(*offer);
      }
    }
  };
  // Narrow tiles load more for each product, so they serve only where wide ones are often half
  // empty.
  const int64_t boxes = ceil_div(problem.n.hint(), kHopperBoxN);
  for (int64_t tile_m = 32; tile_m <= kHopperMaxTileM; tile_m += 16) {
    if (problem.n->high > kHopperBoxN) add(tile_m, 2 * kHopperBoxN);
    if (boxes == 1 || boxes == 3) add(tile_m, kHopperBoxN);
  }
  return support;
}

}  // namespace flyback::select

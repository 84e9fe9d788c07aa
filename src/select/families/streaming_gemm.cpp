#include "select/families/streaming_gemm.h"

#include <cmath>

#include "base/util.h"
#include "select/families/gpu_model.h"

namespace flyback::select {
namespace {

using Codes = graph::OperandFormat::Codes;

constexpr std::array<int64_t, 11> kHeights = {8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256};
constexpr int64_t kMaxStages = 8, kMaxGroups = 1023, kLeastMulticastRows = 96;
/// `StreamedScales` holds this many of each column at a time.
constexpr int64_t kRoundSlots = 8;
/// Beside its accumulators: what a thread must start with for ptxas to accept a `wgmma`, and what a
/// consumer's main loop needs.
constexpr int64_t kLeastSpareRegisters = 32, kMainLoopRegisters = 48, kPromotingRegisters = 40;

// The cost model, fitted on an H100. Times are in cycles of one SM. A "slice" is one warpgroup's 64
// columns over 32 bytes of A.

/// To decode a slice, by `Codes`.
constexpr std::array<double, 6> kDecodeCycles = {30, 47, 39, 67, 47, 39};
/// For each row of a slice: its MMA at the H100's rate, and promoting a float8 result.
constexpr double kMmaCycles = 0.44, kPromotionCycles = 0.7, kH100Flops = 4096;
/// A warpgroup that has an SM to itself waits for this share more.
constexpr double kLoneShare = 0.32;
/// For each stage that a warpgroup waits for, and from a load's issue to its data.
constexpr double kStepCycles = 54, kLoadLatency = 1570, kTmaBytesPerCycle = 42;
/// How much of the shorter of reading the weights and multiplying them does not overlap the other.
constexpr double kUnhiddenShare = 0.22;
/// Until a block has its first data, and the epilogue of one row of a warpgroup's columns.
constexpr double kStartCycles = 2260, kEpilogueRowCycles = 5;
/// To start a cluster and pass its two barriers, and more for each of its blocks.
constexpr double kClusterCycles = 2000, kClusterBlockCycles = 570;
/// Clusters of more than two leave some SMs of each GPC unused.
constexpr double kClusteredShare = 0.91;

class StreamingGemm {
 public:
  StreamingGemm(const GemmProblem& problem, const Target& target)
      : problem_(problem),
        format_(problem.how.b_format),
        target_(target),
        k_(problem.k->value),
        a_bytes_(bytes_of(problem.a_dtype)),
        b_bits_(format_.is_quantized() ? (format_.codes_per_element() > 1 ? 4 : 8) : 8 * a_bytes_) {
  }

  /// The lengths of a step that give A whole lines of 128 bytes, and B a line that TMA can swizzle.
  std::vector<int64_t> step_ks() const {
    std::vector<int64_t> found;
    for (int64_t step = 128 / a_bytes_; step * b_bits_ / 8 <= 128; step *= 2) {
      if (!format_.is_quantized() || step <= kRoundSlots * std::gcd(format_.block.k, step))
        found.push_back(step);
    }
    return found;
  }

  /// Those that waste few rows.
  std::vector<int64_t> heights() const {
    const double rows = std::max(rows_per_group(), 1.0);
    const bool is_grouped = problem_.groups != 0;
    std::vector<int64_t> found;
    for (const int64_t height : kHeights) {
      if (real(height) >= std::min(rows / 4, 64.0)) found.push_back(height);
      if (real(height) >= (is_grouped ? 2 * rows : rows)) break;
    }
    return found;
  }

  std::optional<Offer<StreamingConfig>> offer(StreamingConfig config) const {
    const int64_t steps = ceil_div(ceil_div(k_, config.step_k), config.split_k);
    const bool fills_gpu = tiles(config) * real(config.split_k - 1) >= 2 * real(target_.processors);
    if (config.split_k > 1 && (!has_wgmma() || steps < 2 || fills_gpu)) return std::nullopt;
    if (config.blocks_n > 1 &&
        (!problem_.a_fits_tma || config.split_k > 1 || config.tile_m < kLeastMulticastRows))
      return std::nullopt;
    config.wgmma_rows = config.tile_m / (promotes() && config.tile_m > 160 ? 2 : 1);
    if (!share_registers(config)) return std::nullopt;

    config.b_line_bytes = config.step_k * b_bits_ / 8;
    const int64_t stage =
        config.tile_m * (config.step_k * a_bytes_ + (problem_.has_a_scales ? 4 : 0)) +
        config.tile_n() * config.b_line_bytes;
    const int64_t scales = config.tile_n() * kRoundSlots * scale_bytes(),
                  c = config.tile_m * (config.tile_n() + 4) * 4;
    const int64_t room = (target_.shared_bytes + kDriverSharedBytes) / config.blocks_per_sm -
                         kDriverSharedBytes - kStaticSharedBytes;
    config.stages = std::min((room - scales) / stage, kMaxStages);
    if (config.stages < 3 || c > room) return std::nullopt;
    config.stages = std::min(config.stages, std::max<int64_t>(steps, 2));
    config.blocks = most_tiles_m(config) * ceil_div(problem_.n, config.tile_n() * config.blocks_n) *
                    config.blocks_n * config.split_k;
    return {{config, std::max(config.stages * stage + scales, c), estimate(config, steps)}};
  }

 private:
  bool promotes() const { return is_float8(problem_.a_dtype); }
  bool has_wgmma() const { return target_.chip().has.wgmma; }

  int64_t scale_bytes() const {
    if (!format_.is_quantized()) return 0;
    return !problem_.has_a_scales && (problem_.has_offsets || format_.has_wide_scales) ? 8 : 4;
  }

  /// Gives the consumers some of the producers' registers, if they need them.
  bool share_registers(StreamingConfig& config) const {
    const int64_t start =
        std::min<int64_t>(65536 / config.threads() / config.blocks_per_sm, 255) / 8 * 8;
    const int64_t accumulators = config.tile_m / 2;
    const int64_t needed =
        accumulators +
        (promotes() ? config.wgmma_rows / 2 + kPromotingRegisters : kMainLoopRegisters) +
        (format_.codes == Codes::Table ? 16 : 0) +
        (config.tile_m <= 64 && format_.is_quantized() ? 16 : 0);
    if (needed <= start) return true;
    const bool threads_load = !problem_.a_fits_tma || !problem_.b_fits_tma;
    const int64_t all = start * (config.warpgroups + 1);
    const int64_t of_producer = threads_load ? 56 : problem_.has_a_scales ? 40 : 32;
    config.consumer_registers =
        std::min<int64_t>((all - of_producer) / config.warpgroups, 232) / 8 * 8;
    config.producer_registers = all - config.warpgroups * config.consumer_registers;
    return has_wgmma() && needed <= config.consumer_registers &&
           accumulators + kLeastSpareRegisters <= start;
  }

  /// Each group may end in a tile with one row, and so may the rows past the last.
  Expr most_tiles_m(const StreamingConfig& config) const {
    if (problem_.groups == 0) return problem_.batches * ceil_div(problem_.m, config.tile_m);
    return min(problem_.m,
               (problem_.m + (problem_.groups + 1) * (config.tile_m - 1)) / config.tile_m);
  }

  /// How many Bs are read, if rows fall into groups at random.
  double matrices() const {
    if (problem_.groups == 0) return real(problem_.batches.hint());
    const double groups = real(problem_.groups.hint());
    return std::max(groups * (1 - std::exp(-real(problem_.m.hint()) / groups)), 1.0);
  }
  double rows_per_group() const {
    return real(problem_.m.hint()) / (problem_.groups == 0 ? 1 : matrices());
  }
  double tiles(const StreamingConfig& config) const {
    const double filled = rows_per_group() / real(config.tile_m);
    return matrices() * (problem_.groups == 0 ? std::ceil(filled) : std::max(filled + 0.5, 1.0)) *
           real(ceil_div(problem_.n.hint(), config.tile_n()));
  }

  /// With this many warpgroups at work on the SM.
  double slice_cycles(const StreamingConfig& config, double warpgroups, double slices) const {
    const double rows = real(config.tile_m);
    const double decode =
        promotes() ? kPromotionCycles * rows : kDecodeCycles.at(static_cast<size_t>(format_.codes));
    // Without `wgmma`, each warp reads all of A from shared memory, a row in a cycle.
    const double mma = rows * std::max(kMmaCycles * kH100Flops / target_.chip().flops.half,
                                       has_wgmma() ? 0.0 : 1.0);
    const double loaded =
        64 * real(config.b_line_bytes) / slices + 32 * rows / real(config.warpgroups);
    return std::max((std::hypot(decode, mma) + kStepCycles / slices) *
                        (1 + kLoneShare / (warpgroups * warpgroups)),
                    loaded / kTmaBytesPerCycle);
  }

  double estimate(const StreamingConfig& config, int64_t steps) const {
    const Chip& chip = target_.chip();
    const double warpgroups = real(config.warpgroups), slices = real(config.step_k * a_bytes_ / 32);
    const double sms = target_.processors * (config.split_k > 2 ? kClusteredShare : 1);
    const double per_sm = std::max(std::ceil(tiles(config) * real(config.split_k) / sms), 1.0),
                 together = std::min(per_sm, real(config.blocks_per_sm)),
                 waves = std::ceil(per_sm / together);
    const double main_loops =
        real(steps) *
        std::max(per_sm * warpgroups * slices * slice_cycles(config, warpgroups * together, slices),
                 waves * kLoadLatency / real(config.stages - 1));
    const double memory = matrices() * real(problem_.n.hint() * k_ * b_bits_ / 8) /
                          chip.memory_bytes_per_second * chip.clock_hz;
    const double ends =
        kStartCycles + kEpilogueRowCycles * real(config.tile_m) * warpgroups +
        (config.split_k > 1 ? kClusterCycles + kClusterBlockCycles * real(config.split_k) : 0) +
        (config.blocks_n > 1 ? 300 : 0);
    // One block's ends overlap the main loop of another on its SM.
    return seconds_of(std::max(main_loops, memory) + kUnhiddenShare * std::min(main_loops, memory) +
                          ends * (1 + (waves - 1) / together),
                      target_);
  }

  const GemmProblem& problem_;
  const graph::OperandFormat& format_;
  const Target& target_;
  int64_t k_, a_bytes_, b_bits_;
};

}  // namespace

Refusal streaming_gemm_refusal(const GemmProblem& problem, const Target& target) {
  if (problem.a_dtype == DType::E4M3) {
    if (!target.chip().has.wgmma) return "the target lacks wgmma";
    if (problem.has_a_scales && problem.how.b_format.block.k != 128)
      return "its blocks are not 128 long";
  } else if (!is_half(problem.a_dtype)) {
    return "it is not in half precision or e4m3";
  }
  if (!problem.k.is_constant() || problem.k->value == 0 || problem.k->value % 32 != 0)
    return "its K is not a fixed multiple of 32";
  if (problem.n->low < 8) return "its N may be below 8";
  if (!problem.groups.is_constant() || problem.groups->value > kMaxGroups)
    return "it has no fixed number of groups below 1,024";
  if (problem.has_prologue() || problem.how.k_ranges) return "it has a prologue or ranges of K";
  return problem.b_path == OperandPath::TransposedCopy ? "its weights are not K-major" : "";
}

Support<StreamingConfig> streaming_gemm(const GemmProblem& problem, const Target& target) {
  Support<StreamingConfig> support{streaming_gemm_refusal(problem, target)};
  if (!support.refusal.empty()) return support;
  const StreamingGemm family(problem, target);
  for (const int64_t tile_m : family.heights()) {
    for (const auto& [warpgroups, blocks_per_sm] :
         {std::pair(1, 2), {1, 3}, {2, 1}, {2, 2}, {3, 1}, {4, 1}}) {
      for (const auto& [split_k, blocks_n] :
           {std::pair(1, 1), {1, 2}, {2, 1}, {3, 1}, {4, 1}, {6, 1}, {8, 1}}) {
        for (const int64_t step_k : family.step_ks()) {
          if (const auto offer =
                  family.offer({tile_m, warpgroups, blocks_per_sm, split_k, blocks_n, step_k}))
            support.offers.push_back(*offer);
        }
      }
    }
  }
  return support;
}

}  // namespace flyback::select

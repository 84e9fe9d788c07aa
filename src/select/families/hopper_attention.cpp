#include "select/families/hopper_attention.h"

#include <cmath>

#include "base/util.h"
#include "select/families/gpu_model.h"

namespace flyback::select {
namespace {

constexpr int64_t kMaxStages = 3, kWidestPersistentHead = 128, kWidestValues = 256;
/// With masks or other work for each score, longer steps spill registers.
constexpr int64_t kLongestMaskedStep = 128;
/// How much of K and V the tiles that run together may use, and still find it in L2.
constexpr int64_t kCachedBytes = 32 << 20;

// The cost model, fitted on an H100. Times are in cycles of one SM.

/// A consumer's softmax for each key, without and with work for each score, and its fixed part.
constexpr double kSoftmaxCycles = 7, kBiasedSoftmaxCycles = 10, kSoftmaxFixedCycles = 100;
/// The part of the shorter of GEMMs and softmax that the longer fails to hide, with deep overlap
/// and with ping-pong alone.
constexpr double kUnhiddenShare = 0.1, kUnhiddenShareInPingPong = 0.2;
/// The part of its GEMMs that an overlapping consumer still waits for, and its waits in a step.
constexpr double kAwaitedShare = 0.6, kStepLatency = 300;
/// For TMA to load a line. It is slower if lines do not start a 32-byte sector.
constexpr double kLineCycles = 3, kMisalignedLineCycles = 4.5;
/// For each key, a load that a consumer's threads make for each score.
constexpr double kScoreLoadCycles = 12;
/// Starting and ending a tile.
constexpr double kTileCycles = 4000, kResidentTileCycles = 2500, kOwnBlockTileCycles = 7500;
/// How much longer persistent blocks take over tiles of unequal length.
constexpr double kImbalance = 1.03;
/// What a mask costs on average if TMA does not load it. It is read only where it has holes.
constexpr double kUnloadedMaskPenalty = 1.03;
/// Starting a cluster, for each of its blocks.
constexpr double kClusterCycles = 2000;
/// However few tiles with key ranges there are, the longest takes this many times the average.
constexpr double kMinUnevenWaves = 1.5;

class HopperAttention {
 public:
  HopperAttention(const AttentionProblem& problem, const Target& target)
      : problem_(problem),
        target_(target),
        head_dim_(problem.head_dim->value),
        head_dim_v_(problem.head_dim_v->value) {}

  std::optional<Offer<HopperAttentionConfig>> offer(HopperAttentionConfig config) const {
    int64_t shared_bytes = 0;
    if (!fit(config, shared_bytes)) return std::nullopt;
    config.box_width = box_width();
    const int64_t max_blocks = target_.processors / config.cluster * config.cluster;
    config.blocks = config.is_persistent ? min(tiles(config), max_blocks) : tiles(config);
    const int64_t head_bytes =
        std::max<int64_t>(problem_.keys.hint(), 1) * (head_dim_ + head_dim_v_) * 2;
    config.heads_together = std::clamp<int64_t>(kCachedBytes / head_bytes, 4, 1024);
    return {{config, shared_bytes, estimate(config)}};
  }

 private:
  bool fit(HopperAttentionConfig& config, int64_t& shared_bytes) const {
    // Tiles with key ranges differ in their keys, so the blocks of a cluster could not share them.
    if (config.cluster > 1 && (problem_.has_key_ranges || config.consumers == 1)) return false;
    // Only tiles of unequal length, or heads too wide for a separate O, get a block each.
    if (!config.is_persistent &&
        (config.cluster > 1 || (!problem_.has_key_ranges && head_dim_v_ <= kWidestPersistentHead)))
      return false;
    if (config.loads_score_input && problem_.score_input_bytes == 0) return false;
    config.holds_score_input = problem_.score_input_period > 0 && !problem_.has_key_ranges &&
                               config.tile_n % problem_.score_input_period == 0 &&
                               divides(config.tile_n, problem_.keys);
    if ((problem_.has_key_ranges || problem_.has_work_per_score) &&
        config.tile_n > kLongestMaskedStep)
      return false;
    // A bias that grows along the keys, as ALiBi's does, would make each speculation fail.
    config.speculates = !problem_.work_follows_keys;
    const int64_t dim_qk = round_up(head_dim_, box_width()), dim_v = head_dim_v_;
    // A thread's share of S and O in floats, and of P in pairs, and a guess at everything else.
    const int64_t registers =
        (config.tile_n * 3 / 2 + dim_v) / 2 + (problem_.work_follows_keys ? 44 : 30) +
        (loads_by_threads(config) > 0 || config.holds_score_input ? config.tile_n / 2 : 0);
    const int64_t spare_registers = (config.consumers == 3 ? 160 : 232) - registers;
    // As in `HopperAttention::kSharedBytes`.
    const int64_t input_bytes = config.loads_score_input ? problem_.score_input_bytes : 0;
    const int64_t q_bytes = config.tile_m() * dim_qk * 2,
                  o_bytes = config.tile_m() * (round_up(dim_v, 16) * 2 + 16),
                  fixed_bytes = q_bytes + (config.is_persistent ? o_bytes : 0),
                  per_key_bytes = config.tile_n * 4,
                  stage_bytes = config.tile_n * (dim_qk + round_up(dim_v, box_width())) * 2 +
                                config.tile_m() * round_up(config.tile_n * input_bytes, 128);
    const int64_t fitting_stages =
        (target_.shared_bytes - kStaticSharedBytes - fixed_bytes) / (stage_bytes + per_key_bytes);
    const Expr steps = ceil_div(problem_.keys, config.tile_n);
    config.kv_is_resident = !problem_.has_key_ranges && config.cluster == 1 &&
                            config.is_persistent && steps.is_constant() &&
                            steps->value <= fitting_stages;
    config.q_in_registers = spare_registers >= round_up(head_dim_, 16) / 4;
    config.stages = config.kv_is_resident ? steps->value : std::min(fitting_stages, kMaxStages);
    // A speculative softmax releases K a step later if it is overlapped, so it needs a third stage.
    config.overlaps_softmax = config.kv_is_resident || config.stages >= 3 || !config.speculates;
    shared_bytes = std::max(fixed_bytes + config.stages * stage_bytes, o_bytes) +
                   config.stages * per_key_bytes;
    return (config.kv_is_resident || config.stages >= 2) && spare_registers >= 0;
  }

  double estimate(const HopperAttentionConfig& config) const {
    const int64_t keys = problem_.keys.hint(), dim_qk = head_dim_, dim_v = head_dim_v_;
    // With key ranges, a tile also takes the steps in which its queries' ranges begin and end.
    const double steps = problem_.has_key_ranges
                             ? real(2 * problem_.typical_keys + config.tile_m() + config.tile_n) /
                                   2 / real(config.tile_n)
                             : real(ceil_div(keys, config.tile_n));
    // Cycles of one step of one consumer, at 32 multiply-adds a cycle for each of its 64 rows.
    const double gemms = real(config.tile_n * (round_up(dim_qk, 16) + dim_v)) / 32;
    const double softmax = real(config.tile_n) * (problem_.has_work_per_score ? kBiasedSoftmaxCycles
                                                                              : kSoftmaxCycles) +
                           real(config.tile_n * loads_by_threads(config)) * kScoreLoadCycles +
                           real(dim_v) + kSoftmaxFixedCycles;
    const bool overlaps_deeply = config.consumers == 3 || config.overlaps_softmax;
    const double busy =
        std::max(gemms, softmax) +
        (overlaps_deeply ? kUnhiddenShare : kUnhiddenShareInPingPong) * std::min(gemms, softmax);
    const double latency =
        gemms * (config.overlaps_softmax ? kAwaitedShare : 1) + softmax + kStepLatency;
    const double lines =
        real(config.tile_n * (ceil_div(dim_qk, box_width()) + ceil_div(dim_v, box_width())) /
             config.cluster);
    const double tma = config.kv_is_resident
                           ? 0
                           : lines * (dim_qk % 16 == 0 ? kLineCycles : kMisalignedLineCycles);
    const double step = std::max({real(config.consumers) * busy, latency, tma});

    const double tiles_per_sm = real(tiles(config).hint()) / target_.processors;
    const double waves =
        problem_.has_key_ranges ? std::max(tiles_per_sm, kMinUnevenWaves) : std::ceil(tiles_per_sm);
    double tile = steps * step + (config.kv_is_resident  ? kResidentTileCycles
                                  : config.is_persistent ? kTileCycles
                                                         : kOwnBlockTileCycles);
    if (config.is_persistent && problem_.has_key_ranges) tile *= kImbalance;
    if (problem_.score_input_is_optional && !config.loads_score_input) tile *= kUnloadedMaskPenalty;
    return seconds_of(waves * tile + kClusterCycles * real(config.cluster), target_);
  }

  /// For each score.
  int64_t loads_by_threads(const HopperAttentionConfig& config) const {
    const bool saves_one =
        config.holds_score_input || (config.loads_score_input && !problem_.score_input_is_optional);
    return std::max<int64_t>(problem_.loads_per_score - (saves_one ? 1 : 0), 0);
  }

  /// The wider one, unless it would pad a head dimension more.
  int64_t box_width() const {
    return round_up(head_dim_, 32) % 64 == 0 && round_up(head_dim_v_, 32) % 64 == 0 ? 64 : 32;
  }

  /// Rounded up to whole clusters.
  Expr tiles(const HopperAttentionConfig& config) const {
    return problem_.batches * ceil_div(problem_.queries, config.tile_m() * config.cluster) *
           config.cluster;
  }

  const AttentionProblem& problem_;
  const Target& target_;
  int64_t head_dim_, head_dim_v_;
};

Refusal refusal_of(const AttentionProblem& problem, const Target& target) {
  if (!target.chip().has.wgmma) return "the target lacks it";
  if (!is_half(problem.kv_dtype)) return "its keys are not in half precision";
  if (problem.head_dim_v->value > kWidestValues) return "its values are wider than 256";
  if (problem.keys->low == 0) return "it may have no keys";
  return problem.fits_tma ? "" : "TMA cannot describe its queries, keys or values";
}

}  // namespace

Support<HopperAttentionConfig> hopper_attention(const AttentionProblem& problem,
                                                const Target& target) {
  Support<HopperAttentionConfig> support{refusal_of(problem, target)};
  if (!support.refusal.empty()) return support;
  const HopperAttention family(problem, target);
  for (const int64_t tile_n : {64, 80, 96, 112, 128, 144, 160, 176, 208}) {
    for (const int64_t consumers : {1, 2, 3}) {
      for (const int64_t cluster : {1, 2}) {
        for (const auto& [is_persistent, loads_score_input] :
             {std::pair(true, true), {true, false}, {false, true}, {false, false}}) {
          if (const auto offer =
                  family.offer({consumers, tile_n, cluster, is_persistent, loads_score_input}))
            support.offers.push_back(*offer);
        }
      }
    }
  }
  return support;
}

}  // namespace flyback::select

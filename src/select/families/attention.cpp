#include "select/families/attention.h"

#include "base/util.h"
#include "select/families/gpu_model.h"

namespace flyback::select {
namespace {

constexpr int64_t kWidestHead = 256;
/// Static shared memory, and the driver's own.
constexpr int64_t kReservedBytes = 2 << 10;
/// Above this estimate, a thread is likely to spill.
constexpr int64_t kMaxRegisters = 240;

// The cost model, fitted on an H100. Times are in cycles of one SM.

/// A warp's MMAs do this many multiply-adds in a cycle.
constexpr double kWarpMacsPerCycle = 256;
/// A warp's softmax for each score, and its fixed work in a step.
constexpr double kSoftmaxCycles = 0.45, kStepCycles = 150;
/// How much longer a warp takes if no other hides its stalls.
constexpr double kLoneWarpPenalty = 1.4;
constexpr double kLoadLatency = 800;
/// Starting and ending a block, and the exchange within a cluster.
constexpr double kBlockCycles = 1200, kSplitKvCycles = 1000;
/// Loading Q and combining the partial results, in elements of both.
constexpr double kElementsPerCycle = 40;

class Attention {
 public:
  Attention(const AttentionProblem& problem, const Target& target)
      : problem_(problem),
        target_(target),
        head_dim_(problem.head_dim->value),
        head_dim_v_(problem.head_dim_v->value) {}

  std::optional<Offer<AttentionConfig>> offer(AttentionConfig config) const {
    if (!fit(config)) return std::nullopt;
    config.blocks_per_sm = occupancy(config);
    return {{config, shared_bytes(config), estimate(config)}};
  }

 private:
  /// Loads as far ahead as is useful and fits.
  bool fit(AttentionConfig& config) const {
    const bool may_split =
        target_.chip().has.clusters && config.blocks(problem_).hint() <= 2 * target_.processors;
    if ((config.split_kv > 1 && !may_split) ||
        (registers(config) > kMaxRegisters && config.warp_n > 16))
      return false;
    const int64_t steps =
        std::max<int64_t>(ceil_div(problem_.keys, config.split_kv * config.tile_n())->high, 1);
    // All blocks of a small problem should be resident at once, so they share an SM's memory.
    const int64_t sharing = std::max<int64_t>(blocks_on_sm(config), 1);
    for (config.prefetch = std::min<int64_t>(steps, sharing <= 3 ? 3 : 1); config.prefetch > 0;
         --config.prefetch) {
      config.stages = std::min(config.prefetch + 1, steps);
      if (shared_bytes(config) + kReservedBytes <=
          target_.shared_bytes / (config.prefetch > 1 ? sharing : 1))
        return true;
    }
    return false;
  }

  double estimate(const AttentionConfig& config) const {
    const double dims = real(head_dim_ + head_dim_v_), warps = real(config.threads() / 32);
    const double steps =
        real(ceil_div(ceil_div(problem_.keys.hint(), config.split_kv), config.tile_n()));
    // Cycles of one step of one block.
    const double per_warp =
        real(config.warp_m * config.warp_n) * (dims / kWarpMacsPerCycle + kSoftmaxCycles) +
        kStepCycles;
    // K and V are written once and read by each warp along M, at 64 elements a cycle.
    const double shared = real(config.tile_n()) * dims / 64 * real(config.warps_m + 1);
    const double l2 = real(config.tile_n()) * dims * 2 / kL2BytesPerCycle;
    const double on_sm = real(blocks_on_sm(config)),
                 resident = std::min(real(occupancy(config)), on_sm);
    const double step = std::max({per_warp * std::max(warps / 4, kLoneWarpPenalty / resident),
                                  shared, l2, kLoadLatency / real(config.prefetch) / resident});
    const double ends = kBlockCycles +
                        real(config.tile_m() * config.warps_n) * dims / kElementsPerCycle +
                        (config.split_kv > 1 ? kSplitKvCycles : 0);
    return seconds_of(on_sm * (steps * step + ends / resident), target_);
  }

  /// A cluster lies within one GPC, so large clusters leave about one SM in eight unused.
  int64_t blocks_on_sm(const AttentionConfig& config) const {
    const int64_t usable = target_.processors * (config.split_kv > 2 ? 7 : 8) / 8;
    return ceil_div(config.blocks(problem_).hint(), usable);
  }

  /// A thread's share of O and S in floats, and of P and Q in pairs, and 48 for everything else.
  int64_t registers(const AttentionConfig& config) const {
    const int64_t per_row = head_dim_v_ + config.warp_n * 3 / 2 + head_dim_ / 2;
    return config.warp_m * per_row / 32 + 48;
  }

  int64_t occupancy(const AttentionConfig& config) const {
    return blocks_per_sm(target_, shared_bytes(config) + kReservedBytes,
                         registers(config) * config.threads());
  }

  /// Mirrors `Attention::kSharedBytes`.
  int64_t shared_bytes(const AttentionConfig& config) const {
    const int64_t pitch_qk = round_up(head_dim_, 16) * 2 + 16,
                  pitch_v = round_up(head_dim_v_, 16) * 2 + 16, pitch_o = (head_dim_v_ + 8) * 4;
    const int64_t main_loop = config.tile_m() * pitch_qk +
                              config.stages * config.tile_n() * (pitch_qk + pitch_v),
                  partials = config.warps_n * config.tile_m() * pitch_o,
                  inbox = (config.split_kv - 1) * config.max_m(problem_) * pitch_o;
    return std::max(main_loop, partials) + inbox;
  }

  const AttentionProblem& problem_;
  const Target& target_;
  int64_t head_dim_, head_dim_v_;
};

}  // namespace

Refusal mma_attention_refusal(const AttentionProblem& problem) {
  if (!is_half(problem.dtype)) return "it is not in half precision";
  for (const Expr width : {problem.head_dim, problem.head_dim_v}) {
    if (!width.is_constant() || width->value % 8 != 0 || width->value > kWidestHead)
      return "its head width is not a fixed multiple of 8, up to 256";
  }
  return {};
}

Support<AttentionConfig> mma_attention(const AttentionProblem& problem, const Target& target) {
  Support<AttentionConfig> support{mma_attention_refusal(problem)};
  if (!support.refusal.empty()) return support;
  const Attention family(problem, target);
  for (const auto& [warps_m, warps_n] :
       {std::pair(1, 2), {1, 4}, {1, 8}, {2, 2}, {2, 4}, {4, 1}, {4, 2}, {8, 1}}) {
    for (const auto& [warp_m, warp_n] :
         {std::pair(16, 16), {16, 32}, {16, 64}, {32, 32}, {32, 64}}) {
      for (const int split_kv : {1, 2, 3, 4, 6, 8}) {
        if (const auto offer = family.offer({warps_m, warps_n, warp_m, warp_n, split_kv}))
          support.offers.push_back(*offer);
      }
    }
  }
  return support;
}

}  // namespace flyback::select

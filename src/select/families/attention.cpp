#include "select/families/attention.h"

#include "base/util.h"
#include "select/families/gpu_model.h"

namespace flyback::select {
namespace {

/// The most of a query, and of a row of the output, that a warp holds in registers.
constexpr int64_t kHeldBytes = 512;
constexpr int64_t kWidestKeyBytes = 1152, kWidestValueBytes = 2 * kHeldBytes;
/// With wider heads and more queries than this, two GEMMs are faster.
constexpr int64_t kMostWideQueries = 256;
constexpr int64_t kMostThreads = 256;
/// Of K and V that are bytes, `ldmatrix` takes this many columns at once.
constexpr int64_t kByteColumns = 32;
/// Static shared memory, and the driver's own.
constexpr int64_t kReservedBytes = 2 << 10;
/// Above this estimate, a thread is likely to spill.
constexpr int64_t kMaxRegisters = 240;
/// In decoding for many sequences, a cache this long is streamed, and a block takes this much of
/// it.
constexpr int64_t kLeastStreamedKeys = 512, kBalancedKeys = 2048;

// The cost model, fitted on an H100. Times are in cycles of one SM.

/// A warp's MMAs do this many multiply-adds in a cycle.
constexpr double kWarpMacsPerCycle = 256;
/// How much longer they take in float32.
constexpr double kFloat32Penalty = 6;
/// A warp's softmax for each score, and its fixed work in a step.
constexpr double kSoftmaxCycles = 0.45, kStepCycles = 150;
/// A load that a warp makes for each score.
constexpr double kScoreLoadCycles = 0.75;
/// How much longer a warp takes if no other hides its stalls.
constexpr double kLoneWarpPenalty = 1.4;
constexpr double kLoadLatency = 800;
/// Starting and ending a block, and the exchange within a cluster.
constexpr double kBlockCycles = 1200, kSplitKvCycles = 1000;
/// Loading Q and combining the partial results, in elements of both.
constexpr double kElementsPerCycle = 40;

bool is_held(Expr width, DType dtype) { return width->value * bytes_of(dtype) <= kHeldBytes; }

bool is_wide(const AttentionProblem& problem) {
  return !is_held(problem.head_dim, problem.dtype) || !is_held(problem.head_dim_v, problem.dtype);
}

class Attention {
 public:
  Attention(const AttentionProblem& problem, const Target& target)
      : problem_(problem),
        target_(target),
        head_dim_(problem.head_dim->value),
        head_dim_v_(problem.head_dim_v->value) {}

  std::optional<Offer<AttentionConfig>> offer(AttentionConfig config) const {
    config.q_in_registers = is_held(problem_.head_dim, problem_.dtype);
    config.warps_v = is_held(problem_.head_dim_v, problem_.dtype) ? 1 : 2;
    if (config.threads() > kMostThreads ||
        (config.warps_m * config.warps_n == 1 && !is_wide(problem_)) || !fit(config))
      return std::nullopt;
    config.blocks_per_sm = occupancy(config);
    return {{config, shared_bytes(config), estimate(config)}};
  }

 private:
  /// Loads as far ahead as is useful and fits.
  bool fit(AttentionConfig& config) const {
    if (!splits_well(config) || (registers(config) > kMaxRegisters && config.warp_n > 16))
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

  bool splits_well(const AttentionConfig& config) const {
    const bool has_clusters = target_.chip().has.clusters;
    const int64_t blocks = config.blocks(problem_).hint(), tiles = blocks / config.split_kv,
                  keys = problem_.keys.hint();
    const bool streams_caches = problem_.queries->high <= 16 && tiles > target_.processors &&
                                keys >= kLeastStreamedKeys && fits_four_warps();
    if (!streams_caches)
      return config.split_kv == 1 || (has_clusters && blocks <= 2 * target_.processors);
    // DRAM sets the pace, and fewer warps cannot keep it. Among few sequences of unknown lengths,
    // the longest would finish alone unless it is split.
    const bool balances =
        has_clusters && problem_.lengths_may_differ && tiles <= 4 * target_.processors;
    return config.warps_m == 1 && config.warps_n == 4 && config.warp_m == 16 &&
           config.split_kv == (balances ? std::clamp<int64_t>(keys / kBalancedKeys, 1, 4) : 1);
  }

  bool fits_four_warps() const {
    return shared_bytes({1, 4, 16, 16, 4, 1, 2}) + kReservedBytes <= target_.shared_bytes;
  }

  double estimate(const AttentionConfig& config) const {
    const double dims = real(head_dim_ + head_dim_v_ / config.warps_v),
                 warps = real(config.threads() / 32);
    const double steps =
        real(ceil_div(ceil_div(problem_.keys.hint(), config.split_kv), config.tile_n()));
    // Cycles of one step of one block.
    const double macs = is_half(problem_.dtype) ? dims : dims * kFloat32Penalty;
    const double bytes = real(key_bytes());
    const double per_warp =
        real(config.warp_m * config.warp_n) * (macs / kWarpMacsPerCycle + kSoftmaxCycles +
                                               real(problem_.loads_per_score) * kScoreLoadCycles) +
        kStepCycles;
    // K and V are written once and read by each warp along M, at 128 bytes a cycle.
    const double read = real(config.warps_m * config.warps_v) * dims * bytes_of(problem_.kv_dtype);
    const double shared = real(config.tile_n()) * (bytes + read) / 128;
    const double l2 = real(config.tile_n()) * bytes / kL2BytesPerCycle;
    const double on_sm = real(blocks_on_sm(config)),
                 resident = std::min(real(occupancy(config)), on_sm);
    const double step = std::max({per_warp * std::max(warps / 4, kLoneWarpPenalty / resident),
                                  shared, l2, kLoadLatency / real(config.prefetch) / resident});
    const double ends = kBlockCycles +
                        real(config.tile_m() * config.warps_n) * dims / kElementsPerCycle +
                        (config.split_kv > 1 ? kSplitKvCycles : 0);
    return seconds_of(on_sm * (steps * step + ends / resident), target_);
  }

  int64_t key_bytes() const {
    return (head_dim_ + (problem_.v_is_in_k ? 0 : head_dim_v_)) * bytes_of(problem_.kv_dtype);
  }

  /// A cluster lies within one GPC, so large clusters leave about one SM in eight unused.
  int64_t blocks_on_sm(const AttentionConfig& config) const {
    const int64_t usable = target_.processors * (config.split_kv > 2 ? 7 : 8) / 8;
    return ceil_div(config.blocks(problem_).hint(), usable);
  }

  /// A thread's share of O and S in floats, and of P and Q in pairs, and 48 for everything else.
  int64_t registers(const AttentionConfig& config) const {
    const int64_t of_o = head_dim_v_ / config.warps_v,
                  of_q = config.q_in_registers ? head_dim_ : 32;
    const int64_t per_row = is_half(problem_.dtype) ? of_o + config.warp_n * 3 / 2 + of_q / 2
                                                    : of_o + config.warp_n * 2 + of_q * 2;
    return config.warp_m * per_row / 32 + 48;
  }

  int64_t occupancy(const AttentionConfig& config) const {
    return blocks_per_sm(target_, shared_bytes(config) + kReservedBytes,
                         registers(config) * config.threads());
  }

  /// Mirrors `Attention::kSharedBytes`.
  int64_t shared_bytes(const AttentionConfig& config) const {
    const auto pitch = [](int64_t width, DType dtype) {
      return round_up(width * bytes_of(dtype), 32) + 16;
    };
    const int64_t pitch_kv = pitch(head_dim_, problem_.kv_dtype) +
                             (problem_.v_is_in_k ? 0 : pitch(head_dim_v_, problem_.kv_dtype)),
                  pitch_o = (head_dim_v_ + 8) * 4;
    const int64_t main_loop = config.tile_m() * pitch(head_dim_, problem_.dtype) +
                              config.stages * config.tile_n() * pitch_kv,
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
  if (widened(problem.dtype) != DType::F32) return "it is in float64";
  for (const auto& [width, most_bytes] :
       {std::pair(problem.head_dim, kWidestKeyBytes), {problem.head_dim_v, kWidestValueBytes}}) {
    if (!width.is_constant() || width->value * bytes_of(problem.dtype) > most_bytes)
      return "its head width is not fixed, and at most 576, with values of 512 (half in float32)";
    const int64_t grain = (bytes_of(problem.kv_dtype) == 1 ? kByteColumns : 8) *
                          (is_held(width, problem.dtype) ? 1 : 2);
    if (width->value % grain != 0) return "its head width is not a multiple of 8 (16 above 256)";
  }
  if (is_wide(problem) && problem.queries.hint() > kMostWideQueries)
    return "its heads are wider than 256 (128 in float32), and it has more than 256 queries";
  return {};
}

int64_t most_split_kv(const AttentionProblem& problem, const Target& target) {
  return !target.chip().has.clusters ? 1 : is_wide(problem) ? 2 : 8;
}

Support<AttentionConfig> mma_attention(const AttentionProblem& problem, const Target& target) {
  Support<AttentionConfig> support{mma_attention_refusal(problem)};
  if (!support.refusal.empty()) return support;
  const Attention family(problem, target);
  for (const auto& [warps_m, warps_n] :
       {std::pair(1, 1), {1, 2}, {1, 4}, {1, 8}, {2, 2}, {2, 4}, {4, 1}, {4, 2}, {8, 1}}) {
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

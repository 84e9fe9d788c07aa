// Attention on any GPU, `kernels/cuda/attention.h`, on `cp.async` and `mma.sync`.
#pragma once

#include <algorithm>

#include "select/families/families.h"

namespace flyback::select {

/// See `AttentionProblem` in the template.
struct AttentionConfig {
  int64_t warps_m, warps_n;
  int64_t warp_m, warp_n;  ///< One warp's queries, and its keys in a step.
  int64_t split_kv;
  int64_t prefetch = 0, stages = 0, warps_v = 1, blocks_per_sm = 1;
  bool q_in_registers = true;

  int64_t tile_m() const { return warps_m * warp_m; }
  int64_t tile_n() const { return warps_n * warp_n; }
  int64_t threads() const { return 32 * warps_m * warps_n * warps_v; }
  Expr blocks(const AttentionProblem& problem) const {
    return problem.batches * ceil_div(problem.queries, tile_m()) * split_kv;
  }
  /// The most queries that a tile has in any call.
  int64_t max_m(const AttentionProblem& problem) const {
    return std::clamp<int64_t>(problem.queries->high, 1, tile_m());
  }
};

/// Whatever passes this has at least one configuration, on every GPU.
Refusal mma_attention_refusal(const AttentionProblem& problem);
/// How many blocks of a cluster can split one tile's keys.
int64_t most_split_kv(const AttentionProblem& problem, const Target& target);
Support<AttentionConfig> mma_attention(const AttentionProblem& problem, const Target& target);

}  // namespace flyback::select

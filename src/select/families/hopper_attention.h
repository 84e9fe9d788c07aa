// Hopper's attention, `kernels/cuda/hopper_attention.h`, on TMA and `wgmma`.
#pragma once

#include "select/families/families.h"

namespace flyback::select {

/// See `HopperAttentionProblem`.
struct HopperAttentionConfig {
  int64_t consumers, tile_n, cluster;
  bool is_persistent, loads_score_input;
  int64_t stages = 0, box_width = 0, heads_together = 0;
  bool speculates = false, overlaps_softmax = false, q_in_registers = false, kv_is_resident = false;
  bool holds_score_input = false;
  Expr blocks = 0;

  int64_t tile_m() const { return 64 * consumers; }
};

Support<HopperAttentionConfig> hopper_attention(const AttentionProblem& problem,
                                                const Target& target);

}  // namespace flyback::select

// The GEMM for quantized weights, groups of rows and split-K across blocks,
// `kernels/cuda/streaming_gemm.h`.
#pragma once

#include "select/families/families.h"

namespace flyback::select {

/// The columns of one consumer warpgroup, and the most rows of a tile.
inline constexpr int64_t kStreamingWarpgroupN = 64, kStreamingMaxTileM = 256;

/// See `StreamingGemmProblem`.
struct StreamingConfig {
  int64_t tile_m, warpgroups, blocks_per_sm, split_k, blocks_n, step_k;
  int64_t stages = 0, wgmma_rows = 0, b_line_bytes = 0, consumer_registers = 0,
          producer_registers = 0;
  Expr blocks = 0;

  int64_t tile_n() const { return warpgroups * kStreamingWarpgroupN; }
  int64_t threads() const { return (warpgroups + 1) * 128; }
};

/// Whatever this does not refuse has an offer, however its operands lie.
Refusal streaming_gemm_refusal(const GemmProblem& problem, const Target& target);
Support<StreamingConfig> streaming_gemm(const GemmProblem& problem, const Target& target);

}  // namespace flyback::select

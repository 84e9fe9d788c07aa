// The GEMM of any shape and dtype, `kernels/cuda/tiled_gemm.h`, on `cp.async` and `mma.sync`.
#pragma once

#include <array>

#include "select/families/families.h"

namespace flyback::select {

inline constexpr std::array<int64_t, 6> kTiledHeights = {16, 32, 48, 64, 96, 128};

/// See `TiledGemmProblem`.
struct TiledConfig {
  int64_t tile_m, tile_n;
  int64_t warps_m, warps_n, split_k;
  int64_t prefetch_a = 0, prefetch_b = 0, stages_a = 0, stages_b = 0;
  int64_t blocks_per_sm = 1;
  bool prefetches_b_to_l2 = false;

  int64_t threads() const { return 32 * warps_m * warps_n * split_k; }
  /// The fewest, up to a warp, with which the prologue's iterations cover the tile's rows evenly.
  int64_t threads_per_row() const {
    int64_t count = 1;
    while (count < 32 && tile_m % (threads() / count) != 0) count *= 2;
    return count;
  }
  Expr blocks(const GemmProblem& problem) const {
    return problem.batches * ceil_div(problem.m, tile_m) * ceil_div(problem.n, tile_n);
  }
};

Support<TiledConfig> tiled_gemm(const GemmProblem& problem, const Target& target);
/// Whether a block of the shortest tile can hold all of its A, beside the stages of B.
bool tiled_gemm_holds_a(const GemmProblem& problem, const Target& target);

}  // namespace flyback::select

// Hopper's GEMM, `kernels/cuda/hopper_gemm.h`, on TMA and `wgmma`.
#pragma once

#include "select/families/families.h"

namespace flyback::select {

inline constexpr int64_t kHopperBoxN = 64, kHopperMaxTileM = 256;

struct HopperOperands {
  bool converts_b;       ///< B is int8 in memory, and is widened in registers.
  DType c_dtype;         ///< Of the C tile in shared memory.
  bool a_is_misaligned;  ///< Its lines do not start 32-byte sectors.
  /// Its rows are evenly spaced only within each run of `kHopperMaxTileM`, so no tile may span two.
  bool a_has_gaps;
};

/// See `HopperGemmProblem`.
struct HopperConfig {
  int64_t tile_m, tile_n, cluster;
  bool is_persistent, shares_epilogue;
  int64_t stages = 0, lead_steps = 0;
  bool has_odd_tile_n = false, promotes = false, splits = false;
  Expr blocks = 0;

  /// The rows of one `wgmma`.
  int64_t consumer_m() const { return tile_m * tile_n / (2 * kHopperBoxN); }
  /// A `wgmma`'s operands must fit in the registers that each thread starts with.
  int threads() const { return consumer_m() > 192 ? 384 : 512; }
};

/// Why TMA's im2col mode cannot load these patches from a channels-last image.
Refusal im2col_refusal(const graph::Window& window, Expr groups, DType dtype);

Support<HopperConfig> hopper_gemm(const GemmProblem& problem, const HopperOperands& operands,
                                  const Target& target);

}  // namespace flyback::select

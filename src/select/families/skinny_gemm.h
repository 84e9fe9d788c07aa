// The GEMM of few rows, `kernels/cuda/skinny_gemm.h`, which streams B and decodes it in registers.
#pragma once

#include "select/families/families.h"

namespace flyback::select {

/// In one step, a warp takes this many chunks of 16 bytes from each of a tile's columns of B.
inline constexpr int64_t kSkinnyTileN = 16, kSkinnyStepChunks = 8;

/// See `SkinnyGemmProblem`.
struct SkinnyConfig {
  int64_t threads = 0, stages = 0;
  bool uses_tma = false, k_outermost = false, uses_fixed_point = false;
  int64_t tiles = 0, split_k = 0;
  bool a_is_resident = false, streams_scales = false;

  bool operator==(const SkinnyConfig&) const = default;
  int64_t warps() const { return threads / 32; }
};

Support<SkinnyConfig> skinny_gemm(const GemmProblem& problem, const Target& target);

}  // namespace flyback::select

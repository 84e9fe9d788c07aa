// The shared memory of the skinny GEMM, as a function of plain numbers. It mirrors the layout in
// kernels/cuda/skinny_gemm.h, and every generated kernel asserts that the two agree.
#pragma once

#include "graph/graph.h"

namespace flyback::codegen::cuda {

struct SkinnyShape {
  /// In one step, a warp takes `kStepChunks` chunks of 16 bytes from each of a tile's columns of B.
  static constexpr int64_t kTileN = 16, kStepChunks = 8;

  int64_t max_m, k;
  DType dtype;  ///< Of A.
  graph::Packing format;
  int64_t group_size;               ///< Of B's quantization, or 0 without any.
  bool has_offsets_or_wide_scales;  ///< Either doubles the size of a group's parameters.

  /// How many chunks of A span the same K as one of B.
  int64_t expansion() const;
};

/// See `SkinnyGemmProblem`.
struct SkinnyConfig {
  int64_t threads = 0, stages = 0;
  bool uses_tma = false, k_outermost = false, uses_fixed_point = false;
  int64_t tiles = 0, split_k = 0;
  bool a_is_resident = false;

  bool operator==(const SkinnyConfig&) const = default;
  int64_t warps() const { return threads / 32; }
};

/// All in bytes, for a whole block.
struct SkinnyLayout {
  int64_t stage;         ///< One stage of every warp's pipeline for B.
  int64_t partial_c;     ///< One C for each split of K. With K outermost, it replaces the rest.
  int64_t quant_params;  ///< Of all groups of the block's columns.
  int64_t a;
  int64_t beside_stages;  ///< All that the main loop needs but the stages.
  int64_t total;
};

SkinnyLayout skinny_layout(const SkinnyShape& shape, const SkinnyConfig& config);

}  // namespace flyback::codegen::cuda

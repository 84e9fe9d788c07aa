// A convolution's patches as TMA's im2col mode loads them.
#pragma once

#include "codegen/cuda/hooks.h"

namespace flyback::codegen::cuda {

/// A box is 128 bytes of channels at one tap, for consecutive positions. TMA fills in zeros for the
/// padding, and past the last channel. So the main loop runs over a K in which each tap's channels
/// are rounded up to whole boxes.
class Im2colSource {
 public:
  /// Nothing unless the GEMM's A is a window that TMA can load.
  static std::optional<Im2colSource> of(const Problem& problem);

  Expr padded_k() const;
  /// Where a box that starts at this place of the padded K starts in the real one.
  Expr unpadded(Expr k) const;
  /// Writes the `TmaLoaded` operand A, and adds its map to `maps`.
  void write(Printer& out, std::vector<MappedBuffer>& maps, int64_t box_rows) const;

 private:
  explicit Im2colSource(const Problem& problem);

  const Problem* problem_;
  graph::Window window_;
  int bytes_;  ///< Of an element.
  Expr padded_channels_;
};

}  // namespace flyback::codegen::cuda

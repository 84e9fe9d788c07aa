// What the hooks of the kernels for sm_90 have in common: tensor maps and `wgmma` instructions.
#pragma once

#include "codegen/cuda/hooks.h"

namespace flyback::codegen::cuda {

/// A load as the copy engine sees it: contiguous lines, evenly spaced, in up to two levels of
/// batches.
struct Strided {
  /// Nothing if the load is not that regular in each run of `lines` values of `outer`.
  static std::optional<Strided> of(const loops::Module& module, Scalar load, Expr outer, Expr inner,
                                   int64_t lines);

  MappedBuffer mapped;
  Indices coordinates;  ///< Of each axis but the innermost.
};

/// Writes the statement that copies a box of `lines` by `bytes`, from the element `start` of each.
void copy_box(Printer& out, std::vector<MappedBuffer>& maps, const Strided& source, int64_t lines,
              int64_t bytes, std::string_view transfer, std::string_view start);
/// Opens an operand hook's `copy`.
void open_copy(Printer& out);

/// The weights of all of a kernel's products, as boxes for the copy engine. A box holds the columns
/// of a part's two products one after the other.
struct WeightBoxes {
  int64_t lines = 0, line_bytes = 0;
  bool before_cast = false;  ///< It holds them as they are stored, and the kernel widens them.
  bool transposed = false;

  bool fit(const Heavy& heavy) const;
  /// Writes the operand hook `Right`.
  void describe(const Heavy& heavy, Hooks& hooks, std::vector<MappedBuffer>& maps) const;

 private:
  std::optional<Strided> source(const Heavy& heavy, const Heavy::Span& span, Scalar product) const;
};

struct GroupProduct {
  DType element;
  int64_t columns;
  bool left_in_registers = false, left_transposed = false, right_transposed = false;
};
/// Writes `name(sums, left, right, adds)`, a product of 64 rows over 32 bytes of depth.
void define_product(Printer& out, std::string_view name, const GroupProduct& product);

/// Static shared memory, padded to the alignment of the dynamic part.
inline constexpr int64_t kBarrierBytes = 1 << 10;

}  // namespace flyback::codegen::cuda

// The hooks for TMA loads with their tensor maps, and for `wgmma` instructions.
#pragma once

#include "codegen/cuda/hooks.h"

namespace flyback::codegen::cuda {

/// A load as TMA sees it: contiguous lines, evenly spaced, in up to two levels of batches. An
/// index that is looked up for each batch is one more level.
struct TmaSource {
  /// `line` picks a line, and `inner` runs along it. Gives nothing if the load is not that regular
  /// within each run of `box_lines`. Unless the first coordinate is `line`, a box must lie in one
  /// run.
  static std::optional<TmaSource> of(const loops::Module& module, Scalar load, Expr line,
                                     Expr inner, int64_t box_lines);

  MappedBuffer mapped;
  Indices coordinates;  ///< Of each axis but the innermost.
};

/// The swizzle is as wide as a line.
struct TmaBox {
  int64_t lines, line_bytes;
};

/// Writes a `TmaLoaded` operand, whose lines the variable `line` picks, and adds its map to `maps`.
void write_tma_operand(Printer& out, std::vector<MappedBuffer>& maps, std::string_view name,
                       const TmaSource& source, int line, TmaBox box);

/// The B of all of a kernel's GEMMs, in boxes of `lines` columns. See `TmaLoadedB`.
struct TmaB {
  int64_t lines = 0, line_bytes = 0;
  bool before_cast = false;  ///< B is a cast. TMA loads what is cast, and the kernel converts it.
  bool is_transposed = false;

  bool fits(const Problem& problem) const;
  void write(Hooks& hooks, std::vector<MappedBuffer>& maps) const;

 private:
  std::optional<TmaSource> source(const Problem& problem, const Problem::Span& span,
                                  Scalar gemm) const;
};

/// d += a b, with 64 rows, `n` columns and 32 bytes of K. These are the instruction's a and b.
struct Wgmma {
  DType element;
  int64_t n;
  bool a_in_registers = false, a_is_transposed = false, b_is_transposed = false;
};
/// Writes the function `name(d, a, b, accumulates)`. Operands in shared memory are descriptors.
void write_wgmma(Printer& out, std::string_view name, const Wgmma& wgmma);

}  // namespace flyback::codegen::cuda

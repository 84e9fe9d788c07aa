// Shapes, strides, and the index arithmetic between them.
#pragma once

#include <span>

#include "symbolic/expr.h"

namespace flyback {

using Shape = std::vector<Expr>;
using Indices = std::vector<Expr>;

/// Index ids below this are a tensor's axes. Higher ones are free for later stages.
inline constexpr int kMaxRank = 32;

Expr element_count(std::span<const Expr> shape);
bool is_static(std::span<const Expr> shape);
/// The index of each axis: `i0`, `i1`, ...
Indices axes_of(const Shape& shape);
/// Replaces each axis `iN` by `indices[N]`.
Expr at_indices(Expr expr, const Indices& indices);

/// Strides that lay out the axes in `order`, the outermost first.
Shape strides_in_order(const Shape& shape, const std::vector<int>& order);
Shape contiguous_strides(const Shape& shape);
/// The axes from the largest stride to the smallest, judged at the hints.
std::vector<int> stride_order(const Shape& strides);
/// Whether the strides leave neither gaps nor overlaps.
bool is_dense(const Shape& shape, const Shape& strides);
/// How many elements lie between the first and the last, inclusive.
Expr span_of(const Shape& shape, const Shape& strides);

Expr offset_of(const Indices& indices, const Shape& strides);
/// The indices of the `flat`-th element, when the axes nest in `order`.
Indices unflatten(Expr flat, const Shape& shape, const std::vector<int>& order);
Indices unflatten(Expr flat, const Shape& shape);

/// Replaces the one index `variable`.
Expr replaced(Expr expr, Expr variable, Expr by);
/// How far `expr` moves for each step of `variable`, on average and at the hints.
double slope(Expr expr, Expr variable);
/// How far it moves as `variable` goes from 0 to 1, at the hints.
int64_t first_step(Expr expr, Expr variable);

/// A size that may be larger than this has no range to speak of.
inline constexpr int64_t kLargestDeclared = 1 << 20;

/// Splits `variable` into runs of `length`. `variable` then counts the runs, and `lane` moves in
/// one.
struct Runs {
  Runs(Expr variable, Expr length);
  Expr split(Expr expr) const { return replaced(expr, whole, run * length + lane); }
  /// Whether it has one value throughout each run.
  bool is_uniform(Expr expr) const { return !split(expr).uses(symbolic::index_bit(kLane)); }
  /// Whether it counts up by one through each run, from a multiple of the length.
  bool is_vector(Expr expr) const;

  static constexpr int kLane = 62;
  Expr whole, length, run, lane;
};

}  // namespace flyback

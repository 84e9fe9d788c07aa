// Triangular systems. Blocks on the diagonal are inverted, and then all the work is GEMMs.
#include <bit>

#include "graph/products.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

constexpr int64_t kUsualBlock = 64, kMostBlocks = 8;

Value times(Value a, Value b) { return contract(a, transpose(b)); }

Value reversed(Value x, int axis) {
  axis += x.rank();
  return reindex(x, x.shape(), [&](const Indices& at) {
    return with_size(at, axis, x.size(axis) - 1 - at[axis]);
  });
}

/// The inverses of the diagonal blocks of a lower triangle, as [..., blocks, size, size]. Each
/// round doubles the blocks that are inverted: that of `[[A, 0], [C, D]]` has `-D^-1 C A^-1` in C's
/// place.
Value inverted_blocks(Value lower, int64_t size, bool has_unit_diagonal) {
  const Expr n = lower.size(-1);
  Shape shape = lower.shape();
  shape.resize(shape.size() - 2);
  shape.insert(shape.end(), {ceil_div(n, size), size, size});
  const Indices at = axes_of(shape);
  const Expr first = at.end()[-3] * size, i = at.end()[-2], j = at.back();
  const auto entry = [&](Expr row, Expr column, Number outside) {
    Indices place(at.begin(), at.end() - 3);
    place.insert(place.end(), {first + row, first + column});
    return reindex_padded(lower, shape, place, outside);
  };
  const auto holds = [&](Expr condition) {
    return iota(lower.graph(), condition, DType::Bool, shape);
  };
  const auto corners = [&](int64_t half) {
    return where(holds(equal(i / half, j / half + 1) * equal(j / half % 2, 0)), entry(i, j, 0), 0);
  };
  const auto reciprocal = [&](Expr k) {
    return has_unit_diagonal ? fill(lower.graph(), 1, lower.dtype()) : 1 / entry(k, k, 1);
  };
  Value inverse =
      where(holds(equal(i, j)), reciprocal(i), -(reciprocal(i) * corners(1) * reciprocal(j)));
  for (int64_t half = 2; half < size; half *= 2)
    inverse = inverse - times(inverse, times(corners(half), inverse));
  return inverse;
}

/// Solves for the rows of `b`, which begin at the row `first` of the whole system.
Value substituted(Value lower, Value inverses, Value b, int64_t first) {
  const int64_t size = static_value(inverses.size(-1)), rows = static_value(b.size(-2));
  if (rows <= size) {
    const Value inverse = select(inverses, -3, first / size);
    return times(slice(slice(inverse, -2, 0, rows), -1, 0, rows), b);
  }
  const int64_t upper = (rows + size - 1) / size / 2 * size, rest = rows - upper;
  const Value known = substituted(lower, inverses, slice(b, -2, 0, upper), first);
  const Value corner = slice(slice(lower, -2, first + upper, rest), -1, first, upper);
  const Value remaining = slice(b, -2, upper, rest) - times(corner, known);
  return concatenate({known, substituted(lower, inverses, remaining, first + upper)}, -2);
}

Value solve(Value a, Value b, bool is_upper, bool has_unit_diagonal) {
  if (is_upper)
    return reversed(solve(reversed(reversed(a, -1), -2), reversed(b, -2), false, has_unit_diagonal),
                    -2);
  const int64_t n = static_value(a.size(-1));
  const auto size = static_cast<int64_t>(
      std::bit_ceil<uint64_t>(std::min(n, std::max(kUsualBlock, n / kMostBlocks))));
  return substituted(a, inverted_blocks(a, size, has_unit_diagonal), b, 0);
}

}  // namespace

void add_triangular(Operators& ops) {
  ops.add("linalg_solve_triangular", [](Call& c) {
    if (element_count(c.shape()) == 0) return c.constant(0, c.dtype());
    const Value a = widen(c.self()), b = expand(widen(c.tensor("B")), require_axes(c.shape(), 2));
    require_axes(a.shape(), 2);
    const bool is_upper = c.flag("upper"), has_unit_diagonal = c.flag("unitriangular");
    if (c.flag("left", true)) return solve(a, b, is_upper, has_unit_diagonal);
    return transpose(solve(transpose(a), transpose(b), !is_upper, has_unit_diagonal));
  });
  ops.define("triangular_solve", [](Call& c) {
    const Value a = c.tensor("A"), b = expand(widen(c.self()), require_axes(c.shape(), 2));
    require_axes(a.shape(), 2);
    const bool flips = c.flag("transpose");
    c.give(element_count(c.shape()) == 0
               ? b
               : solve(widen(flips ? transpose(a) : a), b, c.flag("upper", true) != flips,
                       c.flag("unitriangular")));
    c.give(a);
  });
}

}  // namespace flyback::import

// Operators that count elements. Most have results whose sizes depend on the data.
#include <cmath>

#include "import/operators/counting.h"

#include "base/error.h"
#include "base/util.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

/// The size that the record has for a count of true elements, or a new one.
Expr read_count(const Call& c, Value count, Expr most) {
  std::vector<Expr> unknown;
  for (const Expr size : c.shape()) {
    for (const Expr found : c.context.undefined_sizes(size)) push_unique(unknown, found);
  }
  return c.context.read_size(count,
                             unknown.size() == 1 ? unknown[0] : c.context.new_size(0, most->high));
}

Value nonzero(const Call& c, Value positions) {
  const std::vector<Value> columns = coordinates(unsqueeze(positions, 1), c.self().shape());
  return columns.empty() ? positions : concatenate(columns, 1);
}

/// As in eager, the results are views of one tensor.
void nonzero_columns(Call& c) {
  const Value positions = true_positions(c, c.self());
  if (c.self().rank() < 2) return c.give(positions);
  const Value all = nonzero(c, positions);
  const auto* second = std::get_if<Layout>(&c.expected().at(1));
  if (second == nullptr) fail("its results must be tensors");
  const Tensor whole(all,
                     {{DType::I64, all.shape(), {c.layout().spec.strides.at(0), second->offset}}});
  for (const int axis : sequence(c.self().rank()))
    c.give_view(whole, selected(all.shape(), 1, axis));
}

/// For each of `size` bins, the sum of the weights that fall into it.
Value tally(const Call& c, Expr size, Value bins, Value weights) {
  return scatter_along(c.constant(0, weights.dtype(), {size}), 0, bins,
                       expand(weights, bins.shape()), Combiner::Sum);
}

/// Each position of `counts`, as often as its count says.
Value repeated_positions(const Call& c, Value counts, Expr total) {
  counts = cast(counts, DType::I64);
  c.context.require(counts >= 0);
  c.context.read_size(sum(counts), total);
  const Value ends = tally(c, total + 1, scan(counts, Combiner::Sum), c.constant(1, DType::I64));
  return scan(slice(ends, 0, 0, total), Combiner::Sum);
}

Value repeat_each(const Call& c) {
  if (c.overload == "Tensor") return repeated_positions(c, c.self(), c.shape().at(0));
  const Value x = c.has("dim") && c.self().rank() > 0 ? c.self() : flattened(c.self());
  const int axis = c.axis("dim", x.rank(), 0);
  if (c["repeats"].as<Expr>() != nullptr) {
    return reindex(x, require_axes(c.shape(), x.rank()),
                   [&](Indices at) { return with_size(at, axis, at[axis] / c.size("repeats")); });
  }
  const Expr total = c.shape().at(axis);
  const Value positions = repeated_positions(c, expand(c.tensor("repeats"), {x.size(axis)}), total);
  if (x.count() == 0) return c.constant(0, c.dtype());
  const Shape line = with_size(Shape(x.rank(), 1), axis, total);
  return gather(x, axis, expand(reshape(positions, line), c.shape()));
}

/// Where an element differs from the one before it, along the last axis.
Value starts_run(Value x) {
  const Indices at = axes_of(require_axes(x.shape(), 1));
  const Value before = reindex(x, {x.shape(), {with_size(at, -1, max(at.back() - 1, 0))}});
  return ~equals(x, before) | iota(x.graph(), less(at.back(), 1), DType::Bool, x.shape());
}

/// For the results that torch 2.11 records with another dtype than eager's.
void give_unconverted(Call& c, Value value) {
  if (!c.wants_more() || c.expected()[c.results().size()].index() == 0 ||
      value.dtype() == c.dtype())
    return c.give(value);
  c.give_argument(
      Tensor(value, {{value.dtype(), value.shape(), contiguous_strides(value.shape())}}));
}

void unique(Call& c, bool sorts) {
  if (c.has("dim")) unsupported("only single elements can be compared, not slices");
  const Value x = flattened(c.self());
  const Found order = sorts ? sort(x, false) : Found{x, {}};
  const Value starts = starts_run(order.values), first = true_positions(c, starts);
  c.give(x.count() == 0 ? c.constant(0, c.dtype()) : gather(order.values, 0, first));
  const Value run = scan(cast(starts, DType::I64), Combiner::Sum) - 1;
  const Value inverse = sorts ? scatter_along(run, 0, order.indices, run, {}, true) : run;
  // A result that was not asked for is empty.
  const Value nothing = c.constant(0, DType::I64, {0});
  give_unconverted(c, c.flag("return_inverse") ? reshape(inverse, c.self().shape()) : nothing);
  give_unconverted(c, c.flag("return_counts")
                          ? tally(c, first.count(), run, c.constant(1, DType::I64))
                          : nothing);
}

/// The smallest of the most frequent values, and its last position.
void mode(Call& c) {
  const Value x = c.self().rank() == 0 ? flattened(c.self()) : c.self();
  const Found order = sort(move_axis(x, c.axis("dim", x.rank(), -1), -1), false);
  c.context.require(less(0, order.values.size(-1)), "it cannot reduce a dimension of size 0");
  const Value at =
      c.formula(axes_of(order.values.shape()).back(), DType::I64, order.values.shape());
  const Value earlier = at - scan(where(starts_run(order.values), at, 0), Combiner::Max);
  const Value last = find_extreme(earlier, Combiner::ArgMax).indices;
  c.give(gather(order.values, -1, last));
  c.give(gather(order.indices, -1, last));
}

void bincount(Call& c) {
  const DType dtype = !c.has("weights")                           ? DType::I64
                      : c.tensor("weights").dtype() == DType::F32 ? DType::F32
                                                                  : DType::F64;
  const Value bins = cast(c.self(), DType::I64);
  const Value size = maximum(reduce(bins, Combiner::Max) + 1, c.formula(c.size("minlength", 0)));
  give_unconverted(c, tally(c, c.context.read_size(size, c.shape().at(0)), bins,
                            c.operand("weights", dtype, 1)));
}

/// With a bin for each whole number from 0 on, as for MoE's experts, an integer is its own bin.
Value histogram_of_integers(const Call& c) {
  constexpr int64_t kMostExactBins = 2048;
  Value x = c.self();
  if (x.is(Op::Cast) && x.dtype() == DType::F32) x = x.operand(0);
  const Expr bins = c.shape().at(0);
  if (is_float(x.dtype()) || x.dtype() == DType::U64 || !bins.is_constant() || bins->low < 2 ||
      bins->high > kMostExactBins || c.real("min", 0) != 0 ||
      c.real("max", 0) != static_cast<double>(bins->low - 1))
    return {};
  x = cast(flattened(x), DType::I64);
  const Value inside = (x >= 0) & (x < c.formula(bins));
  return tally(c, bins, where(inside, x, 0), cast(inside, DType::I64));
}

Value histogram(const Call& c) {
  if (const Value counts = histogram_of_integers(c)) return counts;
  const Value x = widen(flattened(is_float(c.dtype()) ? c.self() : cast(c.self(), DType::F64)));
  const bool is_given = c.real("min", 0) != c.real("max", 0);
  Value low = is_given ? c.operand("min", x.dtype(), 0) : reduce(x, Combiner::Min);
  Value high = is_given ? c.operand("max", x.dtype(), 0) : reduce(x, Combiner::Max);
  if (!is_given)
    c.context.require(((abs(low) < INFINITY) & (abs(high) < INFINITY)) |
                      c.formula(equal(x.count(), 0), DType::Bool));
  const Value margin = cast(equals(low, high), x.dtype());
  low = low - margin;
  high = high + margin;
  const Expr bins = c.shape().at(0);
  const Value inside = (low <= x) & (x <= high);
  const Value bin = cast((x - low) * c.formula(bins, x.dtype()) / (high - low), DType::I64);
  return tally(c, bins, where(inside, minimum(bin, c.formula(bins - 1)), 0),
               cast(inside, DType::I64));
}

Value triangle_indices(const Call& c, int sign) {
  const Shape shape = {c.size("row"), c.size("col")};
  const Indices at = axes_of(shape);
  const Expr kept = non_negative((at[1] - at[0] - c.size("offset", 0)) * sign);
  const Value positions = true_positions(c, c.formula(kept, DType::Bool, shape), c.shape().at(1));
  return concatenate(coordinates(unsqueeze(positions, 0), shape), 0);
}

}  // namespace

Value true_positions(const Call& c, Value mask, std::optional<Expr> count, Value filler) {
  mask = flattened(cast(mask, DType::Bool));
  const Ranks ranks = rank_true(mask);
  const Expr length = count ? *count : read_count(c, ranks.total, mask.count());
  const Value spare = c.formula(length);  // Takes all other elements.
  const Value slots = filler ? expand(filler, {length + 1})
                             : c.graph().add(Empty{}, {}, {{DType::I64, {length + 1}}});
  const Value positions = c.formula(axes_of(mask.shape())[0], DType::I64, mask.shape());
  const Value places = where(mask, minimum(ranks.before, spare), spare);
  return slice(scatter_along(slots, 0, places, positions, {}, true), 0, 0, length);
}

std::vector<Value> coordinates(Value flat, const Shape& shape) {
  const Shape strides = contiguous_strides(shape);
  const auto size = [&](Expr e) { return iota(flat.graph(), e, DType::I64); };
  return mapped(sequence(shape.size()), [&](int axis) {
    return map(Op::Fmod, {flat / size(strides[axis]), size(shape[axis])});
  });
}

void add_counting(Operators& ops) {
  ops.add("masked_select", [](Call& c) {
    const Shape shape = broadcast_shape(std::vector{c.self(), c.tensor("mask")});
    return gather(flattened(expand(c.self(), shape)), 0,
                  true_positions(c, expand(c.tensor("mask"), shape)));
  });
  ops.add("nonzero argwhere", [](Call& c) { return nonzero(c, true_positions(c, c.self())); });
  ops.add("nonzero_static", [](Call& c) {
    const Value positions =
        true_positions(c, c.self(), c.shape().at(0), c.constant(-1, DType::I64));
    return where(unsqueeze(positions, 1) < 0, c.formula(c.size("fill_value", -1)),
                 nonzero(c, positions));
  });
  ops.define("nonzero_numpy", nonzero_columns);
  ops.add("repeat_interleave", repeat_each);
  ops.define("_unique _unique2", [](Call& c) { unique(c, true); });
  ops.define("unique_consecutive", [](Call& c) { unique(c, false); });
  ops.define("mode", mode);
  ops.define("bincount", bincount);
  ops.add("histc", histogram);
  ops.add("triu_indices", [](Call& c) { return triangle_indices(c, 1); });
  ops.add("tril_indices", [](Call& c) { return triangle_indices(c, -1); });
}

}  // namespace flyback::import

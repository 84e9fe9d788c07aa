#include "symbolic/shape.h"

#include "base/error.h"
#include "base/util.h"

namespace flyback {

Expr element_count(std::span<const Expr> shape) {
  return std::accumulate(shape.begin(), shape.end(), Expr(1), std::multiplies());
}

bool is_static(std::span<const Expr> shape) {
  return std::ranges::all_of(shape, &Expr::is_constant);
}

Indices axes_of(const Shape& shape) {
  if (shape.size() > kMaxRank) unsupported("a tensor has more than {} dimensions", kMaxRank);
  return mapped(sequence(shape.size()), [&](int axis) { return Expr::index(axis, shape[axis]); });
}

Expr at_indices(Expr expr, const Indices& indices) {
  return substitute(expr, [&](Expr leaf) {
    const bool is_axis = leaf->kind == symbolic::Kind::Index && leaf->value < std::ssize(indices);
    return is_axis ? indices[leaf->value] : leaf;
  });
}

Shape strides_in_order(const Shape& shape, const std::vector<int>& order) {
  Shape strides(shape.size());
  Expr stride = 1;
  for (size_t place = order.size(); place-- > 0;) {
    const int axis = order[place];
    strides[axis] = stride;
    if (shape[axis] != 0) stride = stride * shape[axis];
  }
  return strides;
}

Shape contiguous_strides(const Shape& shape) {
  return strides_in_order(shape, sequence(shape.size()));
}

std::vector<int> stride_order(const Shape& strides) {
  std::vector<int> order = sequence(strides.size());
  std::ranges::stable_sort(order, std::greater(), [&](int axis) { return strides[axis].hint(); });
  return order;
}

bool is_dense(const Shape& shape, const Shape& strides) {
  const Indices axes = axes_of(shape);
  return offset_of(axes, strides) ==
         offset_of(axes, strides_in_order(shape, stride_order(strides)));
}

Expr span_of(const Shape& shape, const Shape& strides) {
  if (is_dense(shape, strides)) return element_count(shape);
  const Expr last = offset_of(mapped(shape, [](Expr size) { return size - 1; }), strides);
  return (last + 1) * less(0, element_count(shape));
}

Expr offset_of(const Indices& indices, const Shape& strides) {
  if (strides.size() < indices.size())
    fail("{} dimensions have only {} strides", indices.size(), strides.size());
  return recombine(std::inner_product(indices.begin(), indices.end(), strides.begin(), Expr(0)));
}

Indices unflatten(Expr flat, const Shape& shape, const std::vector<int>& order) {
  const Shape strides = strides_in_order(shape, order);
  Indices indices(shape.size());
  bool outermost = true;
  for (const int axis : order) {
    if (shape[axis] == 1) continue;
    const Expr quotient = flat / strides[axis];
    indices[axis] = outermost ? quotient : quotient % shape[axis];
    outermost = false;
  }
  return indices;
}

Indices unflatten(Expr flat, const Shape& shape) {
  return unflatten(flat, shape, sequence(shape.size()));
}

Expr replaced(Expr expr, Expr variable, Expr by) {
  if (!expr.uses(variable->indices)) return expr;
  return substitute(expr, [&](Expr leaf) { return leaf == variable ? by : leaf; });
}

double slope(Expr expr, Expr variable) {
  if (!expr.uses(variable->indices)) return 0;
  const int64_t last = std::max<int64_t>(variable->operands[0].hint() - 1, 1);
  const int64_t end =
      evaluate(expr, [&](Expr leaf) { return leaf == variable ? last : leaf.hint(); });
  return std::abs(static_cast<double>(end - expr.hint())) / static_cast<double>(last);
}

int64_t first_step(Expr expr, Expr variable) {
  return evaluate(expr, [&](Expr leaf) { return leaf == variable ? 1 : leaf.hint(); }) -
         expr.hint();
}

Runs::Runs(Expr variable, Expr length)
    : whole(variable), length(length), lane(Expr::index(kLane, length)) {
  if (variable.is_constant()) return;
  const Expr extent = variable->operands[0];
  run = Expr::index(variable->value,
                    exact_quotient(extent, length).value_or(ceil_div(extent, length)));
}

bool Runs::is_vector(Expr expr) const {
  const Expr start = split(expr) - lane;
  return !start.uses(symbolic::index_bit(kLane)) && divides(length, start);
}

}  // namespace flyback

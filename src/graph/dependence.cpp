#include "graph/dependence.h"

#include "base/util.h"

namespace flyback::graph {
namespace {

/// How far to look. A graph's paths can be far more than its nodes.
constexpr int kDepth = 6;

bool varies_along(Value value, int axis, int depth) {
  const uint64_t bit = symbolic::index_bit(axis);
  if (value.size(axis) == 1 || value.as<Fill>() != nullptr) return false;
  if (const auto* counted = value.as<Iota>()) return counted->formula.uses(bit);
  const auto any_varies = [&](std::span<const Value> operands) {
    return std::ranges::any_of(operands, [&](Value operand) {
      return depth == 0 || varies_along(operand, axis, depth - 1);
    });
  };
  if (value.as<Map>() != nullptr) return any_varies(value.node->operands);
  const auto* view = value.as<Reindex>();
  return view == nullptr || view->map.guard.uses(bit) ||
         std::ranges::any_of(view->map.indices, [&](Expr index) { return index.uses(bit); }) ||
         any_varies(std::span(value.node->operands).subspan(1));
}

/// Whether it is the axis's index times a constant, plus what does not depend on that.
bool steps_along(Expr formula, const Shape& shape, int axis) {
  const Expr index = axes_of(shape)[axis];
  if (index.is_constant()) return false;
  const Expr first = replaced(formula, index, 0), step = replaced(formula, index, 1) - first;
  return step.is_constant() && step != 0 && formula == first + step * index;
}

}  // namespace

bool varies_along(Value value, int axis) { return varies_along(value, axis, kDepth); }

bool counts_along(Value value, int axis) {
  if (value.dtype() != DType::I64) return false;  // A narrower type might wrap.
  if (const auto* counted = value.as<Iota>())
    return steps_along(counted->formula, value.shape(), axis);
  if (value.is(Op::Add) || value.is(Op::Sub)) {
    const Value a = value.operand(0), b = value.operand(1);
    return varies_along(a, axis) ? !varies_along(b, axis) && counts_along(a, axis)
                                 : counts_along(b, axis);
  }
  const auto* view = value.as<Reindex>();
  if (view == nullptr || !view->extents.empty() || view->map.guard != 1) return false;
  const Indices& from = view->map.indices;
  std::vector<int> moved = sequence(from.size());
  std::erase_if(moved, [&](int i) { return !from[i].uses(symbolic::index_bit(axis)); });
  return moved.size() == 1 && steps_along(from[moved[0]], value.shape(), axis) &&
         counts_along(value.operand(0), moved[0]);
}

}  // namespace flyback::graph

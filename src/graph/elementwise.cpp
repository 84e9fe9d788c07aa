#include "graph/elementwise.h"

#include <utility>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"

namespace flyback::graph {
namespace {

/// What lies more steps down than this is taken to vary along all its axes.
constexpr int kMostSteps = 32;

const Reindex* plain_view(Value value) {
  const auto* view = value.as<Reindex>();
  return view != nullptr && view->extents.empty() && view->map.guard == 1 ? view : nullptr;
}

class VaryingAxes {
 public:
  /// The `index_bit` of each.
  uint64_t of(Value value, int steps = kMostSteps) {
    const uint64_t all = symbolic::index_bit(value.rank()) - 1;
    if (value.as<Fill>() != nullptr) return 0;
    if (const auto* counted = value.as<Iota>()) return counted->formula->indices;
    const auto* view = value.as<Reindex>();
    if (steps == 0 || (view == nullptr && value.as<Map>() == nullptr)) return all;
    if (const auto known = known_.find(value.node); known != known_.end()) return known->second;

    uint64_t axes = of(value.operand(0), steps - 1);
    if (view != nullptr) {
      const uint64_t of_source = std::exchange(axes, view->map.guard->indices);
      for (const int axis : sequence(view->map.indices.size())) {
        if ((of_source & symbolic::index_bit(axis)) != 0) axes |= view->map.indices[axis]->indices;
      }
    }
    for (size_t i = 1; i < value.node->operands.size(); ++i)
      axes |= of(value.operand(i), steps - 1);
    return known_[value.node] = axes & all;
  }

 private:
  std::unordered_map<const Node*, uint64_t> known_;
};

/// Whether it is the axis's index times a constant, plus what does not depend on that.
bool steps_along(Expr formula, const Shape& shape, int axis) {
  const Expr index = axes_of(shape)[axis];
  if (index.is_constant()) return false;
  const Expr first = replaced(formula, index, 0), step = replaced(formula, index, 1) - first;
  return step.is_constant() && step != 0 && formula == first + step * index;
}

}  // namespace

Value under_view(Value value) { return plain_view(value) != nullptr ? value.operand(0) : value; }

Indices indices_under_view(Value value) {
  const Reindex* view = plain_view(value);
  return view != nullptr ? view->map.indices : axes_of(value.shape());
}

std::vector<Value> operands_of(Value value, Op op) {
  const Value step = under_view(value);
  if (!step.is(op)) return {};
  const View view{value.shape(), {indices_under_view(value)}};
  return mapped(step.node->operands, [&](Value operand) { return reindex(operand, view); });
}

bool is_filled_with(Value value, double number) {
  const std::optional<Number> known = uniform_number(value);
  return known && as_real(*known) == number;
}

bool varies_along(Value value, int axis) {
  return value.size(axis) != 1 && (VaryingAxes().of(value) & symbolic::index_bit(axis)) != 0;
}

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

Value unbroadcast(Value value) {
  const uint64_t varying = VaryingAxes().of(value);
  const Shape shape = mapped(sequence(value.rank()), [&](int axis) {
    return (varying & symbolic::index_bit(axis)) != 0 ? value.size(axis) : Expr(1);
  });
  return reindex(value, {shape, {axes_of(shape)}});
}

}  // namespace flyback::graph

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

Value unbroadcast(Value value) {
  const uint64_t varying = VaryingAxes().of(value);
  const Shape shape = mapped(sequence(value.rank()), [&](int axis) {
    return (varying & symbolic::index_bit(axis)) != 0 ? value.size(axis) : Expr(1);
  });
  return reindex(value, {shape, {axes_of(shape)}});
}

}  // namespace flyback::graph

#include <map>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/formula.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "rewrite/dequantized.h"
#include "rewrite/lookups.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// The most values that may lie between a sort and the step that undoes it.
constexpr size_t kMostValues = 400;

/// It knows nothing of frozen weights, so the program assumes nothing of them.
ValueRange bounds(Value value) { return range_of(value, {}); }

/// Without the last steps that leave every number as it is, such as a clamp that never acts.
Value bare(Value value) {
  const std::optional<Step> step = last_step(value);
  if (!step) return value;
  const std::vector<Value>& in = step->operands;
  const ValueRange first = bounds(in[0]), last = bounds(in.back());
  switch (step->op) {
    case Op::Select: return first.low == first.high ? bare(in[first.low != 0 ? 1 : 2]) : value;
    case Op::Cast: {
      const ValueRange own = bounds(value);
      const bool keeps = own.whole && own.low == first.low && own.high == first.high;
      return keeps && !is_float(value.dtype()) ? bare(in[0]) : value;
    }
    case Op::Min: return first.whole && first.high <= last.low ? bare(in[0]) : value;
    case Op::Max: return first.whole && first.low >= last.high ? bare(in[0]) : value;
    default: return value;
  }
}

/// A result of the sort of a whole vector.
struct Sorted {
  const Node* sort = nullptr;
  int result = 0;  ///< 0 for the keys, and 1 for their order.
};

/// The one that `value` has along `axis`, and repeats along all others.
Sorted as_sorted(Value value, int axis) {
  value = bare(value);
  const auto* view = value.as<Reindex>();
  if (view == nullptr || value.operand(0).as<Sort>() == nullptr) return {};
  const Value whole = value.operand(0);
  const bool is_whole =
      whole.shape() == whole.operand(0).shape() && whole.count() == value.size(axis);
  if (!is_whole || view->map != IndexMap{{0, axes_of(value.shape())[axis]}}) return {};
  return {whole.node, whole.result};
}

/// The index of a gather or a scatter that only moves whole rows.
template <class Move>
Value first_axis_index(Value moved) {
  const auto* how = moved.as<Move>();
  if (how == nullptr || how->extents.size() != 1) return {};
  const Value index = moved.node->operands.back();
  const IndexMap along_first{with_size(axes_of(index.shape()), 0, lookup(0, index.size(0)))};
  const bool keeps_shape = index.shape() == moved.operand(0).shape();
  return keeps_shape && how->map == along_first ? index : Value();
}

/// The sort whose order the scatter undoes.
const Node* undone_by_scatter(Value scattered) {
  const Value index = first_axis_index<Scatter>(scattered);
  if (!index || scattered.as<Scatter>()->combiner) return nullptr;
  const Sorted order = as_sorted(index, 0);
  return order.result == 1 ? order.sort : nullptr;
}

/// The sort whose order the gather undoes. Its index is the inverse, from a scatter or a sort.
const Node* undone_by_gather(Value gathered) {
  Value index = first_axis_index<Reindex>(gathered);
  if (!index) return nullptr;
  if (const Sorted inverse = as_sorted(index, 0); inverse.result == 1) {
    const Sorted order = as_sorted(flattened(inverse.sort->operands[0]), 0);
    return order.result == 1 && !inverse.sort->as<Sort>()->descending ? order.sort : nullptr;
  }
  const Expr row = axes_of(index.shape())[0];
  index = bare(index);
  if (const auto* view = index.as<Reindex>(); view != nullptr && view->map == IndexMap{{row}})
    index = index.operand(0);
  const Node* sort = index.rank() == 1 ? undone_by_scatter(index) : nullptr;
  return sort != nullptr && as_formula(index.operand(1)) == row ? sort : nullptr;
}

/// The keys, if element g of `ends` counts those up to g: by comparing, or by summing a histogram.
Value counted_keys(Value ends) {
  const auto uncast = [](Value counts) {
    while (counts.is(Op::Cast) && bytes_of(counts.dtype()) >= 4) counts = counts.operand(0);
    return counts;
  };
  ends = uncast(ends);
  if (ends.as<Scan>() != nullptr && ends.as<Scan>()->combiner == Combiner::Sum) {
    const Value tally = uncast(ends.operand(0));
    const auto* how = tally.as<Scatter>();
    if (how == nullptr || how->combiner != Combiner::Sum ||
        how->map != IndexMap{{lookup(0, ends.count())}} || tally.operand(1).rank() != 1)
      return {};
    const ValueRange start = bounds(tally.operand(0)), each = bounds(tally.operand(1));
    const bool counts = start.low == 0 && start.high == 0 && each.low == 1 && each.high == 1;
    return counts ? tally.operand(2) : Value();
  }
  if (ends.as<Reduce>() == nullptr || ends.as<Reduce>()->combiner != Combiner::Sum) return {};
  const Value passed = uncast(ends.operand(0));
  if (!passed.is(Op::LessEqual) || as_formula(passed.operand(1)) != axes_of(passed.shape())[0] ||
      as_sorted(passed.operand(0), 1).sort == nullptr)
    return {};
  return select(passed.operand(0), 0, 0);
}

/// Computes rows in their first order from steps that take them sorted, and treat each by itself.
class Unsorter {
 public:
  explicit Unsorter(const Node& sort) : sort_(sort), ids_(flattened(sort.operands[0])) {}

  /// Null unless the steps include a grouped GEMM, and each of those gains by it.
  Value operator()(Value rows) {
    const Value result = unsorted(rows, 0);
    return has_gemm_ ? result : Value();
  }

 private:
  Value unsorted(Value value, int axis) {
    const auto key = std::tuple(value.node, value.result, axis);
    if (!done_.contains(key) && done_.size() < kMostValues) {
      done_[key] = {};
      done_[key] = of_node(value, axis);
    }
    return done_.contains(key) ? done_[key] : Value();
  }

  Value of_node(Value value, int axis) {
    Graph& graph = value.graph();
    const Expr row = axes_of(value.shape())[axis];
    if (value.node == &sort_)
      return value.result == 0 ? value.operand(0) : iota(graph, row, DType::I64, value.shape());
    if (value.as<Fill>() != nullptr) return value;
    if (const auto* counted = value.as<Iota>())
      return counted->formula.uses(row->indices) ? Value() : value;
    if (const auto* view = value.as<Reindex>()) return of_reindex(value, *view, axis);
    if (value.as<Contraction>() != nullptr) return axis == 1 ? of_gemm(value) : Value();
    if ((value.as<Map>() == nullptr && value.as<Reduce>() == nullptr) || value.node->has_effect())
      return {};
    if (const Value same = bare(value); same != value && same.dtype() == value.dtype())
      return unsorted(same, axis);
    std::vector<Value> operands;
    for (const Value operand : value.node->operands) {
      if (!operands.emplace_back(unsorted(operand, axis))) return {};
    }
    return copy_node(*value.node, operands, graph)[value.result];
  }

  Value of_reindex(Value value, const Reindex& view, int axis) {
    const Expr row = axes_of(value.shape())[axis];
    Value source = value.operand(0);
    int carried = 0;
    for (const int own : sequence(source.rank())) {
      if (!view.map.indices[own].uses(row->indices)) continue;
      if (view.map.indices[own] != row || source.size(own) != value.size(axis) || ++carried > 1)
        return {};
      if (source = unsorted(source, own); !source) return {};
    }
    if (view.map.guard.uses(row->indices)) return {};
    std::vector<Value> indices;
    for (const Value index : std::span(value.node->operands).subspan(1)) {
      if (!indices.emplace_back(unsorted(index, axis))) return {};
    }
    // A lookup by the sort's order has become a view.
    const std::optional<Expr> known = indices.size() == 1 ? as_formula(indices[0]) : std::nullopt;
    if (!known || within(*known, view.extents[0]) != 1)
      return reindex(source, {value.shape(), view.map}, indices, view.extents, view.clamps);
    const auto placed = [&](Expr at) { return replaced(at, lookup(0, view.extents[0]), *known); };
    return reindex(source, {value.shape(), {mapped(view.map.indices, placed), view.map.guard}});
  }

  Value of_gemm(Value product) {
    const Contraction& how = *product.as<Contraction>();
    const GemmOperands<Value> in = how.named(product.node->operands);
    const Value keys = in.group_ends ? counted_keys(in.group_ends) : Value();
    if (!keys || how.b_format.is_quantized() || sort_.as<Sort>()->descending) return {};
    const Sorted counted = as_sorted(keys, 0);
    const ValueRange ids = bounds(ids_);
    if (((counted.sort != &sort_ || counted.result != 0) && bare(keys) != bare(ids_)) ||
        !ids.whole || ids.low < 0 || ids.high >= static_cast<double>(in.b.size(0)->low) ||
        is_worth_sorting(ids_.count()->high, in.b))
      return {};
    const Value rows = unsorted(in.a, 1);
    if (!rows) return {};
    has_gemm_ = true;
    return move_axis(gemm(how, {move_axis(rows, 1, 0), pick(in.b, ids_)}), 0, 1);
  }

  const Node& sort_;
  Value ids_;
  std::map<std::tuple<const Node*, int, int>, Value> done_;
  bool has_gemm_ = false;
};

}  // namespace

GraphPtr unsort_experts(const Graph& graph, const Context&) {
  const auto is_grouped = [](const Node& node) {
    return node.as<Contraction>() != nullptr &&
           node.as<Contraction>()->named(node.operands).group_ends;
  };
  if (!needs_any(graph, is_grouped)) return nullptr;
  const auto looks_up = [](const Node& node) {
    return (node.as<Reindex>() != nullptr && node.operands.size() == 2) ||
           (node.as<Scatter>() != nullptr && node.operands.size() == 3);
  };
  return replace(graph, looks_up, [](const Node& old, const std::vector<Value>& in) {
    const Value moved = copy_node(old, in, in[0].graph())[0];
    const bool scatters = moved.as<Scatter>() != nullptr;
    const Node* sort = scatters ? undone_by_scatter(moved) : undone_by_gather(moved);
    const Value rows = sort != nullptr ? Unsorter(*sort)(moved.operand(scatters ? 1 : 0)) : Value();
    return std::vector{rows ? rows : moved};
  });
}

}  // namespace flyback::rewrite

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// The positions from `first` to `last` along one axis.
struct Range {
  int64_t first = 0, last = symbolic::kUnbounded;

  bool covers(Expr size) const {
    return !size.is_constant() || (first == 0 && last >= size->value - 1);
  }
  Expr length(Expr size) const {
    return covers(size) ? size : std::min(last, size->value - 1) - first + 1;
  }
  Expr start(Expr size) const { return covers(size) ? 0 : first; }
};
using Box = std::vector<Range>;

/// The part of each operand that this part of a node's result needs. Empty if the node cannot be
/// computed in part.
std::vector<Box> needed_of_operands(const Node& node, const Box& box) {
  const Range all;
  using Boxes = std::vector<Box>;
  return std::visit(Overloaded{[&](const Map&) {
                                 return Boxes(node.has_effect() ? 0 : node.operands.size(), box);
                               },
                               [&](const Reduce&) {
                                 Box rows = box;
                                 rows.push_back(all);
                                 return Boxes{rows};
                               },
                               [&](const Fourier&) {
                                 Box rows = box;
                                 rows.back() = all;
                                 return Boxes(node.operands.size(), rows);
                               },
                               [&](const Contraction& how) {
                                 if (node.operands.size() > 2 || how.window) return Boxes();
                                 return Boxes{{box[0], box[1], all}, {box[0], box[2], all}};
                               },
                               [](const auto&) { return Boxes(); }},
                    node.primitive);
}

/// The part of its source that this part of a view reads.
Box needed_of_source(const Reindex& view, const Shape& shape, const Box& box, const Shape& source) {
  const Indices at = mapped(sequence(shape.size()), [&](int axis) {
    return box[axis].start(shape[axis]) + Expr::index(axis, box[axis].length(shape[axis]));
  });
  return mapped(sequence(source.size()), [&](int axis) {
    const Expr index = at_indices(view.map.indices[axis], at);
    const int64_t top = source[axis].is_constant() ? std::max<int64_t>(source[axis]->value - 1, 0)
                                                   : symbolic::kUnbounded;
    return Range{std::clamp<int64_t>(index->low, 0, top), std::clamp<int64_t>(index->high, 0, top)};
  });
}

Value part_of(Value value, const Box& box) {
  for (int axis = 0; axis < value.rank(); ++axis) {
    value =
        slice(value, axis, box[axis].start(value.size(axis)), box[axis].length(value.size(axis)));
  }
  return value;
}

/// For each node, the smallest box around all that is read of its results.
std::vector<std::optional<Box>> find_needs(const Graph& graph) {
  std::vector<std::optional<Box>> needs(graph.nodes().size());
  const auto need = [&](Value value, const Box& box) {
    std::optional<Box>& held = needs[value.node->id];
    if (value.shape() != value.node->results[0].shape) {  // The box is of the first result.
      held = Box(value.node->results[0].shape.size());
      return;
    }
    if (!held) held = box;
    for (size_t axis = 0; axis < box.size(); ++axis) {
      Range& range = (*held)[axis];
      range = {std::min(range.first, box[axis].first), std::max(range.last, box[axis].last)};
    }
    if (value.as<Fourier>() != nullptr) held->back().first = 0;
  };
  const auto need_all = [&](Value value) { need(value, Box(value.rank())); };
  for (const Destination& output : graph.outputs) need_all(output.value);
  for (const Destination& write : graph.writes) need_all(write.value);
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    const std::optional<Box>& box = needs[node->id];
    if (!box && !node->has_effect()) continue;
    std::vector<Box> parts = box ? needed_of_operands(*node, *box) : std::vector<Box>();
    // A gather may be stored whole, so it needs all that it could read.
    if (const auto* view = std::get_if<Reindex>(&node->primitive);
        box && view != nullptr && view->extents.empty()) {
      parts = {needed_of_source(*view, node->results[0].shape, *box, node->operands[0].shape())};
    }
    for (size_t i = 0; i < node->operands.size(); ++i) {
      need(node->operands[i], parts.empty() ? Box(node->operands[i].rank()) : parts[i]);
    }
  }
  return needs;
}

}  // namespace

GraphPtr narrow(const Graph& graph, const Context&) {
  const std::vector<std::optional<Box>> needs = find_needs(graph);
  const auto is_partly_needed = [&](const Node& node) {
    const std::optional<Box>& box = needs[node.id];
    for (size_t axis = 0; box && axis < box->size(); ++axis) {
      if (!(*box)[axis].covers(node.results[0].shape[axis]))
        return !needed_of_operands(node, *box).empty();
    }
    return false;
  };
  if (std::ranges::none_of(graph.nodes(), is_partly_needed)) return nullptr;
  return rebuild(
      graph, [&](const Node& old, const std::vector<Value>& operands) -> std::vector<Value> {
        if (!is_partly_needed(old)) return {};
        const Box box = needs[old.id].value_or(Box());
        const std::vector<Box> parts = needed_of_operands(old, box);
        const Shape& whole = old.results[0].shape;
        const std::vector<int> axes = sequence(whole.size());
        const Shape shape = mapped(axes, [&](int axis) { return box[axis].length(whole[axis]); });

        const auto types =
            mapped(old.results, [&](const Type& type) { return Type{type.dtype, shape}; });
        const auto inputs =
            mapped(sequence(parts.size()), [&](int i) { return part_of(operands[i], parts[i]); });
        const Value part = operands[0].graph().add(old.primitive, inputs, types);
        // It stands in for the whole, of which nothing else is read.
        return mapped(sequence(types.size()), [&](int result) {
          return reindex({part.node, result}, whole, [&](const Indices& at) {
            return mapped(axes, [&](int axis) {
              return shape[axis] == 1 ? 0 : at[axis] - box[axis].start(whole[axis]);
            });
          });
        });
      });
}

}  // namespace flyback::rewrite

#include "graph/ordering.h"

#include "graph/arithmetic.h"
#include "graph/indexing.h"

namespace flyback::graph {

Value order_of(Value keys) {
  Graph& graph = keys.graph();
  constexpr int64_t kLongest = std::numeric_limits<int32_t>::max();
  graph.require(non_negative(kLongest - keys.size(1)),
                "a row to sort must have fewer than 2^31 elements");
  return graph.add(Order{}, {keys}, {{DType::I32, keys.shape()}});
}

Value search(Value sorted, Value wanted, bool right) {
  Graph& graph = sorted.graph();
  const Expr n = sorted.size(-1);
  if (n == 0 || wanted.count() == 0) return fill(graph, 0, DType::I64, wanted.shape());
  const Expr rows = element_count(std::span(sorted.shape()).first(sorted.rank() - 1));
  const Shape shape = {rows, sorted.rank() == 1 ? wanted.count() : wanted.size(-1)};
  return reshape(graph.add(Search{right}, {reshape(sorted, {rows, n}), reshape(wanted, shape)},
                           {{DType::I64, shape}}),
                 wanted.shape());
}

Value reduce_segments(Value items, Value begin, Value end, Combiner combiner) {
  Graph& graph = items.graph();
  items = widen(items);
  const Type type{items.dtype(), {begin.count(), items.size(1)}};
  if (items.count() * begin.count() == 0)
    return fill(graph, neutral(combiner, type.dtype), type.dtype, type.shape);
  const Value n = iota(graph, items.size(0), DType::I64);
  const auto inside = [&](Value bound) { return clamp(cast(bound, DType::I64), 0, n); };
  return graph.add(SegmentReduce{combiner}, {items, inside(begin), inside(end)}, {type});
}

Value rows_at(Value table, Value indices) {
  Shape shape = indices.shape();
  shape.insert(shape.end(), table.shape().begin() + 1, table.shape().end());
  Indices at = axes_of(shape);
  at.erase(at.begin(), at.begin() + indices.rank());
  at.insert(at.begin(), lookup(0, table.size(0)));
  while (indices.rank() < std::ssize(shape)) indices = unsqueeze(indices, -1);
  return reindex(table, {shape, {at}}, {indices}, {table.size(0)}, /*clamps=*/true);
}

Value positions_in(Graph& graph, const Shape& shape, DType dtype) {
  return iota(graph, axes_of(shape).back(), dtype, shape);
}

}  // namespace flyback::graph

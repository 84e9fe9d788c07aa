// Builds the nodes that put keys in order, and those that profit from an order.
#pragma once

#include "graph/graph.h"

namespace flyback::graph {

/// The int32 positions that put each row of int32 or int64 keys [rows, n] in stable order.
Value order_of(Value keys);
/// Where each of `wanted` would go in `sorted`: before its equals, or with `right` after them.
/// `sorted` is 1-d, or has the leading axes of `wanted`.
Value search(Value sorted, Value wanted, bool right = false);
/// For each segment, joins the rows of `items` [n, width] from its `begin` to its `end`, in the
/// widened dtype. What lies outside the rows is left out.
Value reduce_segments(Value items, Value begin, Value end, Combiner combiner);
/// `table[indices]`, unchecked. An index out of range stands for the last row.
Value rows_at(Value table, Value indices);
/// Each element's position along the last axis.
Value positions_in(Graph& graph, const Shape& shape, DType dtype = DType::I64);

}  // namespace flyback::graph

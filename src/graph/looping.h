// Builds loops.
#pragma once

#include "graph/graph.h"

namespace flyback::graph {

/// The values of one turn of a loop, or of the whole.
struct LoopValues {
  std::vector<Value> carried;
  /// For the whole loop they have a first axis with a place for each turn. A turn has one place.
  std::vector<Value> rows = {};
  Value goes_on = {};  ///< From a turn: a 0-d bool, which says whether another may follow.
};

/// Runs `body` up to `turns` times. It must keep the types of what is carried. What it computes
/// from other values alone is computed once, before the loop.
LoopValues loop(Graph& graph, Expr turns, const LoopValues& start,
                const std::function<LoopValues(const LoopValues&)>& body);

}  // namespace flyback::graph

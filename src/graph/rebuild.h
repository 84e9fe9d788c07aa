// The one way to change a graph: copy it, and replace nodes on the way.
#pragma once

#include "graph/graph.h"

namespace flyback::graph {

/// Gets an old node and its operands in the new graph. Returns the node's new results, or nothing
/// to copy it as it is.
using Rule = std::function<std::vector<Value>(const Node& old, const std::vector<Value>& operands)>;

/// Copies the nodes that are still needed into `into`, which shares equal ones.
void rebuild(const Graph& graph, Graph& into, const Rule& rule);
GraphPtr rebuild(const Graph& graph, const Rule& rule = {});

/// Runs each pass on the last one's result. A pass returns null if it has nothing to change.
template <class Passes, class Context>
GraphPtr run_passes(const Passes& passes, const Graph& graph, const Context& context) {
  GraphPtr latest;
  for (const auto& pass : passes) {
    if (GraphPtr next = pass(latest ? *latest : graph, context)) latest = std::move(next);
  }
  return latest ? std::move(latest) : rebuild(graph);
}

/// Adds the node to `into` with other operands.
std::vector<Value> copy_node(const Node& node, const std::vector<Value>& operands, Graph& into);

/// For each node, how many operands of needed nodes, outputs and writes are its results.
std::vector<int> count_uses(const Graph& graph);
/// Whether a node that is still needed `matches`. It is far quicker than a copy.
bool needs_any(const Graph& graph, const std::function<bool(const Node&)>& matches);
/// Applies the rule to the nodes that match. Null if none does.
GraphPtr replace(const Graph& graph, const std::function<bool(const Node&)>& matches,
                 const Rule& rule);

}  // namespace flyback::graph

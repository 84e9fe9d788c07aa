#include "graph/rebuild.h"

#include "base/util.h"
#include "graph/indexing.h"

namespace flyback::graph {

std::vector<int> count_uses(const Graph& graph) {
  std::vector<int> uses(graph.nodes().size());
  for (const auto* destinations : {&graph.outputs, &graph.writes}) {
    for (const Destination& destination : *destinations) ++uses[destination.value.node->id];
  }
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    if (uses[node->id] == 0 && !node->has_effect()) continue;
    for (const Value operand : node->operands) ++uses[operand.node->id];
  }
  return uses;
}

std::vector<Value> copy_node(const Node& node, const std::vector<Value>& operands, Graph& into) {
  if (const auto* view =
          std::get_if<Reindex>(&node.primitive)) {  // It may merge with a new source.
    return {reindex(operands[0], {node.results[0].shape, view->map},
                    {operands.begin() + 1, operands.end()}, view->extents)};
  }
  const Value first = into.add(node.primitive, operands, node.results);
  return mapped(sequence(node.results.size()), [&](int i) { return Value{first.node, i}; });
}

void rebuild(const Graph& graph, Graph& into, const Rule& rule) {
  const std::vector<int> uses = count_uses(graph);
  std::vector<std::vector<Value>> renewed(graph.nodes().size());
  const auto renew = [&](Value old) { return renewed[old.node->id][old.result]; };
  for (const Node& node : graph.nodes()) {
    if (uses[node.id] == 0 && !node.has_effect()) continue;
    into.origin = node.origin;
    into.condition = node.condition;
    const std::vector<Value> operands = mapped(node.operands, renew);
    if (rule) renewed[node.id] = rule(node, operands);
    if (renewed[node.id].empty()) renewed[node.id] = copy_node(node, operands, into);
  }
  into.condition = 1;
  const auto moved = [&](const Destination& old) {
    return Destination{old.index, renew(old.value)};
  };
  into.outputs = mapped(graph.outputs, moved);
  into.writes = mapped(graph.writes, moved);
}

GraphPtr rebuild(const Graph& graph, const Rule& rule) {
  auto copy = std::make_unique<Graph>();
  copy->signature = graph.signature;
  rebuild(graph, *copy, rule);
  return copy;
}

}  // namespace flyback::graph

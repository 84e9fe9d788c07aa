#include "graph/rebuild.h"

#include <utility>

#include "base/util.h"
#include "graph/indexing.h"

namespace flyback::graph {
namespace {

/// Returns the copy's first result.
Value copy(const Node& node, std::vector<Value> operands, Graph& into) {
  const auto* view = std::get_if<Reindex>(&node.primitive);
  if (view == nullptr) return into.add(node.primitive, std::move(operands), node.results);
  // It may merge with a new source.
  return reindex(operands[0], {node.results[0].shape, view->map},
                 {operands.begin() + 1, operands.end()}, view->extents, view->clamps);
}

void append_results(Value first, size_t count, std::vector<Value>& values) {
  values.push_back(first);
  for (int result = 1; std::cmp_less(result, count); ++result)
    values.push_back({first.node, result});
}

}  // namespace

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

bool needs_any(const Graph& graph, const std::function<bool(const Node&)>& matches) {
  if (std::ranges::none_of(graph.nodes(), std::cref(matches))) return false;
  const std::vector<int> uses = count_uses(graph);
  return std::ranges::any_of(graph.nodes(), [&](const Node& node) {
    return (uses[node.id] > 0 || node.has_effect()) && matches(node);
  });
}

std::vector<Value> copy_node(const Node& node, const std::vector<Value>& operands, Graph& into) {
  std::vector<Value> results;
  append_results(copy(node, operands, into), node.results.size(), results);
  return results;
}

void rebuild(const Graph& graph, Graph& into, const Rule& rule) {
  const std::vector<int> uses = count_uses(graph);
  std::vector<Value> renewed;  // The new results of all nodes, one after another.
  std::vector<size_t> first_result(uses.size());
  const auto renew = [&](Value old) { return renewed[first_result[old.node->id] + old.result]; };
  for (const Node& node : graph.nodes()) {
    if (uses[node.id] == 0 && !node.has_effect()) continue;
    into.origin = node.origin;
    into.condition = node.condition;
    first_result[node.id] = renewed.size();
    std::vector<Value> operands = mapped(node.operands, renew);
    const std::vector<Value> replaced = rule ? rule(node, operands) : std::vector<Value>();
    renewed.insert(renewed.end(), replaced.begin(), replaced.end());
    if (replaced.empty())
      append_results(copy(node, std::move(operands), into), node.results.size(), renewed);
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

GraphPtr replace(const Graph& graph, const std::function<bool(const Node&)>& matches,
                 const Rule& rule) {
  if (!needs_any(graph, matches)) return nullptr;
  return rebuild(graph, [&](const Node& old, const std::vector<Value>& operands) {
    return matches(old) ? rule(old, operands) : std::vector<Value>();
  });
}

}  // namespace flyback::graph

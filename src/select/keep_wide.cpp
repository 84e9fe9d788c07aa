#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

bool is_arithmetic(const Node& node) {
  const auto* step = std::get_if<Map>(&node.primitive);
  return step != nullptr && !traits(step->op).exact && is_float(node.results[0].dtype);
}

bool is_reshaping(Value value) {
  return value.as<Reindex>() != nullptr && value.node->operands.size() == 1 &&
         value.count() == value.operand(0).count();
}

}  // namespace

GraphPtr keep_wide(const Graph& graph, const Context&) {
  const std::vector<int> uses = count_uses(graph);
  std::vector<bool> passes_on(
      uses.size());  // Its one use is, or leads to, another arithmetic step.
  for (const Node& node : graph.nodes()) {
    if (uses[node.id] == 0 || !is_arithmetic(node)) continue;
    for (const Value operand : node.operands) {
      const Value step =
          is_reshaping(operand) && uses[operand.node->id] == 1 ? operand.operand(0) : operand;
      // A quotient that is rounded to half precision can be taken by a much cheaper division.
      passes_on[operand.node->id] = passes_on[step.node->id] =
          uses[step.node->id] == 1 && is_arithmetic(*step.node) && !step.is(Op::Div);
    }
  }
  return rebuild(graph, [&](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
    if (const auto* view = std::get_if<Reindex>(&old.primitive);
        view != nullptr && passes_on[old.id])
      return {reindex(in[0], {old.results[0].shape, view->map})};
    if (!is_arithmetic(old)) return {};
    Type type = old.results[0];
    if (passes_on[old.id]) type.dtype = widened(type.dtype);
    Graph& into = in[0].graph();
    for (size_t i = 0; i < 2 && std::get<Map>(old.primitive).op == Op::Add; ++i) {
      const Value product = is_reshaping(in[i]) ? in[i].operand(0) : in[i];
      if (!passes_on[old.operands[i].node->id] || !product.is(Op::Mul)) continue;
      const auto factor = [&](size_t which) {
        if (product == in[i]) return product.operand(which);
        return reindex(product.operand(which), {type.shape, in[i].as<Reindex>()->map});
      };
      return {into.add(Map{Op::Fma}, {factor(0), factor(1), in[1 - i]}, {type})};
    }
    return {into.add(old.primitive, in, {type})};
  });
}

}  // namespace flyback::select

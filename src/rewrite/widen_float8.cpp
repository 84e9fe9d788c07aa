#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// It casts what a view is taken of, so that later passes still find the view.
Value as_bfloat16(Value operand) {
  const auto* view = operand.as<Reindex>();
  if (view == nullptr || !view->extents.empty()) return cast(operand, DType::BF16);
  return reindex(cast(operand.operand(0), DType::BF16), {operand.shape(), view->map});
}

}  // namespace

GraphPtr widen_float8(const Graph& graph, const Context& context) {
  const auto must_widen = [&](const Node& node) {
    if (!std::holds_alternative<Contraction>(node.primitive)) return false;
    const DType left = node.operands[0].dtype(), right = node.operands[1].dtype();
    return is_float8(left) &&
           (!context.target.chip().has.fp8_mma || left != DType::E4M3 || right != left);
  };
  if (!needs_any(graph, must_widen)) return nullptr;
  return rebuild(graph, [&](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
    if (!must_widen(old)) return {};
    return copy_node(old, {as_bfloat16(in[0]), as_bfloat16(in[1])}, in[0].graph());
  });
}

}  // namespace flyback::rewrite

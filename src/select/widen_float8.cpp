#include "base/text.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

GraphPtr widen_float8(const Graph& graph, const Context& context) {
  const auto why_widened = [&](const Node& node) -> Refusal {
    if (node.as<Contraction>() == nullptr) return {};
    const GemmOperands<Value> in = node.as<Contraction>()->named(node.operands);
    if (!is_float8(in.a.dtype())) return {};
    if (!context.target.chip().has.fp8_mma) return "the target has no float8 tensor cores";
    return in.a.dtype() == DType::E4M3 && in.b.dtype() == DType::E4M3 ? "" : "an operand is e5m2";
  };
  const auto must_widen = [&](const Node& node) { return !why_widened(node).empty(); };
  return replace(graph, must_widen, [&](const Node& old, const std::vector<Value>& operands) {
    context.remark(old, text("a float8 GEMM runs in bfloat16, since {}", why_widened(old)));
    const Contraction& how = *old.as<Contraction>();
    GemmOperands<Value> in = how.named(operands);
    for (Value* operand : {&in.a, &in.b}) *operand = cast_under_view(*operand, DType::BF16);
    return std::vector{gemm(how, in)};
  });
}

}  // namespace flyback::select

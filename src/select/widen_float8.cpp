#include "base/text.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

GraphPtr widen_float8(const Graph& graph, const Context& context) {
  const auto why_widened = [&](const Node& node) -> Refusal {
    if (node.as<Contraction>() == nullptr) return {};
    const Contraction& how = *node.as<Contraction>();
    const GemmOperands<Value> in = how.named(node.operands);
    if (!is_float8(in.a.dtype())) return {};
    if (in.a_scales) return streaming_refusal(GemmProblem::of(how, in, 0), context.target);
    if (!context.target.chip().has.fp8_mma) return "the target has no float8 tensor cores";
    return in.a.dtype() == DType::E4M3 && in.b.dtype() == DType::E4M3 ? "" : "an operand is e5m2";
  };
  const auto must_widen = [&](const Node& node) { return !why_widened(node).empty(); };
  return replace(graph, must_widen, [&](const Node& old, const std::vector<Value>& operands) {
    Contraction how = *old.as<Contraction>();
    GemmOperands<Value> in = how.named(operands);
    const DType wide = in.a_scales && !context.target.is_cuda() ? DType::F32 : DType::BF16;
    context.remark(old, text("a float8 GEMM runs in {}, since {}", wide, why_widened(old)));
    if (in.a_scales) {
      in.a = cast(dequantized_a(how.b_format, in), wide), in.a_scales = {};
      how.b_format.dtype = wide, how.b_format.has_wide_scales = wide != DType::F32;
    } else {
      for (Value* operand : {&in.a, &in.b}) *operand = cast_under_view(*operand, wide);
    }
    return std::vector{gemm(how, in)};
  });
}

}  // namespace flyback::select

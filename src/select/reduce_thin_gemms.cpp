#include "base/text.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "select/operand_layout.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

Refusal why_thin(const Node& node, const Target& target) {
  if (node.as<Contraction>() == nullptr) return {};
  const GemmOperands<Value> in = node.as<Contraction>()->named(node.operands);
  if (in.a.dtype() == DType::Bool) return "it multiplies bools";
  if (in.a.size(2)->high < kLeastGemmExtent) return "its K is below 4";
  const GemmProblem problem = GemmProblem::of(*node.as<Contraction>(), in, 0);
  if (problem.m == 1 && problem.batches != 1 && is_looked_up(in.b) &&
      problem.b_path == OperandPath::Copy && !streaming_refusal(problem, target).empty() &&
      !skinny_refusal(problem, target).empty())
    return "each row has a matrix of its own";
  // Even mostly empty tiles go through a convolution's patches faster than a reduction does.
  const std::optional<Window>& window = node.as<Contraction>()->window;
  if (window && (target.is_cuda() || window->channels_last)) return {};
  return in.b.size(1)->high < kLeastGemmExtent ? "its N is below 4" : "";
}

}  // namespace

GraphPtr reduce_thin_gemms(const Graph& graph, const Context& context) {
  const auto is_thin = [&](const Node& node) { return !why_thin(node, context.target).empty(); };
  return replace(graph, is_thin, [&](const Node& old, const std::vector<Value>& operands) {
    if (is_worth_a_remark(old))
      context.remark(
          old, text("a GEMM runs as a plain reduction, since {}", why_thin(old, context.target)));
    const Contraction& how = *old.as<Contraction>();
    const GemmOperands<Value> in = how.named(operands);
    const auto& [dtype, shape] = old.results[0];
    const Value a = unsqueeze(in.a, 2), b = unsqueeze(dequantized_b(how.b_format, in), 1);
    return std::vector{reshape(sum(cast(a, dtype) * cast(b, dtype)), shape)};
  });
}

}  // namespace flyback::select

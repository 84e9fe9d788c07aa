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

/// A GPU does better without tiles up to these sizes: of the one B, or of a batch's whole product.
constexpr int64_t kLongestUnrolledK = 16, kLargestTinyB = 64, kLargestTinyProduct = 3072;

/// Whether a GPU's tiles would be mostly empty in two directions, or hold a whole batch each.
bool is_tiny(const Node& node, const Target& target) {
  const auto* how = node.as<Contraction>();
  if (how == nullptr || !target.is_cuda() || how->window || node.operands.size() != 2) return false;
  const Value a = node.operands[0], b = node.operands[1];
  const Expr m = a.size(1), n = b.size(1), k = a.size(2);
  if (!is_float(a.dtype()) || is_float8(a.dtype()) || !k.is_constant() || k == 0 ||
      k->value > kLongestUnrolledK)
    return false;
  // With fewer columns, a reduction along K gets vectors.
  if (n->low < kLeastGemmExtent) return false;
  return (n * k)->high <= kLargestTinyB ||
         ((m * n * k)->high <= kLargestTinyProduct && a.size(0).hint() >= 8 * target.processors);
}

/// One multiply-add for each step along K. A few of them fuse with their reader.
Value unrolled(Value a, Value b) {
  Value total = graph::select(a, -1, 0) * graph::select(b, -1, 0);
  for (int64_t k = 1; k < a.size(-1)->value; ++k)
    total = map(Op::Fma, {graph::select(a, -1, k), graph::select(b, -1, k), total});
  return a.size(-1)->value > kLongestUnrolledK / 2 ? stage(total) : total;
}

Refusal why_thin(const Node& node, const Target& target) {
  if (node.as<Contraction>() == nullptr) return {};
  const GemmOperands<Value> in = node.as<Contraction>()->named(node.operands);
  if (in.a.dtype() == DType::Bool) return "it multiplies bools";
  if (in.a.size(2)->high < kLeastGemmExtent) return "its K is below 4";
  const GemmProblem problem = GemmProblem::of(*node.as<Contraction>(), in, 0);
  if (problem.m == 1 && problem.batches != 1 && problem.b_is_looked_up &&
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
  const auto is_thin = [&](const Node& node) {
    return is_tiny(node, context.target) || !why_thin(node, context.target).empty();
  };
  return replace(graph, is_thin, [&](const Node& old, const std::vector<Value>& operands) {
    const Contraction& how = *old.as<Contraction>();
    const GemmOperands<Value> in = how.named(operands);
    const auto& [dtype, shape] = old.results[0];
    const Value a = unsqueeze(in.a, 2), b = unsqueeze(dequantized_b(how.b_format, in), 1);
    const Expr k = in.a.size(2);
    const bool is_short = context.target.is_cuda() && is_float(dtype) && k.is_constant() &&
                          k != 0 && k->value < kLeastGemmExtent;
    if (is_short || is_tiny(old, context.target))
      return std::vector{unrolled(cast(a, dtype), cast(b, dtype))};
    if (is_worth_a_remark(old))
      context.remark(
          old, text("a GEMM runs as a plain reduction, since {}", why_thin(old, context.target)));
    return std::vector{reshape(sum(cast(a, dtype) * cast(b, dtype)), shape)};
  });
}

}  // namespace flyback::select

#include "base/util.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

constexpr int64_t kHeadGrain = 8;

Expr padded_width(Expr width) { return ceil_div(width, kHeadGrain) * kHeadGrain; }

Value with_padded_heads(Value heads) {
  const Shape shape = with_size(heads.shape(), 3, padded_width(heads.size(3)));
  return reindex_padded(heads, shape, axes_of(shape));
}

}  // namespace

GraphPtr pad_heads(const Graph& graph, const Context& context) {
  const auto needs_padding = [&](const Node& node) {
    if (node.as<Attention>() == nullptr) return false;
    AttentionProblem problem = AttentionProblem::of(node);
    if (attention_refusal(problem, context.target).empty()) return false;
    problem.head_dim = padded_width(problem.head_dim);
    problem.head_dim_v = padded_width(problem.head_dim_v);
    return attention_refusal(problem, context.target).empty();
  };
  return replace(graph, needs_padding, [](const Node& old, const std::vector<Value>& operands) {
    const Attention& how = *old.as<Attention>();
    AttentionOperands<Value> in = how.named(operands);
    const Expr width = in.v.size(3);
    for (Value* heads : {&in.q, &in.k, &in.v}) *heads = with_padded_heads(*heads);
    const Attended padded = attention(how, in);
    return std::vector{slice(padded.output, 3, 0, width), padded.log_sum_exp};
  });
}

}  // namespace flyback::select

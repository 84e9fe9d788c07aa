#include "base/text.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

GraphPtr unfuse_attention(const Graph& graph, const Context& context) {
  const auto refusal = [&](const Node& node) {
    if (node.as<Attention>() == nullptr) return Refusal();
    return attention_refusal(AttentionProblem::of(node), context.target);
  };
  const auto is_refused = [&](const Node& node) { return !refusal(node).empty(); };
  return replace(graph, is_refused, [&](const Node& old, const std::vector<Value>& in) {
    context.remark(old, text("attention writes its scores to memory, since {}", refusal(old)));
    const Attention& how = *old.as<Attention>();
    const Attended unfused = unfused_attention(how, how.named(in));
    return std::vector{unfused.output, unfused.log_sum_exp};
  });
}

}  // namespace flyback::select

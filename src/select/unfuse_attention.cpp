#include "base/text.h"
#include "base/util.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

/// More scores than this are computed for a part of the queries at a time, to save memory.
constexpr int64_t kMostScores = 1 << 29, kMostQueryParts = 4, kPartAlignment = 128;
/// A call may well have this many times the example's scores.
constexpr int64_t kExpectedGrowth = 4;

std::vector<Value> in_parts(const Attention& how, const AttentionOperands<Value>& in) {
  const Expr queries = in.q.size(2),
             scores = element_count(with_size(in.q.shape(), 3, in.k.size(2)));
  const int64_t expected = std::min(scores->high, kExpectedGrowth * scores.hint());
  const int64_t parts =
      in.score_mod || queries->low < kMostQueryParts * kPartAlignment
          ? 1
          : std::clamp<int64_t>(ceil_div(expected, kMostScores), 1, kMostQueryParts);
  const Expr length = queries / (parts * kPartAlignment) * kPartAlignment;
  std::vector<Value> outputs, log_sum_exps;
  for (const int i : sequence(parts)) {
    AttentionOperands<Value> own = in;
    for (Value* rows : {&own.q, &own.bias, &own.key_begin, &own.key_end}) {
      if (*rows) *rows = slice(*rows, 2, length * i, i + 1 < parts ? length : queries - length * i);
    }
    const Attended part = unfused_attention(how, own);
    outputs.push_back(part.output), log_sum_exps.push_back(part.log_sum_exp);
  }
  return {concatenate(outputs, 2), concatenate(log_sum_exps, 2)};
}

}  // namespace

GraphPtr unfuse_attention(const Graph& graph, const Context& context) {
  const auto refusal = [&](const Node& node) {
    if (node.as<Attention>() == nullptr) return Refusal();
    return attention_refusal(AttentionProblem::of(node), context.target);
  };
  const auto is_refused = [&](const Node& node) { return !refusal(node).empty(); };
  return replace(graph, is_refused, [&](const Node& old, const std::vector<Value>& in) {
    context.remark(old, text("attention writes its scores to memory, since {}", refusal(old)));
    const Attention& how = *old.as<Attention>();
    return in_parts(how, how.named(in));
  });
}

}  // namespace flyback::select

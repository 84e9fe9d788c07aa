#include <cmath>

#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "select/families/attention.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

/// A part with fewer keys would not repay the kernel that joins the parts.
constexpr int64_t kFewestKeys = 512, kFewestParts = 3, kMostParts = 32;
constexpr int64_t kQueriesOfBlock = 16;

int64_t part_count(const Node& node, const Target& target) {
  if (node.as<Attention>() == nullptr) return 1;
  const AttentionProblem problem = AttentionProblem::of(node);
  const int64_t cluster = most_split_kv(problem, target);
  const int64_t blocks =
      (problem.batches * ceil_div(problem.queries, kQueriesOfBlock)).hint() * cluster;
  return std::min({target.processors / std::max<int64_t>(blocks, 1),
                   problem.keys.hint() / (kFewestKeys * cluster), kMostParts});
}

/// Each part is a head of its own, which sees one range of the keys.
Attended attend_in_parts(Attention how, AttentionOperands<Value> in, int64_t parts) {
  for (Value* operand : in.members()) {
    if (!*operand) continue;
    *operand = reindex(*operand, with_size(operand->shape(), 1, operand->size(1) * parts),
                       [&](const Indices& at) { return with_size(at, 1, at[1] / parts); });
  }
  const Expr length = ceil_div(in.k.size(2), parts),
             first = axes_of(in.q.shape())[1] % parts * length;
  const Value begin = key_bound(in.q, first), end = key_bound(in.q, first + length);
  in.key_begin = in.key_begin ? maximum(begin, in.key_begin) : begin;
  in.key_end = in.key_end ? minimum(end, in.key_end) : end;
  how.empty_gives_nan = false;
  return attention(how, in);
}

}  // namespace

GraphPtr split_keys(const Graph& graph, const Context& context) {
  if (!context.target.is_cuda()) return nullptr;
  const auto splits = [&](const Node& node) {
    return part_count(node, context.target) >= kFewestParts;
  };
  return replace(graph, splits, [&](const Node& old, const std::vector<Value>& operands) {
    const Attention& how = *old.as<Attention>();
    const int64_t parts = part_count(old, context.target);
    const Attended each = attend_in_parts(how, how.named(operands), parts);

    // As [batch, heads, queries, width or 1, parts].
    const auto by_part = [&](Value x) {
      return reindex(
          x, {x.size(0), x.size(1) / parts, x.size(2), x.size(3), parts},
          [&](const Indices& at) { return Indices{at[0], at[1] * parts + at[4], at[2], at[3]}; });
    };
    const Value outputs = by_part(each.output);
    const Value logs = expand(by_part(unsqueeze(each.log_sum_exp, 3)), outputs.shape());
    const Value largest = reduce(logs, Combiner::Max), sees_nothing = equals(largest, -INFINITY);
    const Value weights = exp(logs - where(sees_nothing, 0, largest)), total = sum(weights);
    const Value output =
        where(sees_nothing, how.empty_gives_nan ? NAN : 0.0, sum(weights * outputs) / total);
    return std::vector{cast(reshape(output, old.results[0].shape), old.results[0].dtype),
                       reshape(slice(largest + log(total), 3, 0, 1), old.results[1].shape)};
  });
}

}  // namespace flyback::select

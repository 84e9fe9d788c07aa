#include "base/util.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// With more queries than this, one head fills a tile by itself.
constexpr int kMostQueries = 16;

bool is_same_for(Value operand, int64_t heads) {
  const auto* view = operand.as<Reindex>();
  if (view == nullptr || !view->extents.empty()) return false;
  const Runs runs(axes_of(operand.shape())[1], heads);
  return runs.is_uniform(view->map.guard) &&
         std::ranges::all_of(view->map.indices, [&](Expr index) { return runs.is_uniform(index); });
}

/// How many neighbouring heads have the same keys, values and bias.
int64_t group_size(const std::vector<Value>& operands) {
  const int64_t all = operands[0].size(1)->value;
  for (int64_t heads = all; heads > 1; --heads) {
    if (all % heads == 0 && std::all_of(operands.begin() + 1, operands.end(),
                                        [&](Value v) { return is_same_for(v, heads); }))
      return heads;
  }
  return 1;
}

}  // namespace

GraphPtr share_keys(const Graph& graph, const Context& context) {
  const auto shares = [](const Node& node) {
    const auto* how = std::get_if<Attention>(&node.primitive);
    return how != nullptr && !how->causal && node.operands[0].size(1).is_constant() &&
           node.operands[0].size(2)->high <= kMostQueries && group_size(node.operands) > 1;
  };
  if (!context.target.is_cuda() || !needs_any(graph, shares)) return nullptr;
  return rebuild(graph, [&](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
    if (!shares(old)) return {};
    const int64_t heads = group_size(old.operands);
    const Expr groups = in[0].size(0) * (in[0].size(1) / heads);
    const auto merged = [&](const Shape& shape) {
      return Shape{groups, 1, heads * shape[2], shape[3]};
    };
    const auto operands = mapped(sequence(in.size()), [&](int i) {
      if (i == 0 || i == 3) return reshape(in[i], merged(in[i].shape()));
      return slice(reshape(in[i], {groups, heads, in[i].size(2), in[i].size(3)}), 1, 0, 1);
    });
    const auto& [dtype, shape] = old.results[0];
    return {reshape(in[0].graph().add(old.primitive, operands, {{dtype, merged(shape)}}), shape)};
  });
}

}  // namespace flyback::rewrite

#include "base/util.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

/// With more queries than this, one head fills a tile by itself.
constexpr int kMostQueries = 16;

/// Whether it is absent, or the same for each group of this many heads.
bool is_shared_by(Value operand, int64_t heads) {
  if (!operand || operand.as<Fill>() != nullptr) return true;
  const Runs groups(axes_of(operand.shape())[1], heads);
  if (const auto* counted = operand.as<Iota>()) return groups.is_uniform(counted->formula);
  const auto* view = operand.as<Reindex>();
  if (view == nullptr) {
    return operand.as<Map>() != nullptr &&
           std::ranges::all_of(operand.node->operands, [&](Value from) {
             return from.as<Map>() == nullptr && is_shared_by(from, heads);
           });
  }
  return view->extents.empty() && groups.is_uniform(view->map.guard) &&
         std::ranges::all_of(view->map.indices, [&](Expr at) { return groups.is_uniform(at); });
}

/// How many neighbouring heads can be packed.
int64_t group_size(const Node& node) {
  if (node.as<Attention>() == nullptr) return 1;
  const AttentionOperands<Value> in = node.as<Attention>()->named(node.operands);
  const Expr heads = in.q.size(1), queries = in.q.size(2);
  // Key ranges would start again at each head's first query, but must never decrease.
  const bool has_ranges = in.key_begin || in.key_end;
  if (!heads.is_constant() || queries->high > (has_ranges ? 1 : kMostQueries)) return 1;
  for (int64_t size = heads->value; size > 1; --size) {
    const auto is_shared = [&](Value operand) { return is_shared_by(operand, size); };
    if (heads->value % size == 0 &&
        std::ranges::all_of(std::array{in.k, in.v, in.bias, in.key_begin, in.key_end}, is_shared))
      return size;
  }
  return 1;
}

}  // namespace

GraphPtr pack_gqa(const Graph& graph, const Context& context) {
  if (!context.target.is_cuda()) return nullptr;
  const auto packs = [](const Node& node) { return group_size(node) > 1; };
  return replace(graph, packs, [](const Node& old, const std::vector<Value>& operands) {
    const Attention& how = *old.as<Attention>();
    AttentionOperands<Value> in = how.named(operands);
    const int64_t heads = group_size(old);
    const Expr groups = in.q.size(0) * (in.q.size(1) / heads);
    for (Value* operand : in.members()) {
      if (!*operand) continue;
      const Expr rows = operand->size(2), columns = operand->size(3);
      *operand = operand == &in.k || operand == &in.v
                     ? slice(reshape(*operand, {groups, heads, rows, columns}), 1, 0, 1)
                     : reshape(*operand, {groups, 1, heads * rows, columns});
    }
    const Attended packed = attention(how, in);
    return std::vector{reshape(packed.output, old.results[0].shape),
                       reshape(packed.log_sum_exp, old.results[1].shape)};
  });
}

}  // namespace flyback::select

#include "base/util.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "select/operand_layout.h"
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
  if (!heads.is_constant()) return 1;
  for (int64_t size = heads->value; size > 1; --size) {
    const auto is_shared = [&](Value operand) { return is_shared_by(operand, size); };
    if (heads->value % size == 0 &&
        (queries->high <= kMostQueries || has_keys_for_each(in, queries * size)) &&
        std::ranges::all_of(std::array{in.k, in.v, in.bias}, is_shared))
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
    const Expr queries = in.q.size(2);
    // A query's heads are neighbouring rows, so that a tile spans few key ranges.
    for (Value* operand : in.members()) {
      if (!*operand) continue;
      const Value grouped = reshape(*operand, {groups, heads, operand->size(2), operand->size(3)});
      *operand =
          operand == &in.k || operand == &in.v
              ? slice(grouped, 1, 0, 1)
              : reshape(move_axis(grouped, 1, 2), {groups, 1, queries * heads, grouped.size(3)});
    }
    const auto unpacked = [&](Value packed, Expr columns, const Type& type) {
      return reshape(move_axis(reshape(packed, {groups, queries, heads, columns}), 2, 1),
                     type.shape);
    };
    const Attended packed = attention(how, in);
    return std::vector{unpacked(packed.output, in.v.size(3), old.results[0]),
                       unpacked(packed.log_sum_exp, 1, old.results[1])};
  });
}

}  // namespace flyback::select

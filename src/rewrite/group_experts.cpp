#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/lookups.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// Rows [count, 1, K] by their own matrices, as a grouped GEMM of the sorted rows.
Value in_groups(const Contraction& how, Value rows, const Picked& experts) {
  Graph& graph = rows.graph();
  const Expr count = rows.size(0), groups = experts.all.size(0);
  const auto positions = [&](Expr size) {
    return iota(graph, axes_of({size})[0], DType::I32, {size});
  };
  const Value ids = pick(positions(groups), experts.ids);  // This checks them.
  const Value order = sorting_order(ids);
  const Value ends = sum(cast(ids <= unsqueeze(positions(groups), 1), DType::I32));
  const Value sorted = gemm(how, {.a = move_axis(pick(rows, order), 1, 0),
                                  .b = experts.all,
                                  .group_ends = reshape(ends, {groups})});
  const Value places = scatter_along(fill(graph, 0, DType::I32, {count}), 0, order,
                                     positions(count), {}, /*distinct=*/true);
  return pick(move_axis(sorted, 0, 1), places);
}

}  // namespace

GraphPtr group_experts(const Graph& graph, const Context&) {
  const auto has_vectors = [](const Node& node) {
    if (node.as<Contraction>() == nullptr || node.operands.size() != 2) return false;
    const Shape& shape = node.results[0].shape;
    return shape[0] != 1 && (shape[1] == 1) != (shape[2] == 1);
  };
  return replace(
      graph, has_vectors, [](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
        const Contraction& how = *old.as<Contraction>();
        const bool swaps = in[1].size(1) == 1;
        const Value rows = in[swaps ? 1 : 0], matrices = in[swaps ? 0 : 1];
        const std::optional<Picked> experts = as_picked(matrices);
        if (!experts) return {};
        const bool sorts = is_worth_sorting(rows.size(0).hint(), experts->all);
        const Value product = sorts ? in_groups(how, rows, *experts) : gemm(how, {rows, matrices});
        return {reshape(product, old.results[0].shape)};
      });
}

}  // namespace flyback::rewrite

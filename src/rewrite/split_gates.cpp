#include "base/util.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// How many nodes may lie between a GEMM and its halves, and between those and their product.
constexpr int kMostSteps = 10;

/// Whether it is a view that leaves the last axis as it is.
bool keeps_columns(Value value) {
  const auto* view = value.as<Reindex>();
  if (view == nullptr || !view->extents.empty() || view->map.guard != 1 || value.rank() == 0 ||
      view->map.indices.empty() || value.operand(0).size(-1) != value.size(-1))
    return false;
  const Expr column = axes_of(value.shape()).back();
  return view->map.indices.back() == column &&
         std::ranges::count_if(view->map.indices,
                               [&](Expr index) { return index.uses(column->indices); }) == 1;
}

/// The nodes from a value back to a GEMM of whose columns it is an elementwise function. Empty if
/// there is none that can be cut in two.
std::vector<const Node*> way_to_gemm(Value value, int steps = kMostSteps) {
  if (const auto* how = value.as<Contraction>()) {
    const bool is_plain = !how->window && !how->k_ranges &&
                          !how->named(value.node->operands).group_ends && value.size(0) == 1;
    if (is_plain && divides(2 * how->b_format.block.n, value.size(2))) return {value.node};
  }
  if (steps == 0 || value.node->has_effect() ||
      (value.as<Map>() == nullptr && !keeps_columns(value)))
    return {};
  for (const Value operand : value.node->operands) {
    std::vector<const Node*> way = way_to_gemm(operand, steps - 1);
    if (!way.empty()) return way.insert(way.begin(), value.node), way;
  }
  return {};
}

Value half_along(Value value, int axis, int which) {
  const Expr length = value.size(axis) / 2;
  return slice(value, axis, which * length, length);
}

/// Half of the columns, from a GEMM of their own.
Value half_of(Value value, int which) {
  if (way_to_gemm(value).empty()) return half_along(value, -1, which);
  if (const auto* how = value.as<Contraction>()) {
    GemmOperands<Value> in = how->named(value.node->operands);
    for (Value* of_b : {&in.b, &in.zero_points, &in.scales, &in.offsets}) {
      if (*of_b) *of_b = half_along(*of_b, 1, which);
    }
    return gemm(*how, in);
  }
  const Shape shape = with_size(value.shape(), -1, value.size(-1) / 2);
  const auto halves =
      mapped(value.node->operands, [&](Value operand) { return half_of(operand, which); });
  if (const auto* view = value.as<Reindex>())
    return reindex(halves[0], {shape, {with_size(view->map.indices, -1, axes_of(shape).back())}});
  return value.graph().add(value.node->primitive, halves, {{value.dtype(), shape}});
}

/// Which half of its source's columns a view reads, if it reads one.
std::optional<int> half_read_by(Value value) {
  const auto* view = value.as<Reindex>();
  if (view == nullptr || !view->extents.empty() || view->map.guard != 1 || value.rank() == 0 ||
      view->map.indices.empty() || !value.size(-1).is_constant() ||
      value.operand(0).size(-1) != 2 * value.size(-1))
    return std::nullopt;
  const Expr start = view->map.indices.back() - axes_of(value.shape()).back();
  if (start != 0 && start != value.size(-1)) return std::nullopt;
  return start != 0;
}

/// Such views, of which a value is an elementwise function.
void find_halves(Value value, std::vector<Value>& found, int steps = kMostSteps) {
  if (half_read_by(value)) push_unique(found, value);
  if (steps == 0 || value.as<Map>() == nullptr) return;
  for (const Value operand : value.node->operands) find_halves(operand, found, steps - 1);
}

}  // namespace

GraphPtr split_gates(const Graph& graph, const Context&) {
  const std::vector<int> uses = count_uses(graph);
  std::vector<bool> is_gated(graph.nodes().size());
  for (const Node& node : graph.nodes()) {
    const auto* map = node.as<Map>();
    if (map == nullptr || map->op != Op::Mul) continue;
    std::vector<Value> halves;
    for (const Value factor : node.operands) find_halves(factor, halves);
    if (halves.size() != 2 || halves[0].operand(0) != halves[1].operand(0) ||
        half_read_by(halves[0]) == half_read_by(halves[1]))
      continue;
    const std::vector<const Node*> way = way_to_gemm(halves[0].operand(0));
    const auto has_no_other_use = [&](const Node* step) {
      return uses[step->id] == (step == way.front() ? 2 : 1);
    };
    if (!way.empty() && std::ranges::all_of(way, has_no_other_use))
      is_gated[halves[0].node->id] = is_gated[halves[1].node->id] = true;
  }
  const auto is_half = [&](const Node& node) -> bool { return is_gated[node.id]; };
  return replace(graph, is_half, [](const Node& old, const std::vector<Value>& in) {
    const Shape& shape = old.results[0].shape;
    const Indices& indices = old.as<Reindex>()->map.indices;
    const Expr column = axes_of(shape).back();
    return std::vector{reindex(half_of(in[0], indices.back() != column),
                               {shape, {with_size(indices, -1, column)}})};
  });
}

}  // namespace flyback::rewrite

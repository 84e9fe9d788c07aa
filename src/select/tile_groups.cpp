#include <bit>

#include "base/text.h"
#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/lookups.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;
using rewrite::pick;

namespace {

/// The rows of a tile: about as many as a group usually has.
int64_t tile_height(Expr rows, Expr groups) {
  if (rows->high <= 2 * groups->low) return 1;
  const auto usual = static_cast<uint64_t>(rows.hint() / std::max<int64_t>(groups.hint(), 1));
  return static_cast<int64_t>(std::bit_ceil(std::clamp<uint64_t>(usual, 16, 128)));
}

/// Each group is padded to whole tiles. So a tile has one B, and the number of tiles has a bound
/// that does not depend on the data.
Value tiled(const Contraction& how, const GemmOperands<Value>& in) {
  Graph& graph = in.a.graph();
  const Value rows = graph::select(in.a, 0, 0), ends = cast(in.group_ends, DType::I64);
  const Expr m = rows.size(0), n = in.b.size(1), groups = in.b.size(0);
  const int64_t height = tile_height(m, groups);
  const Expr tiles = min(m, (m + groups * (height - 1)) / height);

  const auto positions = [&](Expr count) {
    return iota(graph, axes_of({count})[0], DType::I64, {count});
  };
  const auto below = [&](Value index, Expr count) {
    return clamp(index, 0, iota(graph, count - 1, DType::I64));
  };
  const auto group_of = [&](Expr count, Value own_ends) {
    const Value passed = cast(own_ends <= unsqueeze(positions(count), 1), DType::I64);
    return below(reshape(sum(passed), {count}), groups);
  };
  const Value starts = reindex_padded(ends, {groups}, {axes_of({groups})[0] - 1});
  const Value own_tiles = (ends - starts + (height - 1)) / height;
  const Value tile_ends = scan(own_tiles, Combiner::Sum);
  const Value padding_before = (tile_ends - own_tiles) * height - starts;

  const Value tile_groups = group_of(tiles, tile_ends);
  const Value sources = reshape(positions(tiles * height), {tiles, height}) -
                        unsqueeze(pick(padding_before, tile_groups), 1);
  GemmOperands<Value> per_tile = in;
  per_tile.group_ends = {};
  per_tile.a = reshape(pick(rows, below(flattened(sources), m)), {tiles, height, rows.size(1)});
  for (Value* of_b : {&per_tile.b, &per_tile.zero_points, &per_tile.scales, &per_tile.offsets}) {
    if (*of_b) *of_b = pick(*of_b, tile_groups);
  }
  // With one row in a tile, a plain B goes first. N is then 1, which makes the GEMM a reduction.
  const Value product = height == 1 && !how.b_format.is_quantized()
                            ? contract(per_tile.b, per_tile.a, {.tf32 = how.tf32})
                            : gemm(how, per_tile);
  const Value padded =
      reshape(is_half(in.a.dtype()) ? cast(product, in.a.dtype()) : product, {tiles * height, n});

  const Value places = positions(m) + pick(padding_before, group_of(m, ends));
  const Value is_in_a_group = positions(m) < graph::select(ends, 0, groups - 1);
  return where(unsqueeze(is_in_a_group, 1), pick(padded, below(places, tiles * height)), 0);
}

}  // namespace

GraphPtr tile_groups(const Graph& graph, const Context& context) {
  const auto why_tiled = [&](const Node& node) -> Refusal {
    const auto* how = node.as<Contraction>();
    if (how == nullptr || !how->named(node.operands).group_ends) return {};
    return groups_refusal(GemmProblem::of(*how, how->named(node.operands), 0), context.target);
  };
  const auto must_tile = [&](const Node& node) { return !why_tiled(node).empty(); };
  return replace(graph, must_tile, [&](const Node& old, const std::vector<Value>& in) {
    const Contraction& how = *old.as<Contraction>();
    if (is_worth_a_remark(old))
      context.remark(old,
                     text("a grouped GEMM copies its rows into padded tiles and back, since {}",
                          why_tiled(old)));
    return std::vector{cast(unsqueeze(tiled(how, how.named(in)), 0), old.results[0].dtype)};
  });
}

}  // namespace flyback::select

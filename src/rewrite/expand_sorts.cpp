#include <bit>
#include <cmath>

#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/ordering.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {
namespace {

using namespace graph;

/// Rows this short, or this few pairs in all, are ranked by comparing all pairs.
constexpr int64_t kTinyRow = 16, kFewPairs = 1 << 16;
/// Rows up to this long are sorted whole, even if only their first few keys are wanted.
constexpr int64_t kShortRow = 2048;
/// Up to this many are picked from a short row one by one, and up to that many by their rank.
constexpr int64_t kMostPicked = 32, kMostRanked = 1024;
/// Beyond the first few, a row needs this many keys for each pick, or sorting it is faster.
constexpr int64_t kAlwaysPicked = 8, kKeysPerPick = 16;
/// Shorter blocks would leave too many candidates to be worth a pass of their own.
constexpr int64_t kShortestBlock = 16;

/// So few that a launch costs more than a number written for each.
constexpr int64_t kFewKeys = 1 << 14;

/// Turns the order of unsigned integers into that of signed ones of their width, and back.
Value flip_sign(Value keys, DType dtype) {
  if (dtype != DType::U32 && dtype != DType::U64) return keys;
  return keys ^ fill(keys.graph(), lowest(keys.dtype()), keys.dtype());
}

/// Integers that ascend in the order asked for. All NaNs are equal, as are both zeros.
Value sort_keys(Value value, bool descending) {
  value = widen(value);
  const DType key_type = bytes_of(value.dtype()) == 8 ? DType::I64 : DType::I32;
  Value keys = flip_sign(cast(value, key_type), value.dtype());
  if (is_float(value.dtype())) {
    const Value largest = fill(value.graph(), highest(key_type), key_type);
    const Value magnitude = map(Op::Bitcast, {value}, key_type) & largest;
    keys = where(is_nan(value), largest, where(value < 0, -magnitude, magnitude));
  }
  return descending ? ~keys : keys;
}

Value positions(Value like) { return positions_in(like.graph(), like.shape()); }

/// The positions of the keys [rows, n], in ascending order of the keys.
Value sorted_positions(Value keys) {
  if (keys.size(1)->high > kTinyRow && (keys.count() * keys.size(1))->high > kFewPairs)
    return cast(order_of(keys), DType::I64);
  const Value own = positions(keys), mine = unsqueeze(keys, 2), theirs = unsqueeze(keys, 1);
  const Value ahead = where(unsqueeze(own, 1) < unsqueeze(own, 2), theirs <= mine, theirs < mine);
  const Value places = reshape(sum(cast(ahead, DType::I32)), keys.shape());
  return scatter_along(keys.graph().add(Empty{}, {}, {own.type()}), -1, places, own, {}, true);
}

/// The first `count` of those, for int32 keys. With its position in its low half each key is
/// unique, so the next one is the smallest above the last.
Value picked_positions(Value keys, int64_t count) {
  const Value unique = (cast(keys, DType::I64) << 32) | positions(keys);
  // As wide as the keys, the result is written by the kernel that reduces them.
  const bool is_wide = keys.count()->high <= kFewKeys;
  const Value turn = positions_in(keys.graph(), {keys.size(0), is_wide ? keys.size(1) : count});
  Value last = reduce(unique, Combiner::Min), picked = expand(last, turn.shape());
  for (int64_t next = 1; next < count; ++next) {
    last = reduce(where(last < unique, unique, std::numeric_limits<int64_t>::max()), Combiner::Min);
    picked = where(equals(turn, next), last, picked);
  }
  picked = picked & int64_t{0xffffffff};
  return is_wide ? slice(stage(picked), -1, 0, count) : picked;
}

/// The positions of the `count` smallest keys [rows, n], in their present order.
Value smallest_positions(Value keys, Expr count) {
  Graph& graph = keys.graph();
  const Value last =
      unsqueeze(graph.add(Rank{count - 1}, {keys}, {{keys.dtype(), {keys.size(0)}}}), -1);
  const Value below = cast(keys < last, DType::I32), tied = cast(equals(keys, last), DType::I32);
  const Value slot =
      where(keys < last, scan(below, Combiner::Sum), sum(below) + scan(tied, Combiner::Sum)) - 1;
  const Value spare = iota(graph, count, DType::I32);  // Takes all that are not chosen.
  const Value slots = graph.add(Empty{}, {}, {{DType::I64, {keys.size(0), count + 1}}});
  const Value places = where(keys <= last, minimum(slot, spare), spare);
  return slice(scatter_along(slots, -1, places, positions(keys), {}, true), -1, 0, count);
}

bool may_be_long(Expr row) { return row.hint() > kShortRow || row->high > 32 * kShortRow; }

/// The first `count` of `sorted_positions`.
Value first_positions(Value keys, Expr count) {
  const Expr n = keys.size(1);
  const int64_t most_picked = std::clamp(n.hint() / kKeysPerPick, kAlwaysPicked, kMostPicked);
  if (count.is_constant() && count->value <= most_picked && count != n && !may_be_long(n) &&
      keys.dtype() == DType::I32)
    return picked_positions(keys, count->value);
  if (count == n || !may_be_long(n) || count.hint() > kMostRanked)
    return slice(sorted_positions(keys), -1, 0, count);
  const Value chosen = smallest_positions(keys, count);
  return gather(chosen, -1, sorted_positions(gather(keys, -1, chosen)));
}

/// The block for `first_by_blocks`, or 0. At sqrt(n / count), both of its selections are as short.
int64_t prefilter_block(Expr n, Expr count) {
  if (n.hint() <= kShortRow || !count.is_constant() || count == 0) return 0;
  const auto block = static_cast<int64_t>(
      std::bit_floor(static_cast<uint64_t>(2 * std::sqrt(n.hint() / count->value))));
  return block >= kShortestBlock ? block : 0;
}

/// As `first_positions`, in one pass over the row. The first `count` keys lie in the `count` blocks
/// whose least keys come first, so only those are searched.
Value first_by_blocks(Value keys, Expr count, int64_t block) {
  const Expr rows = keys.size(0), blocks = ceil_div(keys.size(1), block), kept = min(count, blocks);
  const Shape shape = {rows, blocks, block};
  const Indices at = axes_of(shape);
  const Value blocked =
      reindex_padded(keys, shape, {at[0], at[1] * block + at[2]}, highest(keys.dtype()));
  const Value best = first_positions(select(reduce(blocked, Combiner::Min), -1, 0), kept);
  // In the row's own order, which decides between equal keys.
  const Value chosen = gather(best, -1, sorted_positions(best));
  const Value candidates = gather(blocked, 1, expand(unsqueeze(chosen, 2), {rows, kept, block}));
  const Value found = first_positions(reshape(candidates, {rows, kept * block}), count);
  return gather(chosen, -1, found / block) * block + (found & (block - 1));
}

/// The inverse of `sort_keys`.
Value from_keys(Value keys, DType dtype, bool descending) {
  if (descending) keys = ~keys;
  if (!is_float(dtype)) return cast(flip_sign(keys, dtype), dtype);
  const Value magnitude = map(Op::Bitcast, {abs(keys)}, widened(dtype));
  return cast(where(keys < 0, -magnitude, magnitude), dtype);
}

/// A view that takes one place of the sorted values needs no order among the others.
std::vector<Value> take_one_rank(const Node& old, const std::vector<Value>& operands) {
  const auto* view = std::get_if<Reindex>(&old.primitive);
  const Sort* how = view != nullptr ? operands[0].as<Sort>() : nullptr;
  if (how == nullptr || operands[0].result != 0 || operands.size() > 1) return {};
  const Expr rank = view->map.indices[1];
  const Value rows = operands[0].operand(0);
  if (rank->indices != 0 || view->map.guard != 1 || rows.size(1).hint() <= kShortRow) return {};
  const Value keys = sort_keys(rows, how->descending);
  const Value key = rows.graph().add(Rank{rank}, {keys}, {{keys.dtype(), {rows.size(0)}}});
  return {reindex(from_keys(key, rows.dtype(), how->descending),
                  {old.results[0].shape, {{view->map.indices[0]}}})};
}

std::vector<Value> spell_out(const Node& old, const std::vector<Value>& operands) {
  const auto* how = std::get_if<Sort>(&old.primitive);
  if (how == nullptr) return {};
  const Value rows = operands[0], keys = sort_keys(rows, how->descending);
  const Expr count = old.results[0].shape[1];
  const int64_t block = prefilter_block(keys.size(1), count);
  const Value order =
      block > 0 ? first_by_blocks(keys, count, block) : first_positions(keys, count);
  return {gather(rows, -1, order), order};
}

}  // namespace

GraphPtr expand_sorts(const Graph& graph, const Context&) {
  const auto sorts = [](const Node& node) { return std::holds_alternative<Sort>(node.primitive); };
  if (!needs_any(graph, sorts)) return nullptr;
  GraphPtr ranked = rebuild(graph, take_one_rank);
  return needs_any(*ranked, sorts) ? rebuild(*ranked, spell_out) : std::move(ranked);
}

}  // namespace flyback::rewrite

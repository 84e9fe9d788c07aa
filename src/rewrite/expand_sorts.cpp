#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {
namespace {

using namespace graph;

/// Runs up to this long are ranked by comparing all pairs. Longer rows merge such runs.
constexpr int64_t kRunLength = 512;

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

Value positions(Value like) {
  return iota(like.graph(), axes_of(like.shape()).back(), DType::I64, like.shape());
}

Value moved_to(Value value, Value places) {
  return scatter_along(value.graph().add(Empty{}, {}, {value.type()}), -1, places, value, {}, true);
}

/// Where each of the keys [rows, n] goes when every run of `length` is sorted by itself.
Value places_in_runs(Value keys, Expr length) {
  Graph& graph = keys.graph();
  const Shape pairs = {keys.size(0), keys.size(1), length};
  const Indices at = axes_of(pairs);
  const Expr other = at[1] / length * length + at[2];
  const Value mine = unsqueeze(keys, -1), theirs = reindex_padded(keys, pairs, {at[0], other});
  const Value ahead =
      where(iota(graph, less(other, at[1]), DType::Bool, pairs), theirs <= mine, theirs < mine) &
      iota(graph, less(other, keys.size(1)), DType::Bool, pairs);
  return iota(graph, at[1] / length * length, DType::I64, keys.shape()) +
         reshape(sum(cast(ahead, DType::I32)), keys.shape());
}

/// Where each key goes when neighbouring sorted runs of `length` merge: a binary search in the
/// other run.
Value places_when_merged(Value keys, int64_t length) {
  const auto formula = [&](Expr e, DType dtype) {
    return iota(keys.graph(), e, dtype, keys.shape());
  };
  const Expr at = axes_of(keys.shape()).back(), pair = at / (2 * length) * (2 * length);
  const Expr is_second = at / length % 2;
  const Value other_start = formula(pair + (1 - is_second) * length, DType::I64);
  const Value last = formula(keys.size(1) - 1, DType::I64);
  Value ahead = formula(0, DType::I64);
  for (int64_t step = length; step > 0; step /= 2) {
    const Value probe = other_start + ahead + (step - 1);
    const Value theirs = gather(keys, -1, minimum(probe, last));
    const Value passes = where(formula(is_second, DType::Bool), theirs <= keys, theirs < keys);
    ahead = where(passes & (probe <= last) & (ahead + step <= length), ahead + step, ahead);
  }
  return formula(pair + at % length, DType::I64) + ahead;
}

/// The positions of the keys [rows, n], in ascending order of the keys.
Value sorted_positions(Value keys) {
  const Expr n = keys.size(1);
  // A length without a useful bound is ranked whole, which is quadratic but right for any size.
  const bool merges = n->high > kRunLength && n->high <= (1 << 24);
  Value places = places_in_runs(keys, merges ? kRunLength : n);
  Value order = moved_to(positions(keys), places);
  for (int64_t length = kRunLength; merges && length < n->high; length *= 2) {
    keys = moved_to(keys, places);
    places = places_when_merged(keys, length);
    order = moved_to(order, places);
  }
  return order;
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
  if (rank->indices != 0 || view->map.guard != 1 || rows.size(1).hint() <= kRunLength) return {};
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
  Value order;
  if (count != rows.size(1) && rows.size(1).hint() > kRunLength) {
    const Value chosen = smallest_positions(keys, count);
    order = gather(chosen, -1, sorted_positions(gather(keys, -1, chosen)));
  } else {
    order = slice(sorted_positions(keys), -1, 0, count);
  }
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

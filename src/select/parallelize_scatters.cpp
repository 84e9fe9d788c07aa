#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/elementwise.h"
#include "graph/indexing.h"
#include "graph/ordering.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

/// One thread may apply this many updates in turn.
constexpr int64_t kFewTurns = 8;
/// Up to this many comparisons of all pairs take a GPU no longer than a launch.
constexpr int64_t kFewPairs = 1 << 20;
/// No thread joins more rows than this, however many go to one place.
constexpr int64_t kMostJoinedRows = 128;

/// The updates that go to one place lie together in `order`.
struct Groups {
  explicit Groups(Value keys)
      : order(flattened(order_of(unsqueeze(keys, 0)))), sorted(stage(rows_at(keys, order))) {}

  Value order, sorted;
};

/// Joins the items of each group from `begin` to `end`. A group's thread stops at the end of its
/// first piece. Each later piece has a thread of its own, and their sums are joined in a second
/// level. `begin_of` says where the group of a key begins.
Value reduce_groups(Value items, const Groups& groups, Value begin, Value end, Combiner combiner,
                    const std::function<Value(Value)>& begin_of) {
  const Expr n = items.size(0);
  if (n->high <= 4 * kMostJoinedRows) return reduce_segments(items, begin, end, combiner);
  const Value piece = positions_in(items.graph(), {ceil_div(n, kMostJoinedRows)}),
              first = piece * kMostJoinedRows;
  const Value key = slice(groups.sorted, 0, 0, piece.count(), kMostJoinedRows);
  const Value group_begin = begin_of(key), group_end = begin_of(key + 1);
  const Value parts = reduce_segments(
      items, first, where(group_begin < first, minimum(first + kMostJoinedRows, group_end), 0),
      combiner);
  const Value is_second = equals(group_begin / kMostJoinedRows + 1, piece);
  const Value rests = reduce_segments(
      parts, piece, where(is_second, (group_end + (kMostJoinedRows - 1)) / kMostJoinedRows, 0),
      combiner);

  const Value second = begin / kMostJoinedRows + 1;
  const Value head =
      reduce_segments(items, begin, minimum(end, second * kMostJoinedRows), combiner);
  return where(unsqueeze(second * kMostJoinedRows < end, 1),
               map(joining_op(combiner), {head, rows_at(rests, second)}), head);
}

/// A scatter, seen as rows of updates that go to rows of the base. A row runs along the axes on
/// which the indices do not depend, and its *key* is the number of the row that it goes to.
class RowScatter {
 public:
  RowScatter(const Scatter& how, const std::vector<Value>& operands)
      : how_(how),
        base_(operands[0]),
        updates_(operands[1]),
        indices_(operands.begin() + 2, operands.end()),
        sources_(updates_.shape()),
        targets_(base_.shape()) {
    const Indices axes = axes_of(updates_.shape());
    for (const int axis : sequence(axes.size())) {
      const auto place = std::ranges::find(how.map.indices, axes[axis]);
      if (axes[axis].is_constant()) continue;
      if (place == how.map.indices.end()) {
        meeting_.push_back(axis);
        continue;
      }
      lines_ = lines_ * updates_.size(axis);
      const auto target = static_cast<int>(place - how.map.indices.begin());
      const auto uses_axis = [&](Expr index) { return index.uses(axes[axis]->indices); };
      if (base_.size(target) != updates_.size(axis) ||
          std::ranges::count_if(how.map.indices, uses_axis) > 1 ||
          std::ranges::any_of(indices_, [&](Value index) { return varies_along(index, axis); }))
        continue;
      row_in_updates_.push_back(axis);
      row_in_base_.push_back(target);
      width_ = width_ * updates_.size(axis);
      sources_[axis] = targets_[target] = 1;
    }
    count_ = element_count(sources_);
    places_ = element_count(targets_);
  }

  /// Null if it is best left as it is.
  Value parallel(const Target& target) const {
    if (order_is_immaterial()) return with_updates(updates_);
    if (is_quick_in_order(target)) return {};
    if (!how_.combiner) return with_updates(updates_, is_last());
    if (target.is_cuda() && (places_ * updates_.count())->high <= kFewPairs)
      return joined_with(totals_from_pairs());
    if (target.is_cuda() && has_atomics(*how_.combiner, base_.dtype())) return {};
    if (target.is_cuda() && finds_float_extremes() && has_narrow_rows()) return by_ordered_bits();
    return is_sparse() ? join_at_leaders() : joined_with(totals_from_groups());
  }

  /// Whether a GPU joins or orders its updates, where eager's race or use float atomics.
  bool pays_for_determinism() const {
    return !order_is_immaterial() &&
           !(how_.combiner && has_atomics(*how_.combiner, base_.dtype())) &&
           !finds_float_extremes() && (has_narrow_rows() || (how_.combiner && has_strided_rows()));
  }

 private:
  bool has_narrow_rows() const { return width_.hint() < 16; }
  bool has_strided_rows() const { return !contains(row_in_base_, base_.rank() - 1); }

  bool finds_float_extremes() const {
    return (how_.combiner == Combiner::Min || how_.combiner == Combiner::Max) &&
           widened(base_.dtype()) == DType::F32;
  }

  /// By integer atomics. With all bits but the sign flipped in negative floats, they are ordered as
  /// integers are. A NaN becomes the integer that wins, which maps back to a NaN.
  Value by_ordered_bits() const {
    const auto flipped = [](Value bits) {
      return where(bits < 0, bits ^ fill(bits.graph(), highest(DType::I32), DType::I32), bits);
    };
    const Number wins = how_.combiner == Combiner::Max ? highest(DType::I32) : lowest(DType::I32);
    const auto ordered = [&](Value x) {
      return where(is_nan(x), fill(graph(), wins, DType::I32),
                   flipped(map(Op::Bitcast, {widen(x)}, DType::I32)));
    };
    const Value extremes = scatter(ordered(base_), ordered(updates_), how_, indices_);
    return cast(map(Op::Bitcast, {flipped(extremes)}, DType::F32), base_.dtype());
  }

  Graph& graph() const { return base_.graph(); }

  /// No two updates meet, or those that do are equal.
  bool order_is_immaterial() const {
    const auto varies = [&](int axis) { return varies_along(updates_, axis); };
    if (!how_.combiner && std::ranges::none_of(meeting_, varies)) return true;
    return meeting_.size() == 1 && std::ranges::any_of(sequence(indices_.size()), [&](int i) {
             return contains(how_.map.indices, lookup(i, how_.extents[i])) &&
                    counts_along(indices_[i], meeting_[0]);
           });
  }

  bool is_quick_in_order(const Target& target) const {
    Expr turns = 1;
    for (const int axis : meeting_) turns = turns * updates_.size(axis);
    if (turns->high <= kFewTurns) return true;
    if (target.is_cuda()) return lines_.hint() >= target.processors * int64_t{512};
    return has_narrow_rows() || updates_.count()->high <= (1 << 14);
  }

  /// Whether a pass over all places could cost far more than one over the updates.
  bool is_sparse() const {
    return places_.hint() > 16 * count_.hint() && (places_ * width_)->high > (1 << 20);
  }

  /// They are checked. Scatters of different widths at the same indices get the same node. Keys
  /// that only tell rows apart drop their `offset`, so that views of one pool share theirs too.
  Value keys(bool offset = true) const {
    const DType dtype = places_->high < (int64_t{1} << 31) ? DType::I32 : DType::I64;
    const Shape flat = {count_};
    const Indices at = unflatten(axes_of(flat)[0], sources_);
    Expr key = at_indices(offset_of(how_.map.indices, contiguous_strides(targets_)), at);
    if (const Expr rest = key - key->low; !offset && key->low > 0 && rest->low == 0) key = rest;
    const auto indices =
        mapped(indices_, [&](Value index) { return reindex(index, {flat, {at}}); });
    return reindex(positions_in(graph(), {places_}, dtype), {flat, {{key}}}, indices, how_.extents);
  }

  /// The axes that pick a row, and then those of a row.
  static std::vector<int> row_last(int rank, const std::vector<int>& row) {
    std::vector<int> order = sequence(rank);
    std::erase_if(order, [&](int axis) { return contains(row, axis); });
    order.insert(order.end(), row.begin(), row.end());
    return order;
  }

  Value rows() const {
    return reshape(permute(updates_, row_last(updates_.rank(), row_in_updates_)), {count_, width_});
  }

  static Value from_rows(Value rows, const Shape& shape, const std::vector<int>& row) {
    const std::vector<int> order = row_last(static_cast<int>(shape.size()), row);
    std::vector<int> back(order.size());
    for (const int i : sequence(order.size())) back[order[i]] = i;
    return permute(reshape(rows, mapped(order, [&](int axis) { return shape[axis]; })), back);
  }

  /// The scatter of only the rows that `are_applied`, none of which meet.
  Value with_updates(Value updates, Value are_applied = {}) const {
    Scatter how = how_;
    how.distinct = true;
    std::vector<Value> indices = indices_;
    if (are_applied) {
      how.map.guard = less(0, lookup(static_cast<int>(indices.size()), 2));
      how.extents.emplace_back(2);
      indices.push_back(reshape(are_applied, sources_));
    }
    return scatter(base_, updates, how, indices);
  }

  /// For each row, whether no later one has its key.
  Value is_last() const {
    const Value key = keys(/*offset=*/false), own = positions_in(graph(), {count_});
    if ((count_ * count_)->high <= kFewPairs) {
      const Value replaces = equals(unsqueeze(key, 1), key) & (unsqueeze(own, 1) < own);
      return ~flattened(reduce(replaces, Combiner::Max));
    }
    if (is_sparse()) {
      const Groups groups(key);
      return equals(rows_at(groups.order, search(groups.sorted, key, true) - 1), own);
    }
    const Value nothing = fill(graph(), 0, DType::I64, {places_});
    return equals(rows_at(scatter_along(nothing, 0, key, own, Combiner::Max), key), own);
  }

  Value joined_with(Value totals) const {
    const Value joined = map(joining_op(*how_.combiner),
                             {widen(base_), from_rows(totals, base_.shape(), row_in_base_)});
    return cast(joined, base_.dtype());
  }

  /// [places, width], by comparing each place with each key.
  Value totals_from_pairs() const {
    const Value key = keys(), items = widen(transpose(rows()));
    const Value place = reshape(positions_in(graph(), {places_}, key.dtype()), {places_, 1, 1});
    const Value nothing = fill(graph(), neutral(*how_.combiner, items.dtype()), items.dtype());
    return reshape(reduce(where(equals(key, place), items, nothing), *how_.combiner),
                   {places_, width_});
  }

  /// The same, by sorting the keys.
  Value totals_from_groups() const {
    const Groups groups(keys());
    const Value begins =
        search(groups.sorted, positions_in(graph(), {places_ + 1}, groups.sorted.dtype()));
    return reduce_groups(rows_at(rows(), groups.order), groups, slice(begins, 0, 0, places_),
                         slice(begins, 0, 1, places_), *how_.combiner,
                         [&](Value key) { return rows_at(begins, key); });
  }

  /// The first row of each group brings the group's total.
  Value join_at_leaders() const {
    const Value key = keys();
    const Groups groups(key);
    const auto begin_of = [&](Value wanted) { return search(groups.sorted, wanted); };
    const Value begin = begin_of(key);
    const Value leads = equals(rows_at(groups.order, begin), positions_in(graph(), {count_}));
    const Value totals =
        reduce_groups(rows_at(rows(), groups.order), groups, begin,
                      where(leads, begin_of(key + 1), 0), *how_.combiner, begin_of);
    return with_updates(from_rows(totals, updates_.shape(), row_in_updates_), leads);
  }

  const Scatter& how_;
  Value base_, updates_;
  std::vector<Value> indices_;
  Shape sources_, targets_;  ///< The shapes of the updates and the base, with 1 along a row.
  std::vector<int> row_in_updates_, row_in_base_;
  std::vector<int> meeting_;  ///< The axes along which updates may go to one place.
  Expr lines_ = 1;            ///< The elements of all other axes, which can run side by side.
  Expr count_, places_, width_ = 1;
};

constexpr int64_t kLeastRemarkedUpdates = 1 << 16;

bool may_meet(const Node& node) {
  const auto* how = node.as<Scatter>();
  return how != nullptr && !how->extents.empty() && !how->distinct && how->map.guard == 1;
}

}  // namespace

GraphPtr parallelize_scatters(const Graph& graph, const Context& context) {
  return replace(graph, may_meet, [&](const Node& old, const std::vector<Value>& operands) {
    const RowScatter rows(*old.as<Scatter>(), operands);
    const Value result = rows.parallel(context.target);
    if (operands[1].count().hint() >= kLeastRemarkedUpdates) {
      if (context.target.is_cuda() && rows.pays_for_determinism())
        context.remark(old, "a scatter orders its updates, so that each run gives the same bits");
      if (!context.target.is_cuda() && !result)
        context.remark(old, "a scatter applies its updates one by one, since they may meet");
    }
    return result ? std::vector{result} : std::vector<Value>();
  });
}

}  // namespace flyback::select

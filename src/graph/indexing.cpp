#include "graph/indexing.h"

#include "base/error.h"
#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/formula.h"

namespace flyback::graph {
namespace {

/// More parts than this are written one after another, rather than chosen between per element.
constexpr size_t kMostSelectedParts = 4;
/// So are parts this large that take much work, since each element would do the work of all.
constexpr int64_t kLeastCostlyPart = 1 << 18;

/// Whether it is a sum of gathers, as a resized image is.
bool blends_gathers(Value value, int steps = 6, bool is_summed = false) {
  const auto* view = value.as<Reindex>();
  if (view != nullptr && !view->extents.empty()) return is_summed;
  return steps > 0 && (view != nullptr || value.as<Map>() != nullptr) &&
         std::ranges::any_of(value.node->operands, [&](Value from) {
           return blends_gathers(from, steps - 1, is_summed || value.is(Op::Add));
         });
}

std::vector<Value> as_index_operands(const std::vector<Value>& indices, const Shape& shape) {
  return mapped(indices, [&](Value index) { return expand(cast(index, DType::I64), shape); });
}

/// An empty tensor can be indexed only at no positions. Their count may come from the data.
void require_no_positions(Graph& graph, Expr count) {
  const std::string message = "cannot index a tensor that has no elements";
  if (count.is_constant()) fail("{}", message);
  graph.require(less(count, 1), message);
}

/// The map with formulas in place of its lookups, if all are formulas that are known to be in
/// range.
std::optional<IndexMap> without_lookups(const IndexMap& map, const std::vector<Value>& indices,
                                        const Shape& extents) {
  Indices formulas;
  for (const int i : sequence(indices.size())) {
    const std::optional<Expr> formula = as_formula(indices[i]);
    if (!formula || within(*formula, extents.at(i)) != 1) return std::nullopt;
    formulas.push_back(*formula);
  }
  if (formulas.empty() || divisions_in(formulas) > kMostDivisions) return std::nullopt;
  const auto resolved = [&](Expr index) {
    return substitute(index, [&](Expr leaf) {
      const bool is_lookup = leaf->kind == symbolic::Kind::Index && leaf->value >= kFirstLookup;
      return is_lookup ? formulas.at(leaf->value - kFirstLookup) : leaf;
    });
  };
  return IndexMap{mapped(map.indices, resolved), resolved(map.guard)};
}

/// The view that `value` is of `source`, if it is one that reads no index and no padding.
const Reindex* plain_view_of(Value source, Value value) {
  const auto* view = value.as<Reindex>();
  const bool is_plain = view != nullptr && view->extents.empty() && view->map.guard == 1;
  return is_plain && value.operand(0) == source ? view : nullptr;
}

/// The same scatter, into what its base is a view of.
Scatter through(const IndexMap& view, Scatter how) {
  how.map.indices =
      mapped(view.indices, [&](Expr index) { return at_indices(index, how.map.indices); });
  return how;
}

/// A write to a view of a buffer, such as one layer of a KV cache, becomes one to the buffer, which
/// can then be made in place. Null for any other.
Value scatter_through_view(Value base, Value updates, const Scatter& how,
                           const std::vector<Value>& indices) {
  if (!indices.empty()) {
    const Value source = base.as<Reindex>() != nullptr ? base.operand(0) : Value();
    if (!source || (source.as<Input>() == nullptr && source.as<Scatter>() == nullptr)) return {};
    const Reindex* view = plain_view_of(source, base);
    if (view == nullptr || source.count() != base.count() ||
        view->map != reshaped(source.shape(), base.shape()).map)
      return {};
    return reshape(scatter(source, updates, through(view->map, how), indices), base.shape());
  }
  if (how.combiner || how.map.guard != 1) return {};
  if (const auto* inner = updates.as<Scatter>()) {
    const Reindex* view = plain_view_of(base, updates.operand(0));
    if (view == nullptr || view->map != how.map) return {};
    const std::vector<Value>& operands = updates.node->operands;
    return scatter(base, operands[1], through(how.map, *inner),
                   {operands.begin() + 2, operands.end()});
  }
  const Value whole = updates.as<Reindex>() != nullptr ? updates.operand(0) : Value();
  const Reindex* view = whole ? plain_view_of(whole, updates) : nullptr;
  const bool is_all = view != nullptr && view->map == how.map && whole.type() == base.type() &&
                      updates.count() == base.count();
  return is_all ? whole : Value();
}

int from_front(int axis, int rank) {
  if (axis < -rank || axis >= rank) fail("a {}-d tensor has no dimension {}", rank, axis);
  return axis < 0 ? axis + rank : axis;
}

}  // namespace

int divisions_in(const Indices& formulas) {
  int count = 0;
  for (const Expr formula : formulas) count += formula->divisions;
  return count;
}

View reshaped(const Shape& from, const Shape& to) {
  const Indices axes = axes_of(to);
  Indices indices(from.size());
  if (element_count(to) == 0) return {to, {indices}};
  // Runs of axes that hold the same elements on both sides are mapped apart, which keeps the
  // formulas small.
  for (auto i = from.begin(), j = to.begin(); i != from.end();) {
    auto i_end = i, j_end = j;
    Expr old_count = *i_end++, new_count = 1;
    while (old_count != new_count && (i_end != from.end() || j_end != to.end())) {
      const bool old_is_short = old_count.hint() < new_count.hint();
      if (j_end == to.end() || (i_end != from.end() && old_is_short)) {
        old_count = old_count * *i_end++;
      } else {
        new_count = new_count * *j_end++;
      }
    }
    const Indices run(axes.begin() + (j - to.begin()), axes.begin() + (j_end - to.begin()));
    const Expr flat = offset_of(run, contiguous_strides({j, j_end}));
    std::ranges::copy(unflatten(flat, {i, i_end}), indices.begin() + (i - from.begin()));
    i = i_end;
    j = j_end;
  }
  return {to, {indices}};
}

View permuted(const Shape& from, const std::vector<int>& order) {
  const Shape shape = mapped(order, [&](int axis) { return from.at(axis); });
  const Indices axes = axes_of(shape);
  Indices indices(from.size());
  for (size_t i = 0; i < order.size(); ++i) indices[order[i]] = axes[i];
  return {shape, {indices}};
}

View expanded(const Shape& from, const Shape& to) {
  if (from.size() > to.size()) fail("cannot broadcast [{}] to [{}]", join(from), join(to));
  const Indices axes = axes_of(to);
  Indices indices(axes.end() - std::ssize(from), axes.end());
  for (size_t i = 0; i < from.size(); ++i) {
    const Expr size = to[to.size() - from.size() + i];
    if (from[i] == size) continue;
    if (from[i] != 1 && from[i].is_constant() && size.is_constant()) {
      fail("cannot broadcast [{}] to [{}]", join(from), join(to));
    }
    // A formula that differs is either equal or 1 when the program runs, and this serves both.
    indices[i] = from[i] == 1 ? 0 : min(indices[i], from[i] - 1);
  }
  return {to, {indices}};
}

View sliced(const Shape& from, int axis, Expr start, Expr length, Expr step) {
  const Shape shape = with_size(from, axis, length);
  Indices indices = axes_of(shape);
  Expr& index = indices[from_front(axis, static_cast<int>(from.size()))];
  index = start + index * step;
  return {shape, {indices}};
}

View selected(const Shape& from, int axis, Expr index) {
  axis = from_front(axis, static_cast<int>(from.size()));
  Shape shape = from;
  shape.erase(shape.begin() + axis);
  Indices indices = axes_of(shape);
  indices.insert(indices.begin() + axis, index);
  return {shape, {indices}};
}

Value reindex(Value source, View view, std::vector<Value> indices, Shape extents, bool clamps) {
  Graph& graph = source.graph();
  auto& [shape, map] = view;
  if (element_count(shape) == 0 || map.guard == 0 || (source.count() == 0 && indices.empty())) {
    return fill(graph, 0, source.dtype(), shape);
  }
  if (source.count() == 0) {
    require_no_positions(graph, element_count(shape));
    return fill(graph, 0, source.dtype(), shape);
  }
  if (indices.empty() && map.guard == 1) {
    if (shape == source.shape() && map.indices == axes_of(shape)) return source;
    if (const auto* filled = source.as<Fill>())
      return fill(graph, filled->number, source.dtype(), shape);
    if (const auto* counted = source.as<Iota>()) {
      return iota(graph, at_indices(counted->formula, map.indices), source.dtype(), shape);
    }
  }
  if (const auto* inner = source.as<Reindex>();
      inner != nullptr && inner->extents.empty() &&
      (divisions_in(inner->map.indices) <= kMostDivisions || divisions_in(map.indices) == 0)) {
    const auto composed = [&](Expr index) { return at_indices(index, view.map.indices); };
    const IndexMap whole{mapped(inner->map.indices, composed),
                         map.guard * composed(inner->map.guard)};
    // A guard decides whether a lookup is checked, so it cannot depend on one.
    if (!whole.guard.uses(~uint64_t{0} << kFirstLookup))
      return reindex(source.operand(0), {shape, whole}, std::move(indices), std::move(extents),
                     clamps);
  }
  indices = as_index_operands(indices, shape);
  if (const std::optional<IndexMap> plain = without_lookups(map, indices, extents))
    return reindex(source, {shape, *plain});
  indices.insert(indices.begin(), source);
  std::vector<Type> results;
  results.push_back({source.dtype(), std::move(shape)});
  return graph.add(Reindex{std::move(map), std::move(extents), clamps}, std::move(indices),
                   std::move(results));
}

Value reindex(Value source, const Shape& shape, const std::function<Indices(Indices)>& index_of) {
  return reindex(source, {shape, {index_of(axes_of(shape))}});
}

Value reindex_padded(Value source, const Shape& shape, const Indices& indices, Number outside) {
  Expr guard = 1;
  for (int axis = 0; axis < source.rank(); ++axis) {
    guard = guard * within(indices.at(axis), source.size(axis));
  }
  const Value inside = reindex(source, {shape, {indices, guard}});
  if (Fill{convert(outside, source.dtype())} == Fill{0} || guard == 1) return inside;
  Graph& graph = source.graph();
  return where(iota(graph, guard, DType::Bool, shape), inside,
               fill(graph, outside, source.dtype()));
}

Value unsqueeze(Value value, int axis) {
  Shape shape = value.shape();
  shape.insert(shape.begin() + from_front(axis, value.rank() + 1), 1);
  return reshape(value, shape);
}

Value move_axis(Value value, int from, int to) {
  std::vector<int> order = sequence(value.rank());
  from = from_front(from, value.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + from_front(to, value.rank()), from);
  return permute(value, order);
}

Value gather(Value source, int axis, Value indices) {
  const Expr extent = source.size(axis);
  const IndexMap map{with_size(axes_of(indices.shape()), axis, lookup(0, extent))};
  return reindex(source, {indices.shape(), map}, {indices}, {extent});
}

Value scatter(Value base, Value updates, Scatter how, std::vector<Value> indices) {
  updates = cast(updates, base.dtype());
  if (updates.count() == 0) return base;
  if (base.count() == 0) {
    require_no_positions(base.graph(), updates.count());
    return base;
  }
  if (const Value direct = scatter_through_view(base, updates, how, indices)) return direct;
  const bool covers =
      indices.empty() && !how.combiner && how.map.guard == 1 && updates.count() == base.count();
  if (covers && (how.map.indices == axes_of(updates.shape()) ||
                 how.map == reshaped(base.shape(), updates.shape()).map))
    return reshape(updates, base.shape());
  if (covers) base = base.graph().add(Empty{}, {}, {base.type()});
  indices = as_index_operands(indices, updates.shape());
  indices.insert(indices.begin(), {base, updates});
  return base.graph().add(std::move(how), std::move(indices), {base.type()});
}

Value scatter_along(Value base, int axis, Value indices, Value updates,
                    std::optional<Combiner> combiner, bool distinct) {
  const Expr extent = base.size(axis);
  const IndexMap map{with_size(axes_of(updates.shape()), axis, lookup(0, extent))};
  return scatter(base, updates, {map, {extent}, combiner, distinct}, {indices});
}

Value concatenate(std::vector<Value> parts, int axis) {
  Graph& graph = parts.at(0).graph();
  axis = from_front(axis, parts.front().rank());
  Expr total = 0;
  for (const Value part : parts) total = total + part.size(axis);
  const Type type{parts.front().dtype(), with_size(parts.front().shape(), axis, total)};
  std::erase_if(parts, [](Value part) { return part.count() == 0; });
  if (parts.empty()) return fill(graph, 0, type.dtype, type.shape);

  const auto is_costly = [](Value part) {
    return part.count().hint() >= kLeastCostlyPart && blends_gathers(part);
  };
  const bool selects = parts.size() <= kMostSelectedParts && std::ranges::none_of(parts, is_costly);
  const Indices axes = axes_of(type.shape);
  Value whole = selects ? Value() : graph.add(Empty{}, {}, {type});
  Expr start = 0;
  for (const Value part : parts) {
    if (selects) {
      const Expr index = axes[axis] - start;
      const IndexMap map{with_size(axes, axis, index), within(index, part.size(axis))};
      const Value placed = reindex(part, {type.shape, map});
      whole = whole
                  ? where(iota(graph, non_negative(index), DType::Bool, type.shape), placed, whole)
                  : placed;
    } else {
      whole = scatter(whole, part, {sliced(type.shape, axis, start, part.size(axis)).map});
    }
    start = start + part.size(axis);
  }
  return whole;
}

Value stage(Value value, int axis, int row_alignment) {
  const Stage how{axis < 0 ? axis + value.rank() : axis, row_alignment};
  if (const auto* held = value.as<Stage>()) {
    if (held->strides(value.type()) == how.strides(value.type())) return value;
    value = value.operand(0);
  }
  return value.graph().add(how, {value}, {value.type()});
}

Value cast_under_view(Value value, DType dtype) {
  const auto* view = value.as<Reindex>();
  if (view == nullptr || !view->extents.empty()) return cast(value, dtype);
  return reindex(cast(value.operand(0), dtype), {value.shape(), view->map});
}

Shape broadcast_shape(std::span<const Value> values) {
  Shape shape;
  for (const Value value : values) {
    if (value.shape().size() > shape.size())
      shape.insert(shape.begin(), value.rank() - shape.size(), 1);
    for (int back = 1; back <= value.rank(); ++back) {
      Expr& size = shape[shape.size() - back];
      const Expr own = value.size(-back);
      if (size == 1 || (size.hint() == 1 && own.hint() != 1)) size = own;
    }
  }
  return shape;
}

Shape with_size(Shape shape, int axis, Expr size) {
  shape.at(from_front(axis, static_cast<int>(shape.size()))) = size;
  return shape;
}

}  // namespace flyback::graph

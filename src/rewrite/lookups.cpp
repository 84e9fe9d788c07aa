#include "rewrite/lookups.h"

#include <cmath>
#include <unordered_set>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/elementwise.h"
#include "graph/indexing.h"
#include "rewrite/dequantized.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// The most nodes that a weight's spelling may have.
constexpr size_t kMostNodes = 200;
constexpr int kEntries = 16;
/// Sorting rows by their experts takes about as long as reading this many weights again.
constexpr double kLeastSavedWeights = 1 << 23;

/// A gather by one index, seen through any view that was taken of its result.
struct Lookup {
  Value source, index;
  Indices indices;
  Expr extent;

  /// What it gives with `position` in place of the index, in a tensor of this shape.
  Value at(Expr position, const Shape& shape) const {
    const auto placed = [&](Expr formula) {
      return at_indices(
          substitute(formula,
                     [&](Expr leaf) { return leaf == lookup(0, extent) ? position : leaf; }),
          axes_of(shape));
    };
    return reindex(source, {shape, {mapped(indices, placed)}});
  }
};

std::optional<Lookup> as_lookup(Value value) {
  const auto* view = value.as<Reindex>();
  if (view == nullptr || view->map.guard != 1 || view->clamps || view->extents.size() > 1)
    return std::nullopt;
  if (!view->extents.empty())
    return Lookup{value.operand(0), value.operand(1), view->map.indices, view->extents[0]};
  std::optional<Lookup> found = as_lookup(value.operand(0));
  if (!found) return found;
  found->index = reindex(found->index, {value.shape(), view->map});
  for (Expr& index : found->indices) index = at_indices(index, view->map.indices);
  return found;
}

bool any_uses(const Indices& formulas, uint64_t variables) {
  return std::ranges::any_of(formulas, [&](Expr formula) { return formula.uses(variables); });
}

/// Whether it may change along any of the axes with these `index_bit`s.
bool varies(Value value, uint64_t axes) {
  if (const auto* counted = value.as<Iota>()) return counted->formula.uses(axes);
  if (const auto* view = value.as<Reindex>(); view != nullptr && view->extents.empty())
    return any_uses(view->map.indices, axes) || view->map.guard.uses(axes);
  return value.as<Fill>() == nullptr && any_uses(axes_of(value.shape()), axes);
}

/// The lookup's index as a vector, if that is all that the lookup takes of `axis`, and it changes
/// along no other.
Value index_along(const Lookup& found, int axis) {
  const uint64_t own = symbolic::index_bit(axis);
  if (varies(found.index, ~own) || any_uses(found.indices, own)) return {};
  return reindex(found.index, {found.index.size(axis)}, [&](const Indices& at) {
    return with_size(Indices(found.index.rank(), 0), axis, at[0]);
  });
}

/// Whether a few elementwise steps and views lead to it from a gather. It adds no node.
bool comes_from_gather(Value value) {
  std::unordered_set<const Node*> seen;
  bool found = false;
  const std::function<void(Value)> visit = [&](Value from) {
    if (seen.size() > kMostNodes || !seen.insert(from.node).second) return;
    const auto* view = from.as<Reindex>();
    found = found || (view != nullptr && !view->extents.empty());
    if (view != nullptr || from.as<Map>() != nullptr)
      std::ranges::for_each(from.node->operands, visit);
  };
  visit(value);
  return found && seen.size() <= kMostNodes;
}

/// The same elementwise steps, on what `change` makes of their inputs. Null if any of those is.
Value with_inputs(Value value, const std::function<Value(Value)>& change) {
  std::unordered_map<const Node*, Value> done;
  const std::function<Value(Value)> changed = [&](Value from) {
    if (!last_step(from)) return change(from);
    if (!done.contains(from.node)) {
      const Value result = redone(from, changed);
      done[from.node] = result;
    }
    return done[from.node];
  };
  return changed(value);
}

/// An index before it was widened, and before negative ones were made to count from the end.
Value bare_index(Value index, const Context& context) {
  const std::optional<Step> step = last_step(index);
  if (step && step->op == Op::Select && range_of(step->operands[0], context).high == 0)
    return bare_index(step->operands[2], context);
  const bool widens = step && step->op == Op::Cast && index.dtype() == DType::I64 &&
                      !is_float(step->operands[0].dtype());
  return widens ? bare_index(step->operands[0], context) : index;
}

/// Of two conditions on the position along one axis, by trying each.
bool implies(Expr first, Expr second, const Shape& shape) {
  const Expr excess = first - second;
  for (const Expr axis : axes_of(shape)) {
    if (excess->indices == 0 || axis->indices != excess->indices) continue;
    return std::ranges::all_of(sequence(axis->high + 1),
                               [&](int at) { return replaced(excess, axis, at)->high <= 0; });
  }
  return excess->high <= 0;
}

/// Works from the codes up. Each value's table is its own step, applied to its operands' tables.
class Tabulator {
 public:
  explicit Tabulator(const Context& context) : context_(context) {}

  std::optional<Tabulated> of(Value value) {
    if (!known_.contains(value.node)) {
      if (known_.size() > kMostNodes || value.node->results.size() != 1) return std::nullopt;
      std::optional<Tabulated> found = of_operands(value);
      if (!found) found = as_codes(value);
      known_[value.node] = found;
    }
    return known_[value.node];
  }

 private:
  std::optional<Tabulated> as_codes(Value value) const {
    if (is_float(value.dtype()) || value.as<Iota>() != nullptr || value.as<Fill>() != nullptr)
      return std::nullopt;
    const ValueRange range = range_of(value, context_);
    const double low = range.low >= 0 && range.high < kEntries ? 0 : range.low;
    if (range.high - low >= kEntries || std::abs(low) > 1 << 16) return std::nullopt;
    const auto first = static_cast<int64_t>(low), last = static_cast<int64_t>(range.high);
    const Expr entry = min(axes_of({kEntries})[0] + first, last);
    return Tabulated{iota(value.graph(), entry, value.dtype(), {kEntries}),
                     cast(value, DType::I32) - first};
  }

  std::optional<Tabulated> of_operands(Value value) {
    if (const auto* view = value.as<Reindex>()) return of_reindex(value, *view);
    if (value.as<Scatter>() != nullptr) return of_halves(value);
    if (value.is(Op::Select) && value.operand(0).as<Iota>() != nullptr) return of_joined(value);
    const auto* step = value.as<Map>();
    if (step == nullptr || value.node->has_effect()) return std::nullopt;
    Value codes;
    std::vector<Value> tables;
    for (const Value operand : value.node->operands) {
      if (const Value one = unbroadcast(operand); one.count() == 1) {
        tables.push_back(expand(reshape(one, {1}), {kEntries}));
        continue;
      }
      const std::optional<Tabulated> own = of(operand);
      if (!own || (codes && own->codes != codes)) return std::nullopt;
      codes = own->codes;
      tables.push_back(own->table);
    }
    if (!codes) return std::nullopt;
    return Tabulated{value.graph().add(*step, tables, {{value.dtype(), {kEntries}}}), codes};
  }

  std::optional<Tabulated> of_reindex(Value value, const Reindex& view) {
    if (view.map.guard != 1) return std::nullopt;
    // A lookup by codes in a vector, which none of them may leave.
    if (view.extents.size() == 1 &&
        !any_uses(view.map.indices, symbolic::index_bit(kFirstLookup) - 1)) {
      const ValueRange range = range_of(value.operand(1), context_);
      const std::optional<Tabulated> index = of(value.operand(1));
      if (!index || range.low < 0 || range.high >= static_cast<double>(view.extents[0]->low))
        return std::nullopt;
      const Value bare = bare_index(index->table, context_);
      const Expr entry = axes_of({kEntries})[0];
      if (bare.as<Iota>() != nullptr && bare.as<Iota>()->formula == entry) {
        const Lookup found{value.operand(0), bare, view.map.indices, view.extents[0]};
        return Tabulated{found.at(entry, {kEntries}), index->codes};
      }
      const Value inside = clamp(index->table, 0, view.extents[0]->low - 1);
      return Tabulated{reindex(value.operand(0), {{kEntries}, view.map}, {inside}, view.extents),
                       index->codes};
    }
    std::optional<Tabulated> found = of(value.operand(0));
    if (found) found->codes = moved_alike(value, found->codes);
    return found;
  }

  /// A concatenation, which chooses by position between parts that are padded where it does not.
  std::optional<Tabulated> of_joined(Value value) {
    const Expr chooses_first = value.operand(0).as<Iota>()->formula;
    const auto part = [&](Value padded, Expr is_chosen) {
      const auto* view = padded.as<Reindex>();
      if (view == nullptr || view->map.guard == 1) return of(padded);
      std::optional<Tabulated> found = of(padded.operand(0));
      if (!found || !implies(is_chosen, view->map.guard, value.shape()))
        return std::optional<Tabulated>();
      found->codes = moved_alike(padded, found->codes);
      return found;
    };
    const auto first = part(value.operand(1), chooses_first),
               second = part(value.operand(2), 1 - chooses_first);
    if (!first || !second || first->table != second->table) return std::nullopt;
    return Tabulated{first->table, where(value.operand(0), first->codes, second->codes)};
  }

  /// Two halves that are written over all of a tensor, such as its even and its odd columns.
  std::optional<Tabulated> of_halves(Value value) {
    const std::array writes = {value.operand(0), value};
    const auto is_half_written = [&](Value write) {
      const auto* how = write.as<Scatter>();
      return how != nullptr && !how->combiner && how->extents.empty() && how->map.guard == 1 &&
             write.operand(1).count() * 2 == value.count();
    };
    if (!std::ranges::all_of(writes, is_half_written)) return std::nullopt;
    const auto offsets = mapped(writes, [&](Value write) {
      return offset_of(write.as<Scatter>()->map.indices, contiguous_strides(value.shape()));
    });
    const Expr distance = offsets[1] - offsets[0];
    if (!distance.is_constant() || distance == 0 ||
        !(offsets[0] / std::abs(distance->value) % 2).is_constant())
      return std::nullopt;
    const auto first = of(writes[0].operand(1)), second = of(writes[1].operand(1));
    if (!first || !second || first->table != second->table) return std::nullopt;
    Value codes = fill(value.graph(), 0, DType::I32, value.shape());
    codes = scatter(codes, first->codes, *writes[0].as<Scatter>());
    return Tabulated{first->table, scatter(codes, second->codes, *writes[1].as<Scatter>())};
  }

  static Value moved_alike(Value moved, Value source) {
    const Reindex& view = *moved.as<Reindex>();
    const std::vector<Value>& operands = moved.node->operands;
    return reindex(source, {moved.shape(), view.map}, {operands.begin() + 1, operands.end()},
                   view.extents, view.clamps);
  }

  const Context& context_;
  std::unordered_map<const Node*, std::optional<Tabulated>> known_;
};

}  // namespace

std::optional<Tabulated> as_tabulated(Value value, const Context& context) {
  return value.is_constant() ? Tabulator(context).of(value) : std::nullopt;
}

std::optional<Regrouped> regrouped(Value weight, const Context& context) {
  if (!weight.is_constant() || !context.range_of || !comes_from_gather(weight)) return std::nullopt;
  const Expr k = weight.size(2);
  const auto group_index_of = [&](Value input) {
    const std::optional<Lookup> found = as_lookup(input);
    const Value index = found ? index_along(*found, 2) : Value();
    const Value bare = index ? bare_index(index, context) : Value();
    return bare && bare.as<Input>() != nullptr ? bare : Value();
  };
  Value group_index;
  ValueRange range{};
  with_inputs(weight, [&](Value input) {
    const Value index = group_index_of(input);
    if (!index || group_index) return input;
    range = context.range_of(weight.graph().signature.parameters[index.as<Input>()->parameter]);
    if (range.is_balanced && range.low == 0 && range.high + 1 < static_cast<double>(k->value))
      group_index = index;
    return input;
  });
  if (!group_index) return std::nullopt;

  const int64_t groups = static_cast<int64_t>(range.high) + 1;
  const Value order = range.is_ascending ? Value() : sorting_order(group_index);
  const Value moved = with_inputs(weight, [&](Value input) {
    if (group_index_of(input) == group_index) {
      const Lookup found = as_lookup(input).value();
      if (found.extent->low < groups) return Value();
      return found.at(axes_of(weight.shape())[2] / (k / groups), weight.shape());
    }
    return order && varies(input, symbolic::index_bit(2))
               ? gather(input, 2, expand(order, weight.shape()))
               : input;
  });
  return moved ? std::optional(Regrouped{moved, order}) : std::nullopt;
}

std::optional<Picked> as_picked(Value matrices) {
  if (!comes_from_gather(matrices)) return std::nullopt;
  const auto ids_of = [](Value input) {
    const std::optional<Lookup> found = as_lookup(input);
    return found ? index_along(*found, 0) : Value();
  };
  Value ids;
  Expr count = 0;
  with_inputs(matrices, [&](Value input) {
    if (!ids && (ids = ids_of(input))) count = as_lookup(input).value().extent;
    return input;
  });
  if (!ids || count->low < 2) return std::nullopt;
  const Shape shape = with_size(matrices.shape(), 0, count);
  const Value all = with_inputs(matrices, [&](Value input) {
    if (ids_of(input) == ids) {
      const Lookup found = as_lookup(input).value();
      return found.extent == count ? found.at(axes_of(shape)[0], shape) : Value();
    }
    return varies(input, symbolic::index_bit(0)) ? Value() : expand(slice(input, 0, 0, 1), shape);
  });
  return all ? std::optional(Picked{all, ids}) : std::nullopt;
}

Value pick(Value all, Value ids) {
  const Shape shape = with_size(all.shape(), 0, ids.size(0));
  return gather(all, 0, reindex(stage(ids), {shape, {{axes_of(shape)[0]}}}));
}

bool is_worth_sorting(int64_t rows, Value all) {
  const auto picks = static_cast<double>(rows), matrices = static_cast<double>(all.size(0).hint());
  const double repeats = picks - matrices * (1 - std::pow(1 - 1 / matrices, picks));
  return repeats * static_cast<double>((all.size(1) * all.size(2)).hint()) >= kLeastSavedWeights;
}

Value sorting_order(Value keys) {
  const Shape row = {1, keys.size(0)};
  const Value sorted = keys.graph().add(Sort{.descending = false}, {reshape(keys, row)},
                                        {{keys.dtype(), row}, {DType::I64, row}});
  return flattened({sorted.node, 1});
}

}  // namespace flyback::rewrite

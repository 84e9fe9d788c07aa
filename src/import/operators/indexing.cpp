// Reading and writing at positions that tensors give.
#include <cmath>

#include "base/error.h"
#include "base/util.h"
#include "graph/ordering.h"
#include "graph/reducing.h"
#include "import/operators.h"
#include "import/operators/counting.h"

namespace flyback::import {

using namespace graph;

namespace {

Value at_least_1d(Value x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

/// Whether all its elements are positions that a sort gave.
bool is_from_sort(Value index) {
  while (index.as<Reindex>() != nullptr) index = index.operand(0);
  return index.as<Sort>() != nullptr && index.result == 1;
}

/// Python's indices, which count from the end when negative.
Value wrapped(Value index, Expr size) {
  index = cast(index, DType::I64);
  if (is_from_sort(index)) return index;
  return where(index < 0, index + iota(index.graph(), size, DType::I64), index);
}

bool is_mask(Value index) { return index && index.dtype() <= DType::U8; }

/// What `x[indices]` addresses: the shape of the selection, and its place in `x`.
struct Selection {
  Shape shape;
  IndexMap map;
  std::vector<Value> indices;
  Shape extents;
};

Selection select_by(const Call& c, const Shape& from) {
  std::vector<Value> per_axis;
  for (const Value index : c.tensors("indices")) {
    if (!is_mask(index)) {
      per_axis.push_back(index ? wrapped(index, from.at(per_axis.size())) : index);
      continue;
    }
    if (index.rank() == 0) unsupported("a 0-d mask is not supported");
    for (const Value coordinate : coordinates(true_positions(c, index), index.shape()))
      per_axis.push_back(coordinate);
  }
  per_axis.resize(from.size());
  Selection s;
  std::vector<int> indexed;
  for (const int axis : sequence(from.size())) {
    if (per_axis[axis]) {
      indexed.push_back(axis);
      s.indices.push_back(per_axis[axis]);
      s.extents.push_back(from[axis]);
    } else {
      s.shape.push_back(from[axis]);
    }
  }
  // The indices' own axes stay where the indexed ones were if those are adjacent, else go first.
  const Shape block = broadcast_shape(s.indices);
  const bool adjacent =
      !indexed.empty() && indexed.back() - indexed.front() + 1 == std::ssize(indexed);
  const int start = adjacent ? indexed.front() : 0;
  s.shape.insert(s.shape.begin() + start, block.begin(), block.end());
  Indices others = axes_of(s.shape);
  others.erase(others.begin() + start, others.begin() + start + std::ssize(block));
  auto other = others.begin();
  int looked_up = 0;
  s.map.indices = mapped(sequence(from.size()), [&](int axis) {
    return per_axis[axis] ? lookup(looked_up++, from[axis]) : *other++;
  });
  for (Value& index : s.indices) {
    for (size_t i = start + block.size(); i < s.shape.size(); ++i) index = unsqueeze(index, -1);
  }
  return s;
}

/// `x[mask] = values`, where the mask covers the axes from `first`. The host need not count: the
/// n-th true position reads the n-th row of the values.
Value put_under_mask(const Call& c, Value x, int first, Value mask, Value values) {
  mask = cast(mask, DType::Bool);
  const int after = x.rank() - first - mask.rank();
  require_axes(x.shape(), first + mask.rank());
  while (values.rank() < first + 1 + after) values = unsqueeze(values, 0);
  const Expr rows = values.size(first);
  if (rows == 0 || x.count() == 0) {
    c.context.require(~mask);
    return x;
  }
  Indices at = axes_of(x.shape());
  at.erase(at.begin() + first + 1, at.end() - after);
  for (const int axis : sequence(at.size())) at[axis] = values.size(axis) == 1 ? 0 : at[axis];
  const auto spread = [&](Value per_position) {
    return reindex(reshape(per_position, mask.shape()), x.shape(), [&](const Indices& all) {
      return Indices(all.begin() + first, all.end() - after);
    });
  };
  Value chosen = spread(mask), placed;
  if (rows == 1) {
    placed = reindex(values, {x.shape(), {at}});
  } else {
    const Ranks ranks = rank_true(flattened(mask));
    const Value given = c.formula(rows);
    c.context.require(equals(cast(ranks.total, DType::I64), given) | equals(given, 1));
    chosen = spread(ranks.mask);
    placed = reindex(values, {x.shape(), {with_size(at, first, lookup(0, rows)), less(0, rows)}},
                     {where(chosen, spread(ranks.before), 0)}, {rows}, true);
  }
  return where(chosen, c.flag("accumulate") ? x + placed : placed, x);
}

Value index_put(const Call& c) {
  const Value x = c.self();
  Value values = cast(c.tensor("values"), x.dtype());
  const std::vector<Value> indices = c.tensors("indices");
  const auto first = std::ranges::find_if(indices, [](Value index) { return index != Value(); });
  if (std::ranges::count(indices, Value()) + 1 == std::ssize(indices) && is_mask(*first) &&
      first->rank() > 0) {
    while (values.rank() > x.rank() - first->rank() + 1) values = select(values, 0, 0);
    return put_under_mask(c, x, static_cast<int>(first - indices.begin()), *first, values);
  }
  if (indices.size() == 1 && is_mask(indices[0]) && values.count() == 1 && !c.flag("accumulate"))
    return where(cast(indices[0], DType::Bool), reshape(values, {}), x);  // The mask is 0-d.
  const Selection s = select_by(c, x.shape());
  while (values.rank() > std::ssize(s.shape)) values = select(values, 0, 0);
  const std::optional<Combiner> combiner =
      c.flag("accumulate") ? std::optional(Combiner::Sum) : std::nullopt;
  return scatter(x, expand(values, s.shape), {s.map, s.extents, combiner}, s.indices);
}

/// A 1-d index as one for every position of `shape`.
Value spread_along(Value index, int axis, const Shape& shape) {
  return expand(reshape(index, with_size(Shape(shape.size(), 1), axis, index.count())), shape);
}

/// Scatters along an axis, and joins as `reduce` says: by its name in `scatter` or
/// `scatter_reduce`.
Value scatter_reduce(const Call& c, Value index, Value updates, const std::string& reduce) {
  static const std::map<std::string, Combiner> combiners = {
      {"add", Combiner::Sum},          {"sum", Combiner::Sum},      {"mean", Combiner::Sum},
      {"multiply", Combiner::Product}, {"prod", Combiner::Product}, {"amin", Combiner::Min},
      {"amax", Combiner::Max}};
  Value x = at_least_1d(c.self());
  const int axis = c.axis("dim", x.rank());
  if (reduce.empty()) return scatter_along(x, axis, index, updates);
  if (!combiners.contains(reduce)) unsupported("the reduction '{}' is not supported", reduce);
  const Combiner combiner = combiners.at(reduce);
  const auto everywhere = [&](Number number) {
    return c.constant(number, x.dtype(), index.shape());
  };
  const bool with_self = c.flag("include_self", true);
  if (!with_self) x = scatter_along(x, axis, index, everywhere(neutral(combiner, x.dtype())));
  x = scatter_along(x, axis, index, updates, combiner);
  if (reduce != "mean") return x;
  const Value counts = scatter_along(c.constant(int64_t{with_self}, x.dtype(), x.shape()), axis,
                                     index, everywhere(1), combiner);
  return map(is_float(x.dtype()) ? Op::Div : Op::FloorDiv, {x, maximum(counts, 1)});
}

Value scatter_elements(const Call& c, const std::string& reduce) {
  const Value index = at_least_1d(c.tensor("index"));
  if (index.count() == 0) return c.self();
  const Value updates = c.has("src") ? reindex(at_least_1d(c.tensor("src")),
                                               {index.shape(), {axes_of(index.shape())}})
                                     : expand(c.operand("value", c.dtype()), index.shape());
  return scatter_reduce(c, index, updates, reduce);
}

Value scatter_slices(const Call& c, Value index, Value updates, const std::string& reduce) {
  const Shape& from = at_least_1d(c.self()).shape();
  const int axis = c.axis("dim", static_cast<int>(from.size()));
  const Shape shape = with_size(from, axis, index.count());
  return scatter_reduce(c, spread_along(index, axis, shape), expand(updates, shape), reduce);
}

Value embedding(Value table, Value indices) {
  Shape shape = indices.shape();
  shape.push_back(table.size(1));
  const IndexMap row{{lookup(0, table.size(0)), axes_of(shape).back()}};
  return reindex(table, {shape, row}, {unsqueeze(indices, -1)}, {table.size(0)});
}

/// Shortens the rows that the indices name.
Value embedding_renorm(const Call& c) {
  const Value table = widen(c.self()), size = norm(table, c.real("norm_type"));
  const Value rows = wrapped(flattened(cast(c.tensor("indices"), DType::I64)), table.size(0));
  const Value is_named = scatter_along(c.constant(0, DType::Bool, {table.size(0)}), 0, rows,
                                       c.constant(1, DType::Bool, rows.shape()));
  const Value most = c.operand("max_norm", table.dtype());
  return table * where(unsqueeze(is_named, 1) & (size > most), most / (size + 1e-7), 1);
}

Value embedding_bag(const Call& c) {
  constexpr int kMean = 1, kMax = 2;
  const Value indices = cast(c.tensor("indices"), DType::I64),
              offsets = cast(c.tensor("offsets"), DType::I64);
  if (indices.rank() != 1) unsupported("its indices must be 1-d");
  const Expr bags = c.shape().at(0), n = indices.count();
  const Value starts = slice(offsets, 0, 0, bags);
  const Value ends =
      minimum(reindex_padded(offsets, {bags}, {axes_of({bags})[0] + 1}, symbolic::kUnbounded),
              c.formula(n));
  c.context.require(equals(reindex_padded(offsets, {1}, {0}), 0) & (offsets <= c.formula(n)));
  // The public overload counts a negative one from the end. To the others it means none.
  Expr padding = c.size("padding_idx", -1);
  if (c.overload == "padding_idx" && c.has("padding_idx")) padding = padding % c.self().size(0);
  const int64_t mode = c.integer("mode", 0);
  const Combiner combiner = mode == kMax ? Combiner::Max : Combiner::Sum;
  Value rows = widen(embedding(c.self(), indices)), count = unsqueeze(ends - starts, 1);
  if (c.has("per_sample_weights")) rows = rows * unsqueeze(c.tensor("per_sample_weights"), 1);
  if (padding->high >= 0) {
    const Value counts = unsqueeze(~equals(indices, c.formula(padding)), 1);
    rows = where(counts, rows, c.constant(neutral(combiner, rows.dtype()), rows.dtype()));
    count = reduce_segments(cast(counts, DType::I64), starts, ends, Combiner::Sum);
  }
  const Value joined = reduce_segments(rows, starts, ends, combiner);
  if (mode == kMax) return where(count > 0, joined, 0);
  return mode == kMean ? joined / cast(maximum(count, 1), joined.dtype()) : joined;
}

}  // namespace

void add_indexing(Operators& ops) {
  ops.add("index _unsafe_index", [](Call& c) {
    const Selection s = select_by(c, c.self().shape());
    return reindex(c.self(), {s.shape, s.map}, s.indices, s.extents);
  });
  ops.add("index_put _unsafe_index_put", index_put);
  ops.add("embedding", [](Call& c) { return embedding(c.self(), c.tensor("indices")); });
  ops.add("embedding_renorm", embedding_renorm);
  ops.add("embedding_bag _embedding_bag _embedding_bag_forward_only", embedding_bag);
  ops.add("gather", [](Call& c) {
    if (c.tensor("index").count() == 0) return c.constant(0, c.dtype());
    return gather(at_least_1d(c.self()), c.axis("dim", c.self().rank()),
                  at_least_1d(c.tensor("index")));
  });
  ops.add("index_select", [](Call& c) {
    const Value x = at_least_1d(c.self()), index = c.tensor("index");
    const int axis = c.axis("dim", x.rank());
    return gather(x, axis, spread_along(index, axis, with_size(x.shape(), axis, index.count())));
  });
  ops.add("take", [](Call& c) {
    return reshape(
        gather(flattened(c.self()), 0, wrapped(flattened(c.tensor("index")), c.self().count())),
        c.shape());
  });
  ops.add("take_along_dim", [](Call& c) {
    const Value x = c.has("dim") ? c.self() : flattened(c.self());
    const int axis = c.axis("dim", x.rank(), 0);
    const Value index =
        wrapped(c.has("dim") ? c.tensor("indices") : flattened(c.tensor("indices")), x.size(axis));
    return gather(expand(x, with_size(c.shape(), axis, x.size(axis))), axis,
                  expand(index, c.shape()));
  });
  ops.add("put", [](Call& c) {
    const Value x = flattened(c.self()), index = wrapped(flattened(c.tensor("index")), x.count());
    const std::optional<Combiner> combiner =
        c.flag("accumulate") ? std::optional(Combiner::Sum) : std::nullopt;
    return reshape(scatter_along(x, 0, index, flattened(c.tensor("source")), combiner), c.shape());
  });

  ops.add("scatter scatter_reduce", [](Call& c) { return scatter_elements(c, c.word("reduce")); });
  ops.add("scatter_add", [](Call& c) { return scatter_elements(c, "sum"); });
  ops.add("index_copy index_reduce", [](Call& c) {
    return scatter_slices(c, c.tensor("index"), c.tensor("source"), c.word("reduce"));
  });
  ops.add("index_add", [](Call& c) {
    return scatter_slices(c, c.tensor("index"),
                          c.tensor("source") * c.operand("alpha", c.dtype(), 1), "sum");
  });
  ops.add("index_fill", [](Call& c) {
    const Expr size = at_least_1d(c.self()).size(c.axis("dim", c.self().rank()));
    return scatter_slices(c, wrapped(c.tensor("index"), size), c.operand("value", c.dtype()), "");
  });

  ops.add("masked_scatter", [](Call& c) {
    const Value mask = flattened(expand(c.tensor("mask"), c.shape())),
                source = flattened(c.tensor("source"));
    const Ranks ranks = rank_true(mask);
    const Expr count = source.count();
    if (count->low == 0) c.context.require(~mask | c.formula(less(0, count), DType::Bool));
    const Value taken = reindex(source, {mask.shape(), {{lookup(0, count)}, less(0, count)}},
                                {where(ranks.mask, ranks.before, 0)}, {count});
    return reshape(where(ranks.mask, taken, flattened(expand(c.self(), c.shape()))), c.shape());
  });
}

}  // namespace flyback::import

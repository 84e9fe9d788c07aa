// Reductions, scans and sorting.
#include <cmath>

#include "base/error.h"
#include "base/limits.h"
#include "base/util.h"
#include "graph/ordering.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

/// The input, with the axes to reduce merged into the last.
Value rows_of(const Call& c, Value x) { return merge_last(x, c.axes("dim", x.rank())); }
Value rows_of(const Call& c) { return rows_of(c, c.self()); }
/// As `rows_of`, after the cast that a `dtype` argument or an integer input implies.
Value rows_as_result(const Call& c) { return rows_of(c, cast(c.self(), c.dtype())); }
Value without_nans(Value x) { return where(is_nan(x), 0, x); }

/// For reductions that have no result for no elements.
Value nonempty(const Call& c, Value rows) {
  c.context.require(less(0, rows.size(-1)), "it cannot reduce a dimension of size 0");
  return rows;
}

/// Applies `function` along one axis, which stays in its place.
Value along(Value x, int axis, const std::function<Value(Value)>& function) {
  return x.rank() == 0 ? function(reshape(x, {1}))
                       : move_axis(function(move_axis(x, axis, -1)), -1, axis);
}

/// Gives the values, unless only one result is wanted, and then the indices.
void give_found(Call& c, int64_t default_axis, const std::function<Found(Value)>& find) {
  const int axis = c.axis("dim", c.self().rank(), default_axis);
  if (c.expected().size() == 2)
    c.give(along(c.self(), axis, [&](Value x) { return find(x).values; }));
  c.give(along(c.self(), axis, [&](Value x) { return find(x).indices; }));
}

void extreme(Call& c, Combiner plain, Combiner with_index) {
  if (c.has("other"))
    return Operators::all().run(plain == Combiner::Max ? "maximum" : "minimum", c);
  if (c.expected().size() == 1) return c.give(reduce(nonempty(c, rows_of(c)), plain));
  give_found(c, 0, [&](Value x) { return find_extreme(nonempty(c, x), with_index); });
}

Value truth(const Call& c, Combiner combiner) {
  const Value x = cast(c.self(), DType::Bool);
  const bool no_axes = c["dim"].as<Arguments>() != nullptr && c.sizes("dim").empty();
  return no_axes ? x : reduce(rows_of(c, x), combiner);
}

void spread(Call& c, bool root) {
  const Value x = widen(rows_of(c));
  const auto [centre, squared_deviations] = moments(x);
  const Value correction = c.operand("correction", x.dtype(), c.flag("unbiased", true) ? 1 : 0);
  const Value variance =
      squared_deviations / maximum(c.formula(x.size(-1), x.dtype()) - correction, 0);
  c.give(root ? sqrt(variance) : variance);
  c.give(centre);
}

Value log_sum_exp(Value x) {
  x = widen(x);
  const Value peak = reduce(x, Combiner::Max), shift = where(equals(abs(peak), INFINITY), 0, peak);
  return log(sum(exp(x - shift))) + shift;
}

Value running(const Call& c, Combiner combiner) {
  return along(cast(c.self(), c.dtype()), c.axis("dim", c.self().rank()),
               [&](Value x) { return scan(x, combiner); });
}

/// The areas of the trapezoids along the last axis.
Value trapezoids(const Call& c, int axis) {
  const auto join = [](Value x, Op op) {
    const Expr count = max(x.size(-1) - 1, 0);
    return map(op, {slice(x, -1, 1, count), slice(x, -1, 0, count)});
  };
  const Value y = widen(cast(c.self(), c.dtype()));
  const Value heights = join(move_axis(y, axis, -1), Op::Add) / 2;
  if (!c.has("x")) return heights * c.operand("dx", y.dtype(), 1);
  Value x = cast(c.tensor("x"), y.dtype());
  if (x.rank() == 1) return heights * join(x, Op::Sub);
  while (x.rank() < y.rank()) x = unsqueeze(x, 0);
  return heights * join(move_axis(x, axis - y.rank(), -1), Op::Sub);
}

Found running_extreme(Value x, Combiner combiner) {
  const Value best = scan(x, combiner);
  const Value at = iota(x.graph(), axes_of(x.shape()).back(), DType::I64, x.shape());
  return {best, scan(where(equals(x, best) | is_nan(x), at, 0), Combiner::Max)};
}

Found element_at(Found sorted, Value rank) {
  return {gather(sorted.values, -1, rank), gather(sorted.indices, -1, rank)};
}

/// The lower median. Unless NaNs are skipped, the first of them is the answer.
Found median(Value x, bool skips_nans) {
  const Value numbers = sum(cast(~is_nan(x), DType::I64)),
              all = iota(x.graph(), x.size(-1), DType::I64);
  const Value middle = maximum(numbers - 1, 0) >> 1;
  return element_at(sort(x, false), skips_nans ? middle : where(numbers < all, numbers, middle));
}

void give_median(Call& c, bool skips_nans) {
  if (c.has("dim"))
    return give_found(c, 0, [&](Value x) { return median(nonempty(c, x), skips_nans); });
  if (c.self().count() == 0) return c.give(c.constant(NAN, c.dtype()));
  // One NaN stands in for a tensor that turns out to be empty.
  const Value all = rows_of(c);
  const Shape shape = {max(all.size(0), 1)};
  c.give(median(reindex_padded(all, shape, axes_of(shape), NAN), skips_nans).values);
}

Value difference(const Call& c) {
  const int axis = c.axis("dim", c.self().rank(), -1);
  if (c.integer("n", 1) > limits::kRecurrentSteps)
    unsupported("it has more steps than the limit of {}", limits::kRecurrentSteps);
  if (c.integer("n", 1) == 0) return c.self();
  std::vector<Value> parts = {c.optional_tensor("prepend"), c.self(), c.optional_tensor("append")};
  std::erase(parts, Value());
  Value x = concatenate(mapped(parts, [&](Value part) { return cast(part, c.dtype()); }), axis);
  for (int64_t left = c.integer("n", 1); left > 0; --left) {
    const Expr length = max(x.size(axis) - 1, 0);
    x = map(x.dtype() == DType::Bool ? Op::Xor : Op::Sub,
            {slice(x, axis, 1, length), slice(x, axis, 0, length)});
  }
  return x;
}

Value insertion_points(const Call& c, Value sorted, const Argument& values) {
  if (c.has("sorter")) sorted = gather(sorted, -1, c.tensor("sorter"));
  const DType dtype = c.common_dtype({&c.at(0), &c.at(1)});
  require_axes(sorted.shape(), 1);
  return search(cast(sorted, dtype), cast(c.operand(values, dtype), dtype),
                c.flag("right") || c.word("side") == "right");
}

Value is_among(Value elements, Value tests) {
  constexpr int64_t kFewTests = 64;
  if (tests.count()->high <= kFewTests)
    return reduce(equals(unsqueeze(elements, -1), tests), Combiner::Max);
  // A NaN equals nothing, but would mislead the search.
  const Value sorted = sort(tests, false).values;
  const Value listed = is_float(sorted.dtype()) ? where(is_nan(sorted), INFINITY, sorted) : sorted;
  return equals(rows_at(sorted, search(listed, elements)), elements) &
         iota(tests.graph(), less(0, tests.count()), DType::Bool);
}

}  // namespace

void add_reductions(Operators& ops) {
  ops.add("sum", [](Call& c) { return sum(rows_as_result(c)); });
  ops.add("prims.sum", [](Call& c) {
    return sum(merge_last(
        c.self(), c.sizes("dims").empty() ? std::vector<int>() : c.axes("dims", c.self().rank())));
  });
  ops.add("nansum",
          [](Call& c) { return sum(rows_of(c, cast(without_nans(c.self()), c.dtype()))); });
  ops.add("prod", [](Call& c) { return reduce(rows_as_result(c), Combiner::Product); });
  ops.add("mean", [](Call& c) { return mean(rows_as_result(c)); });
  ops.add("nanmean", [](Call& c) {
    const Value x = widen(rows_as_result(c));
    return sum(without_nans(x)) / sum(cast(~is_nan(x), x.dtype()));
  });
  ops.define("sum_to_size", [](Call& c) {
    if (c.self().rank() > 0 && c.self().type() == Type{c.dtype(), c.shape()})
      return c.give_argument(c.self_tensor());
    const Value x = cast(c.self(), c.dtype());
    const int dropped = x.rank() - static_cast<int>(c.shape().size());
    std::vector<int> axes = sequence(x.rank());
    std::erase_if(axes,
                  [&](int axis) { return axis >= dropped && c.shape().at(axis - dropped) != 1; });
    c.give(sum(merge_last(x, axes)));
  });
  ops.add("trace", [](Call& c) {
    const Value x = cast(c.self(), c.dtype());
    return sum(
        reindex(x, {min(x.size(0), x.size(1))}, [](Indices at) { return Indices{at[0], at[0]}; }));
  });
  ops.add("count_nonzero",
          [](Call& c) { return sum(rows_of(c, cast(~equals(c.self(), 0), DType::I64))); });
  ops.add("amax", [](Call& c) { return reduce(nonempty(c, rows_of(c)), Combiner::Max); });
  ops.add("amin", [](Call& c) { return reduce(nonempty(c, rows_of(c)), Combiner::Min); });
  ops.define("aminmax", [](Call& c) {
    c.give(reduce(nonempty(c, rows_of(c)), Combiner::Min));
    c.give(reduce(rows_of(c), Combiner::Max));
  });
  ops.define("max", [](Call& c) { extreme(c, Combiner::Max, Combiner::ArgMax); });
  ops.define("min", [](Call& c) { extreme(c, Combiner::Min, Combiner::ArgMin); });
  ops.add("argmax",
          [](Call& c) { return find_extreme(nonempty(c, rows_of(c)), Combiner::ArgMax).indices; });
  ops.add("argmin",
          [](Call& c) { return find_extreme(nonempty(c, rows_of(c)), Combiner::ArgMin).indices; });
  ops.add("any", [](Call& c) { return truth(c, Combiner::Max); });
  ops.add("all", [](Call& c) { return truth(c, Combiner::Min); });
  ops.define("var var_mean", [](Call& c) { spread(c, false); });
  ops.define("std std_mean", [](Call& c) { spread(c, true); });
  ops.add("logsumexp special_logsumexp", [](Call& c) { return log_sum_exp(rows_as_result(c)); });

  const auto per_row = [&](const char* names, auto function) {
    ops.add(names, [=](Call& c) {
      return along(widen(cast(c.self(), c.dtype())), c.axis("dim", c.self().rank()), function);
    });
  };
  per_row("softmax _softmax special_softmax", softmax);
  per_row("_safe_softmax", [](Value x) {
    return where(equals(reduce(x, Combiner::Max), -INFINITY), 0, softmax(x));
  });
  per_row("log_softmax _log_softmax special_log_softmax", [](Value x) {
    const Value shifted = x - reduce(x, Combiner::Max);
    return shifted - log(sum(exp(shifted)));
  });
  per_row("logcumsumexp _logcumsumexp", [](Value x) { return scan(x, Combiner::LogSumExp); });

  ops.add("cumsum", [](Call& c) { return running(c, Combiner::Sum); });
  ops.add("cumprod", [](Call& c) { return running(c, Combiner::Product); });
  ops.define("cummax", [](Call& c) {
    give_found(c, 0, [](Value x) { return running_extreme(x, Combiner::Max); });
  });
  ops.define("cummin", [](Call& c) {
    give_found(c, 0, [](Value x) { return running_extreme(x, Combiner::Min); });
  });
  ops.add("diff", difference);
  ops.add("trapezoid trapz",
          [](Call& c) { return sum(trapezoids(c, c.axis("dim", c.self().rank(), -1))); });
  ops.add("cumulative_trapezoid", [](Call& c) {
    const int axis = c.axis("dim", c.self().rank(), -1);
    return move_axis(scan(trapezoids(c, axis), Combiner::Sum), -1, axis - c.self().rank());
  });

  ops.define("sort argsort", [](Call& c) {
    give_found(c, -1, [&](Value x) { return sort(x, c.flag("descending")); });
  });
  ops.add("msort", [](Call& c) {
    return along(c.self(), 0, [](Value x) { return sort(x, false).values; });
  });
  ops.define("topk", [](Call& c) {
    give_found(c, -1, [&](Value x) {
      c.context.require(within(c.size("k"), x.size(-1) + 1), "k is out of range");
      return top(x, c.size("k"), c.flag("largest", true));
    });
  });
  ops.define("kthvalue", [](Call& c) {
    give_found(c, -1, [&](Value x) {
      c.context.require(within(c.size("k") - 1, x.size(-1)), "k is out of range");
      return element_at(sort(x, false),
                        c.formula(c.size("k") - 1, DType::I64, with_size(x.shape(), -1, 1)));
    });
  });
  ops.define("median", [](Call& c) { give_median(c, false); });
  ops.define("nanmedian", [](Call& c) { give_median(c, true); });
  ops.add("searchsorted", [](Call& c) { return insertion_points(c, c.self(), c.at(1)); });
  ops.add("bucketize",
          [](Call& c) { return insertion_points(c, c.tensor("boundaries"), c.at(0)); });
  ops.add("isin", [](Call& c) {
    const DType dtype = c.common_dtype({&c.at(0), &c.at(1)});
    const Value tests = cast(c.operand(c.at(1), dtype), dtype);
    const Value found = is_among(cast(c.operand(c.at(0), dtype), dtype), flattened(tests));
    return c.flag("invert") ? ~found : found;
  });
}

}  // namespace flyback::import

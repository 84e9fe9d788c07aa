// Random operators. Each element is a pure function of the call's seed and its position.
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/util.h"
#include "graph/ordering.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

/// In [0, 1), in the dtype that arithmetic on `dtype` uses.
Value uniform(const Call& c, DType dtype, const Shape& shape) {
  const Value counter =
      c.formula(offset_of(axes_of(shape), contiguous_strides(shape)), DType::I64, shape);
  return map(Op::Random, {c.context.random_key(), counter},
             dtype == DType::F64 ? dtype : DType::F32);
}
Value uniform(const Call& c) { return uniform(c, c.dtype(), c.shape()); }

/// In (0, 1), which is safe under a logarithm.
Value open_uniform(const Call& c, const Shape& shape) {
  return maximum(uniform(c, c.dtype(), shape), c.dtype() == DType::F64 ? 0x1p-54 : 0x1p-25);
}

/// Still below 1 once it is rounded to the result's dtype.
Value rand(const Call& c) {
  if (!is_half(c.dtype())) return uniform(c);
  const int steps = c.dtype() == DType::F16 ? 2048 : 256;
  return floor(uniform(c) * steps) / steps;
}

/// A constant that is in range costs no kernel.
void require_between(const Call& c, Value x, double low, double high) {
  const std::optional<Number> known = uniform_number(x);
  if (!known || !(as_real(*known) >= low && as_real(*known) <= high))
    c.context.require((x >= low) & (x <= high));
}

Value standard_normal(const Call& c) {
  const Value radius = sqrt(log(open_uniform(c, c.shape())) * -2);
  return radius * map(Op::Cos, {uniform(c) * (2 * std::numbers::pi)});
}

Value normal(const Call& c, double mean, double deviation) {
  const Value spread = c.operand("std", c.dtype(), deviation);
  require_between(c, spread, 0, INFINITY);
  return standard_normal(c) * spread + c.operand("mean", c.dtype(), mean);
}

Value random_integers(const Call& c) {
  const Value low = c.operand("low", DType::I64, 0), range = c.operand("high", DType::I64) - low;
  if (c["high"].as<Expr>() != nullptr && c["low"].as<Tensor>() == nullptr)
    c.context.require(less(c.size("low", 0), c.size("high")), "its range is empty");
  const Value drawn = floor(uniform(c, DType::F64, c.shape()) * cast(range, DType::F64));
  return low + minimum(cast(drawn, DType::I64), range - 1);
}

void dropout(Call& c, bool whole_channels) {
  const Tensor& self = c.self_tensor();
  const double chance = c.real("p");
  const bool drops = c.flag("train", true) && chance > 0;
  if (!drops && c.expected().size() == 1)
    return c.give_view(self, reshaped(self.shape(), self.shape()));
  Shape shape = self.shape();
  if (whole_channels)
    std::fill(shape.begin() + std::min<ptrdiff_t>(std::ssize(shape), 2), shape.end(), 1);
  const Value kept = drops ? uniform(c, DType::F32, shape) >= chance : c.constant(1, DType::Bool);
  const double gain = !drops ? 1 : chance < 1 ? 1 / (1 - chance) : 0;
  c.give(self.read() * (cast(kept, widened(c.dtype())) * gain));
  c.give(expand(kept, self.shape()));
}

/// Without replacement, each category waits an exponential time at its own rate, and the earliest
/// win. With it, each draw is looked up in the running sum of the rates.
Value multinomial(const Call& c) {
  const Value rates = widen(c.self());
  const Expr draws = require_axes(c.shape(), 1).back();
  c.context.require((reduce(rates, Combiner::Min) >= 0) & (reduce(rates, Combiner::Max) > 0) &
                    (reduce(rates, Combiner::Max) < INFINITY));
  if (!c.flag("replacement"))
    c.context.require(less(draws, rates.size(-1) + 1),
                      "it draws more samples than there are categories");
  if (!c.flag("replacement") || draws == 1) {
    const Value speeds = rates / -log(open_uniform(c, rates.shape()));
    return (draws == 1 ? find_extreme(speeds, Combiner::ArgMax) : top(speeds, draws, true)).indices;
  }
  // Whole numbers add up exactly in any order, so a category of rate 0 gets no share.
  const Value wide = cast(rates, DType::F64);
  const Value ends = scan(cast(wide / sum(wide) * 0x1p52, DType::I64), Combiner::Sum);
  const Value total = reindex_padded(ends, with_size(ends.shape(), -1, 1),
                                     with_size(axes_of(ends.shape()), -1, ends.size(-1) - 1));
  const Value drawn = cast(uniform(c, DType::F64, c.shape()) * cast(total, DType::F64), DType::I64);
  return search(ends, minimum(drawn, total - 1), /*right=*/true);
}

}  // namespace

void add_random(Operators& ops) {
  const auto add = [&](const char* names, auto meaning) {
    ops.add(names, [=](Call& c) {
      if (c.has("generator")) unsupported("a generator of its own is not supported");
      return meaning(c);
    });
  };
  add("rand rand_like", rand);
  add("uniform", [](Call& c) {
    const Value from = c.operand("from", c.dtype(), 0);
    return from + rand(c) * (c.operand("to", c.dtype(), 1) - from);
  });
  add("randn randn_like", standard_normal);
  add("normal normal_functional", [](Call& c) { return normal(c, 0, 1); });
  add("log_normal", [](Call& c) { return exp(normal(c, 1, 2)); });
  add("exponential",
      [](Call& c) { return -log(open_uniform(c, c.shape())) / c.operand("lambd", c.dtype(), 1); });
  add("cauchy", [](Call& c) {
    const Value slope = map(Op::Tan, {(uniform(c) - 0.5) * std::numbers::pi});
    return c.operand("median", c.dtype(), 0) + slope * c.operand("sigma", c.dtype(), 1);
  });
  add("geometric", [](Call& c) {
    return map(Op::Ceil, {log(open_uniform(c, c.shape())) / std::log1p(-c.real("p"))});
  });
  add("randint randint_like", random_integers);
  add("randperm", [](Call& c) { return sort(uniform(c, DType::F64, c.shape()), false).indices; });
  add("bernoulli", [](Call& c) {
    const Value drawn = uniform(c);
    const Value chance = c.overload == "default" ? c.self() : c.operand("p", drawn.dtype(), 0.5);
    require_between(c, chance, 0, 1);
    return drawn < chance;
  });
  add("multinomial", multinomial);
  ops.define("dropout native_dropout", [](Call& c) { dropout(c, false); });
  ops.define("feature_dropout", [](Call& c) { dropout(c, true); });
  ops.add_view("alpha_dropout feature_alpha_dropout", [](Call& c, const Shape& from) {
    if (c.flag("train")) unsupported("only its inference form is supported");
    return reshaped(from, from);
  });
}

}  // namespace flyback::import

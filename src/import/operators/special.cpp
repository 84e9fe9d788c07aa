// Special functions that no device's math library has, and windows. Most are computed in float64.
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/util.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::pi;
using std::numbers::sqrt2;

Value erfc(Value x) { return map(Op::Erfc, {x}); }
Value cos(Value x) { return map(Op::Cos, {x}); }

/// The first terms of a power series that starts at 1. `ratio(k)` is coefficient k over the last.
Value series(Value x, int terms, const std::function<double(double)>& ratio) {
  Value total = fill(x.graph(), 1, x.dtype());
  for (int k = terms; k > 0; --k) total = 1 + total * x * ratio(k);
  return total;
}

/// `exp(x * x) * erfc(x)`
Value erfcx(Value x) {
  const Value far = series(1 / (x * x), 8, [](double k) { return 0.5 - k; }) * inv_sqrtpi / x;
  return where(x < (x.dtype() == DType::F64 ? 20 : 5), exp(x * x) * erfc(x), far);
}

/// For `q` in [0, 1]: Winitzki's estimate, and then Newton's steps on the logarithm.
Value inverse_erfc(Value q) {
  constexpr double kFit = 0.147;
  const Value gap = log(q * (2 - q)), middle = gap / 2 + 2 / (pi * kFit);
  Value x = sqrt(maximum(sqrt(middle * middle - gap / kFit) - middle, 0));
  for (int step = 0; step < 3; ++step) {
    const Value scaled = erfcx(x);
    x = x + (log(scaled) - log(q) - x * x) * scaled / (2 * inv_sqrtpi);
  }
  return where(equals(q, 0), INFINITY, x);
}

/// `q` is `1 - abs(y)`. Each has lost digits where the other is small.
Value inverse_erf(Value y, Value q) {
  const Value size = abs(y), x = inverse_erfc(q),
              start = where(size < 0x1p-10, size / (2 * inv_sqrtpi), x);
  const Value near = start - (map(Op::Erf, {start}) - size) * exp(start * start) / (2 * inv_sqrtpi);
  return map(Op::Copysign, {where(size < 0.5, near, x), y});
}

Value digamma(Value x) {
  constexpr int kShift = 10;
  const Value positive = where(x < 0, 1 - x, x), far = positive + kShift, r = 1 / (far * far);
  Value total = log(far) - 0.5 / far -
                r * (1. / 12 - r * (1. / 120 - r * (1. / 252 - r * (1. / 240 - r / 132))));
  for (int i = 0; i < kShift; ++i) total = total - 1 / (positive + i);
  const Value part = x - floor(x);
  return where(x < 0, where(equals(part, 0), NAN, total - pi / map(Op::Tan, {part * pi})), total);
}

/// The modified Bessel function of the first kind and the order 0 or 1, over `exp(abs(x))`.
Value scaled_bessel(Value x, int order) {
  const Value size = abs(x);
  const Value near = series(x * x / 4, 40, [&](double k) { return 1 / (k * (k + order)); });
  const Value far =
      series(1 / size, 16,
             [&](double k) { return ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k); }) /
      sqrt(size * (2 * pi));
  const Value even = where(size < 20, (order == 0 ? near : near * size / 2) * exp(-size), far);
  return order == 0 ? even : map(Op::Copysign, {even, x});
}
Value bessel(Value x, int order) { return scaled_bessel(x, order) * exp(abs(x)); }

Value next_after(const Call& c) {
  const Value from = cast(c.self(), c.dtype()), to = cast(c.tensor("other"), c.dtype());
  const DType bits = signed_like(c.dtype());
  const auto from_bits = [&](Value pattern) { return map(Op::Bitcast, {pattern}, c.dtype()); };
  const Value own = map(Op::Bitcast, {from}, bits), one = c.constant(1, bits);
  const Value next = where(equals(from, 0), map(Op::Copysign, {from_bits(one), to}),
                           from_bits(where(equals(from < to, from > 0), own + one, own - one)));
  return where(is_nan(from) | is_nan(to), NAN, where(equals(from, to), to, next));
}

void add_windows(Operators& ops) {
  // `shape` takes positions from -1 to 1.
  const auto add = [&](const char* names, auto shape) {
    ops.add(names, [=](Call& c) {
      const Expr length = c.shape().at(0), steps = c.flag("periodic", true) ? length : length - 1;
      const Value at = c.formula(axes_of(c.shape())[0] * 2 - steps, DType::F64, c.shape());
      return where(c.formula(equal(length, 1), DType::Bool), 1,
                   shape(c, at / c.formula(steps, DType::F64)));
    });
  };
  add("bartlett_window", [](Call&, Value t) { return 1 - abs(t); });
  add("hann_window", [](Call&, Value t) { return 0.5 + 0.5 * cos(t * pi); });
  add("hamming_window",
      [](Call& c, Value t) { return c.real("alpha", 0.54) + c.real("beta", 0.46) * cos(t * pi); });
  add("blackman_window",
      [](Call&, Value t) { return 0.42 + 0.5 * cos(t * pi) + 0.08 * cos(t * (2 * pi)); });
  add("kaiser_window", [](Call& c, Value t) {
    const Value beta = c.operand("beta", DType::F64, 12);
    return bessel(beta * sqrt(maximum(1 - t * t, 0)), 0) / bessel(beta, 0);
  });
}

}  // namespace

void add_special(Operators& ops) {
  const auto add = [&](const char* names, Value (*function)(Value)) {
    ops.add(names, [=](Call& c) { return function(cast(cast(c.self(), c.dtype()), DType::F64)); });
  };
  ops.add("erfinv special_erfinv", [](Call& c) {
    const Value y = widen(cast(c.self(), c.dtype()));
    return inverse_erf(y, 1 - abs(y));
  });
  ops.add("special_ndtri", [](Call& c) {
    const Value p = widen(cast(c.self(), c.dtype()));
    return inverse_erf(p * 2 - 1, minimum(p, 1 - p) * 2) * sqrt2;
  });
  add("special_erfcx", erfcx);
  add("special_log_ndtr", [](Value x) {
    const Value t = x / sqrt2;
    return where(x < -1, log(erfcx(-t) / 2) - t * t, map(Op::Log1p, {erfc(t) / -2}));
  });
  add("digamma special_digamma special_psi", digamma);
  add("i0 special_i0 special_modified_bessel_i0", [](Value x) { return bessel(x, 0); });
  add("special_i1 special_modified_bessel_i1", [](Value x) { return bessel(x, 1); });
  add("special_i0e", [](Value x) { return scaled_bessel(x, 0); });
  add("special_i1e", [](Value x) { return scaled_bessel(x, 1); });
  ops.add("mvlgamma special_multigammaln", [](Call& c) {
    const Value x = widen(cast(c.self(), c.dtype()));
    const double p = c.real("p");
    Value total = c.constant(p * (p - 1) / 4 * std::log(pi), x.dtype());
    for (int i = 0; i < p; ++i) total = total + map(Op::Lgamma, {x - 0.5 * i});
    return total;
  });
  ops.add("nextafter", next_after);
  add_windows(ops);
}

}  // namespace flyback::import

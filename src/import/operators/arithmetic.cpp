// Elementwise arithmetic, comparison and logic.
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/util.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

using std::numbers::pi;

struct Pair {
  Value a, b;
};

DType common_of_two(const Call& c) { return c.common_dtype({&c.at(0), &c.at(1)}); }
/// For functions that turn integers into floats.
DType floating(const Call& c, DType dtype) { return is_float(dtype) ? dtype : c.dtype(); }
Pair both(const Call& c, DType dtype) {
  return {c.operand(c.at(0), dtype), c.operand(c.at(1), dtype)};
}
Pair promoted(const Call& c) { return both(c, common_of_two(c)); }
Pair as_floats(const Call& c) { return both(c, floating(c, common_of_two(c))); }

/// On the CPU, eager multiplies and divides half precision by a 0-d tensor as by a plain number.
Pair as_factors(const Call& c, DType dtype) {
  const auto* second = c.at(1).as<Tensor>();
  const bool is_number = c.context.on_cpu && second != nullptr && second->shape().empty();
  const bool is_narrowed = is_number && second->layout().spec.dtype != dtype;
  return {c.operand(c.at(0), dtype), c.operand(c.at(1), is_narrowed ? widened(dtype) : dtype)};
}

/// For operators that see their operands exactly: even a plain number takes the tensor's dtype.
Pair rounded(const Call& c) {
  const DType dtype = common_of_two(c);
  const auto [a, b] = both(c, dtype);
  return {cast(a, dtype), cast(b, dtype)};
}

/// One step of arithmetic, rounded once to the operands' common dtype.
Value step(const Call& c, Op op, Pair operands, DType dtype) {
  return map(op, {operands.a, operands.b},
             is_half(dtype) && c.dtype() != dtype ? widened(dtype) : dtype);
}

Value add_scaled(const Call& c, Op op, bool reversed) {
  const DType dtype = common_of_two(c);
  auto [a, b] = both(c, dtype);
  if (reversed) std::swap(a, b);
  const Value alpha = c.operand("alpha", dtype, 1);
  if (const auto number = uniform_number(alpha); !number || as_real(*number) != 1)
    b = widen(b) * alpha;
  return step(c, op, {a, b}, dtype);
}

/// Eager raises an error if an integer is divided by zero, though only on the CPU.
void require_divisor(const Call& c) {
  const Value divisor = promoted(c).b;
  if (!c.context.on_cpu || is_float(divisor.dtype())) return;
  const Expr is_used = less(0, element_count(c.shape()));
  if (is_used == 0 || as_real(uniform_number(divisor).value_or(0)) != 0) return;
  map(Op::Assert, {is_used == 1 ? divisor : where(c.formula(is_used, DType::Bool), divisor, 1)},
      DType::Bool);
}

Value rest(const Call& c, Op op) {
  require_divisor(c);
  const auto [a, b] = rounded(c);
  return map(op, {a, b});
}

Value divide(const Call& c, const std::string& rounding) {
  const DType dtype = common_of_two(c);
  if (!rounding.empty()) require_divisor(c);
  if (rounding == "floor") return step(c, Op::FloorDiv, as_factors(c, dtype), dtype);
  if (rounding.empty())
    return step(c, Op::Div, as_factors(c, floating(c, dtype)), floating(c, dtype));
  const Value quotient = step(c, Op::Div, as_factors(c, dtype), dtype);
  return is_float(dtype) ? map(Op::Trunc, {quotient}) : quotient;
}

Value power(const Call& c) {
  const auto [base, exponent] = both(c, c.dtype());
  const Value x = widen(base);
  if (const std::optional<Number> known = uniform_number(exponent);
      known && c.at(1).as<Tensor>() == nullptr) {
    const double n = as_real(*known);
    if (n == 1) return x;
    if (n == 2 || n == 3) return n == 2 ? x * x : x * x * x;
    if (is_float(x.dtype())) {
      if (n == 0.5 || n == -0.5) return map(n > 0 ? Op::Sqrt : Op::Rsqrt, {x});
      if (n == -1 || n == -2) return 1 / (n == -1 ? x : x * x);
    }
  }
  return map(Op::Pow, {x, exponent});
}

Value is_infinite(Value x) {
  return is_float(x.dtype()) ? equals(abs(x), INFINITY)
                             : fill(x.graph(), 0, DType::Bool, x.shape());
}
Value is_finite(Value x) { return ~(is_infinite(x) | is_nan(x)); }
Value truth(const Call& c, size_t position) { return c.operand(c.at(position), DType::Bool); }

Value bounded(const Call& c, Call::Name low, Call::Name high) {
  const DType dtype = c.common_dtype({&c.at(0), &c[low], &c[high]});
  Value x = cast(c.self(), dtype);
  if (c.has(low)) x = maximum(x, cast(c.operand(low, dtype), dtype));
  return c.has(high) ? minimum(x, cast(c.operand(high, dtype), dtype)) : x;
}

Value log_add_exp(const Call& c, double base) {
  const auto [a, b] = as_floats(c);
  const Value larger = widen(maximum(a, b)), gap = abs(widen(a) - b);
  return where(equals(a, b) & is_infinite(a), a,
               larger + map(Op::Log1p, {exp(gap * -base)}) / base);
}

Value times_logarithm(const Call& c, Op logarithm) {
  const auto [x, y] = as_floats(c);
  return where(equals(x, 0) & ~is_nan(y), 0, x * map(logarithm, {widen(y)}));
}

void add_functions(Operators& ops) {
  const std::initializer_list<std::pair<const char*, Op>> functions = {
      {"sqrt", Op::Sqrt},
      {"rsqrt", Op::Rsqrt},
      {"exp", Op::Exp},
      {"exp2 special_exp2", Op::Exp2},
      {"expm1 special_expm1", Op::Expm1},
      {"log", Op::Log},
      {"log2", Op::Log2},
      {"log10", Op::Log10},
      {"log1p special_log1p", Op::Log1p},
      {"sin", Op::Sin},
      {"cos", Op::Cos},
      {"tan", Op::Tan},
      {"asin arcsin", Op::Asin},
      {"acos arccos", Op::Acos},
      {"atan arctan", Op::Atan},
      {"sinh", Op::Sinh},
      {"cosh", Op::Cosh},
      {"tanh", Op::Tanh},
      {"asinh arcsinh", Op::Asinh},
      {"acosh arccosh", Op::Acosh},
      {"atanh arctanh", Op::Atanh},
      {"erf special_erf", Op::Erf},
      {"erfc special_erfc", Op::Erfc},
      {"lgamma special_gammaln", Op::Lgamma},
      {"sigmoid special_expit", Op::Sigmoid}};
  for (const auto& [names, op] : functions) {
    ops.add(names, [op = op](Call& c) { return map(op, {cast(c.self(), c.dtype())}); });
  }
  for (const auto& [names, op] :
       {std::pair("floor", Op::Floor), {"ceil", Op::Ceil}, {"trunc fix", Op::Trunc}}) {
    ops.add(names,
            [op = op](Call& c) { return is_float(c.dtype()) ? map(op, {c.self()}) : c.self(); });
  }
  for (const auto& [names, op] :
       {std::pair("atan2 arctan2", Op::Atan2), {"hypot", Op::Hypot}, {"copysign", Op::Copysign}}) {
    ops.add(names, [op = op](Call& c) { return step(c, op, as_floats(c), c.dtype()); });
  }
  const auto real = [](const Call& c) { return widen(cast(c.self(), c.dtype())); };
  ops.add("round special_round", [](Call& c) {
    const int64_t decimals = c.integer("decimals", 0);
    if (!is_float(c.dtype()) || decimals == 0)
      return is_float(c.dtype()) ? round(c.self()) : c.self();
    const Value x = widen(c.self());
    const double scale = std::pow(10.0, std::abs(static_cast<double>(decimals)));
    return decimals > 0 ? round(x * scale) / scale : round(x / scale) * scale;
  });
  ops.add("neg negative", [](Call& c) { return -c.self(); });
  ops.add("abs absolute", [](Call& c) { return abs(c.self()); });
  ops.add("sign sgn", [](Call& c) {
    const Value x = c.self();
    return x.dtype() == DType::Bool ? x : cast(x > 0, x.dtype()) - cast(x < 0, x.dtype());
  });
  ops.add("signbit", [](Call& c) {
    return is_float(c.self().dtype()) ? map(Op::Copysign, {1, c.self()}) < 0 : c.self() < 0;
  });
  ops.add("angle", [=](Call& c) {
    return where(is_nan(real(c)), real(c), cast(real(c) < 0, real(c).dtype()) * pi);
  });
  ops.add("reciprocal", [](Call& c) { return 1 / cast(c.self(), c.dtype()); });
  ops.add("square", [](Call& c) { return cast(c.self(), c.dtype()) * c.self(); });
  ops.add("frac", [](Call& c) { return c.self() - map(Op::Trunc, {c.self()}); });
  ops.add("deg2rad", [=](Call& c) { return real(c) * (pi / 180); });
  ops.add("rad2deg", [=](Call& c) { return real(c) * (180 / pi); });
  ops.add("sinc special_sinc", [=](Call& c) {
    return where(equals(real(c), 0), 1, map(Op::Sin, {real(c) * pi}) / (real(c) * pi));
  });
  ops.add("logit special_logit", [=](Call& c) {
    const Value eps = c.operand("eps", c.dtype(), 0);
    const Value x = c.has("eps") ? where(real(c) < eps, eps, minimum(real(c), 1 - eps)) : real(c);
    return log(x / (1 - x));
  });
  ops.add("special_ndtr",
          [=](Call& c) { return (1 + map(Op::Erf, {real(c) * std::sqrt(0.5)})) * 0.5; });
  ops.add("special_entr", [=](Call& c) {
    const Value x = real(c);
    return where(x < 0, -INFINITY, where(equals(x, 0), 0, -x * log(x)));
  });
  ops.add("nan_to_num", [](Call& c) {
    const Value x = c.self();
    if (!is_float(x.dtype())) return x;
    const double largest = largest_finite(x.dtype());
    const Value finite =
        where(equals(x, INFINITY), c.operand("posinf", x.dtype(), largest),
              where(equals(x, -INFINITY), c.operand("neginf", x.dtype(), -largest), x));
    return where(is_nan(x), c.operand("nan", x.dtype(), 0), finite);
  });
  ops.add("logaddexp", [](Call& c) { return log_add_exp(c, 1); });
  ops.add("logaddexp2", [](Call& c) { return log_add_exp(c, std::numbers::ln2); });
  ops.add("xlogy special_xlogy", [](Call& c) { return times_logarithm(c, Op::Log); });
  ops.add("special_xlog1py", [](Call& c) { return times_logarithm(c, Op::Log1p); });
  ops.add("ldexp", [](Call& c) {
    const auto [x, exponent] = both(c, c.dtype());
    return x * map(Op::Exp2, {exponent});
  });
  ops.define("frexp", [](Call& c) {
    const Value x = cast(c.self(), DType::F64), is_subnormal = abs(x) < 0x1p-1022;
    const Value bits = map(Op::Bitcast, {where(is_subnormal, x * 0x1p64, x)}, DType::I64);
    const Value field = (bits >> 52) & 0x7ff, has_exponent = (field > 0) & (field < 0x7ff);
    const Value fraction = map(Op::Bitcast, {bits + ((1022 - field) << 52)}, DType::F64);
    c.give(where(has_exponent, fraction, x));
    c.give(where(has_exponent, field - 1022 - cast(is_subnormal, DType::I64) * 64, 0));
  });
}

void add_logic(Operators& ops) {
  const auto compare = [&](const char* names, auto relation) {
    ops.add(names, [=](Call& c) {
      const auto [a, b] = rounded(c);
      return relation(a, b);
    });
  };
  compare("eq", [](Value a, Value b) { return equals(a, b); });
  compare("ne not_equal", [](Value a, Value b) { return ~equals(a, b); });
  compare("lt less", [](Value a, Value b) { return a < b; });
  compare("le less_equal", [](Value a, Value b) { return a <= b; });
  compare("gt greater", [](Value a, Value b) { return a > b; });
  compare("ge greater_equal", [](Value a, Value b) { return a >= b; });
  compare("maximum", [](Value a, Value b) { return maximum(a, b); });
  compare("minimum", [](Value a, Value b) { return minimum(a, b); });
  compare("fmax", [](Value a, Value b) { return where(is_nan(b) | (a >= b), a, b); });
  compare("fmin", [](Value a, Value b) { return where(is_nan(b) | (a <= b), a, b); });
  compare("heaviside",
          [](Value a, Value b) { return where(equals(a, 0), b, cast(a > 0, b.dtype())); });
  compare("bitwise_and __and__", [](Value a, Value b) { return a & b; });
  compare("bitwise_or __or__", [](Value a, Value b) { return a | b; });
  compare("bitwise_xor __xor__", [](Value a, Value b) { return a ^ b; });
  compare("bitwise_left_shift __lshift__", [](Value a, Value b) { return a << b; });
  compare("bitwise_right_shift __rshift__", [](Value a, Value b) { return a >> b; });
  for (const auto& [name, pure] : {std::pair("__iand__", "bitwise_and_"),
                                   {"__ior__", "bitwise_or_"},
                                   {"__ixor__", "bitwise_xor_"},
                                   {"__ilshift__", "bitwise_left_shift_"},
                                   {"__irshift__", "bitwise_right_shift_"}}) {
    ops.define(name, [pure = pure](Call& c) { Operators::all().run(pure, c); });
  }
  ops.add("bitwise_not", [](Call& c) { return ~c.self(); });
  ops.add("logical_not", [](Call& c) { return ~truth(c, 0); });
  ops.add("logical_and", [](Call& c) { return truth(c, 0) & truth(c, 1); });
  ops.add("logical_or", [](Call& c) { return truth(c, 0) | truth(c, 1); });
  ops.add("logical_xor", [](Call& c) { return truth(c, 0) ^ truth(c, 1); });
  ops.add("isnan", [](Call& c) { return is_nan(c.self()); });
  ops.add("isinf", [](Call& c) { return is_infinite(c.self()); });
  ops.add("isfinite", [](Call& c) { return is_finite(c.self()); });
  ops.add("isposinf", [](Call& c) { return is_infinite(c.self()) & (c.self() > 0); });
  ops.add("isneginf", [](Call& c) { return is_infinite(c.self()) & (c.self() < 0); });
  ops.add("isreal", [](Call& c) { return c.constant(1, DType::Bool); });
  ops.add("isclose", [](Call& c) {
    const auto [a, b] = rounded(c);
    const DType dtype = is_float(a.dtype()) ? a.dtype() : DType::F32;
    const Value gap = abs(cast(a, dtype) - b);
    const Value allowed = pin(abs(cast(b, dtype) * c.real("rtol", 1e-5))) + c.real("atol", 1e-8);
    const Value close = equals(a, b) | (is_finite(gap) & (gap <= allowed));
    return c.flag("equal_nan") ? close | (is_nan(a) & is_nan(b)) : close;
  });
  ops.define("where", [](Call& c) {
    if (!c.has("self")) return Operators::all().run("nonzero_numpy", c);
    c.give(where(truth(c, 0), cast(c.operand(c.at(1), c.dtype()), c.dtype()),
                 cast(c.operand(c.at(2), c.dtype()), c.dtype())));
  });
  ops.add("masked_fill", [](Call& c) {
    return where(truth(c, 1), cast(c.operand("value", c.dtype()), c.dtype()), c.self());
  });
  ops.add("clamp clip clamp_min clamp_max", [](Call& c) { return bounded(c, "min", "max"); });
}

}  // namespace

void add_arithmetic(Operators& ops) {
  ops.add("add", [](Call& c) { return add_scaled(c, Op::Add, false); });
  ops.add("sub subtract", [](Call& c) { return add_scaled(c, Op::Sub, false); });
  ops.add("rsub", [](Call& c) { return add_scaled(c, Op::Sub, true); });
  ops.add("mul multiply", [](Call& c) {
    return step(c, Op::Mul, as_factors(c, common_of_two(c)), common_of_two(c));
  });
  ops.add("div divide true_divide", [](Call& c) { return divide(c, c.word("rounding_mode")); });
  ops.add("floor_divide", [](Call& c) { return divide(c, "floor"); });
  ops.add("fmod", [](Call& c) { return rest(c, Op::Fmod); });
  ops.add("remainder", [](Call& c) { return rest(c, Op::Remainder); });
  ops.add("pow float_power", power);
  const auto wide = [](const Call& c, size_t position) {
    return widen(c.operand(c.at(position), c.dtype()));
  };
  ops.add("addcmul", [=](Call& c) {
    return wide(c, 0) + c.operand("value", c.dtype(), 1) * wide(c, 1) * wide(c, 2);
  });
  ops.add("addcdiv", [=](Call& c) {
    return wide(c, 0) + c.operand("value", c.dtype(), 1) * wide(c, 1) / wide(c, 2);
  });
  ops.add("prims.fma", [=](Call& c) { return wide(c, 0) * wide(c, 1) + wide(c, 2); });
  ops.add("lerp", [=](Call& c) {
    const Value start = wide(c, 0), end = wide(c, 1), weight = wide(c, 2);
    return where(abs(weight) < 0.5, start + weight * (end - start),
                 end - (end - start) * (1 - weight));
  });
  add_functions(ops);
  add_logic(ops);
}

}  // namespace flyback::import

#include "symbolic/numbers.h"

#include <bit>
#include <cmath>

#include "base/util.h"
#include "symbolic/calls.h"

namespace flyback::symbolic {
namespace {

PyNumber real_from(Expr bits, std::optional<Fraction> fraction = {}) {
  PyNumber number = bits;
  number.is_float = true;
  number.fraction = fraction;
  return number;
}

Expr bits_of(const PyNumber& x) { return x.is_float ? x.value : call("float_from", {x.value}); }

/// Whether a float holds its fraction without rounding.
bool is_exact(const PyNumber& x) {
  return x.fraction && x.fraction->below.is_constant() && x.fraction->below->value > 0 &&
         std::has_single_bit(static_cast<uint64_t>(x.fraction->below->value));
}

std::optional<Fraction> fraction_of(std::string_view function, const PyNumber& x,
                                    const PyNumber& y) {
  if (!is_exact(x) || !is_exact(y)) return std::nullopt;
  const Fraction &a = *x.fraction, &b = *y.fraction;
  if (function == "add") return Fraction{a.above * b.below + b.above * a.below, a.below * b.below};
  if (function == "sub") return Fraction{a.above * b.below - b.above * a.below, a.below * b.below};
  if (function == "mul") return Fraction{a.above * b.above, a.below * b.below};
  if (function == "truediv") return Fraction{a.above * b.below, a.below * b.above};
  return std::nullopt;
}

/// The rounding of one last quotient cannot carry it past an integer, so any fraction will do.
Expr rounded(std::string_view function, const Fraction& x) {
  const auto& [above, below] = x;
  const Expr down = above / below, up = -(-above / below);
  if (function == "floor" || function == "ceil") return function == "floor" ? down : up;
  if (function == "trunc") return down + less(down, 0) * (up - down);
  const Expr twice = 2 * above + below, nearest = twice / (2 * below);
  return nearest - equal(twice % (2 * below), 0) * (nearest % 2);  // A tie goes to the even one.
}

Expr is_less(const PyNumber& a, const PyNumber& b) {
  if (const auto difference = fraction_of("sub", a, b)) return less(difference->above, 0);
  return call("float_lt", {bits_of(a), bits_of(b)});
}

Expr is_equal(const PyNumber& a, const PyNumber& b) {
  if (const auto difference = fraction_of("sub", a, b)) return equal(difference->above, 0);
  return call("float_eq", {bits_of(a), bits_of(b)});
}

Expr is_at_most(const PyNumber& a, const PyNumber& b) {
  if (const auto difference = fraction_of("sub", b, a)) return non_negative(difference->above);
  return is_less(a, b) + is_equal(a, b);
}

Expr power(Expr base, Expr exponent) {
  if (!exponent.is_constant() || exponent->value < 0 || exponent->value > 62)
    return call("int_pow", {base, exponent});
  Expr result = 1;
  for (int64_t i = 0; i < exponent->value; ++i) result = result * base;
  return result;
}

bool is_bit(Expr x) { return x->low >= 0 && x->high <= 1; }

/// The usual masks are division and remainder, which the simplifier can see through.
Expr bitwise_and(Expr a, Expr b) {
  if (is_bit(a) && is_bit(b)) return a * b;
  if (a.is_constant()) std::swap(a, b);
  if (b.is_constant() && b->value > -kUnbounded && b->value < kUnbounded) {
    const auto mask = static_cast<uint64_t>(b->value);
    if (std::has_single_bit(mask + 1)) return a % (b + 1);
    if (std::has_single_bit(-mask)) return a / -b * -b;
  }
  return call("int_and", {a, b});
}

std::optional<Expr> on_integers(std::string_view function, Expr a, Expr b) {
  if (function == "add") return a + b;
  if (function == "sub") return a - b;
  if (function == "mul") return a * b;
  if (function == "floordiv") return a / b;
  if (function == "mod") return a % b;
  if (function == "min") return min(a, b);
  if (function == "max") return max(a, b);
  if (function == "pow") return power(a, b);
  if (function == "lshift") return a * power(2, b);
  if (function == "rshift") return a / power(2, b);
  if (function == "and_") return bitwise_and(a, b);
  if (function == "or_") return is_bit(a) && is_bit(b) ? max(a, b) : call("int_or", {a, b});
  if (function == "xor") return call("int_xor", {a, b});
  return std::nullopt;
}

std::optional<PyNumber> binary(std::string_view function, const PyNumber& a, const PyNumber& b) {
  if (function == "lt" || function == "gt") return function == "lt" ? is_less(a, b) : is_less(b, a);
  if (function == "le" || function == "ge")
    return function == "le" ? is_at_most(a, b) : is_at_most(b, a);
  if (function == "eq" || function == "ne")
    return function == "eq" ? is_equal(a, b) : 1 - is_equal(a, b);
  const bool is_reciprocal = function == "pow" && b.value->high < 0;
  if (!a.is_float && !b.is_float && function != "truediv" && !is_reciprocal)
    return on_integers(function, a.value, b.value);
  const std::string name = "float_" + std::string(function);
  if (!has_call(name, 2)) return std::nullopt;
  return real_from(call(name, {bits_of(a), bits_of(b)}), fraction_of(function, a, b));
}

std::optional<PyNumber> unary(std::string_view function, const PyNumber& x) {
  if (function == "pos") return x;
  if (function == "neg") return binary("mul", x, Expr(-1));
  if (function == "not_") return is_equal(x, Expr(0));
  if (function == "abs" && !x.is_float) return max(x.value, -x.value);
  if (function == "float") return real_from(bits_of(x), x.fraction);
  const std::string name = "float_" + std::string(function);
  if (!has_call(name, 1)) return std::nullopt;
  if (function != "floor" && function != "ceil" && function != "trunc" && function != "round")
    return real_from(call(name, {bits_of(x)}));
  return !x.is_float  ? x.value
         : x.fraction ? rounded(function, *x.fraction)
                      : call(name, {x.value});
}

}  // namespace

PyNumber PyNumber::real(double constant) {
  constexpr int kFinest = 1 << 16;
  int below = 1;
  while (constant * below != std::floor(constant * below) && below <= kFinest) below *= 2;
  const Expr bits = std::bit_cast<int64_t>(constant);
  if (below > kFinest || !(std::abs(constant) < 0x1p40)) return real_from(bits);
  return real_from(bits, Fraction{static_cast<int64_t>(constant * below), below});
}

std::optional<PyNumber> apply_python(std::string_view function,
                                     const std::vector<PyNumber>& arguments) {
  if (arguments.size() == 1) return unary(function, arguments[0]);
  if (arguments.size() == 2) return binary(function, arguments[0], arguments[1]);
  return std::nullopt;
}

}  // namespace flyback::symbolic

#include "symbolic/calls.h"

#include <bit>
#include <cmath>
#include <map>

namespace flyback::symbolic {
namespace {

/// Has the bits of a float or is an integer, as the function's name says.
struct Word {
  Word(int64_t integer) : bits(integer) {}                   // NOLINT(google-explicit-constructor)
  Word(double real) : bits(std::bit_cast<int64_t>(real)) {}  // NOLINT(google-explicit-constructor)
  double real() const { return std::bit_cast<double>(bits); }

  int64_t bits;
};

struct Function {
  size_t operands;
  Word (*evaluate)(Word, Word);
};

/// It saturates, and NaN gives 0, since formulas are also evaluated at hints and in dead branches.
int64_t to_integer(double whole) {
  if (std::abs(whole) < 0x1p63) return static_cast<int64_t>(whole);
  return std::isnan(whole) ? 0 : whole < 0 ? -kUnbounded : kUnbounded;
}

int64_t integer_power(int64_t base, int64_t exponent) {
  int64_t result = exponent < 0 ? 0 : 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 != 0) result = checked_mul(result, base);
    if (exponent > 1) base = checked_mul(base, base);
  }
  return result;
}

double floored_rest(double a, double b) {
  const double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <double (*function)(double)>
constexpr Function kOfOneFloat = {1, [](Word a, Word) -> Word { return function(a.real()); }};
template <double (*function)(double)>
constexpr Function kRounding = {
    1, [](Word a, Word) -> Word { return to_integer(function(a.real())); }};
template <auto function>
constexpr Function kOfTwoFloats = {
    2, [](Word a, Word b) -> Word { return function(a.real(), b.real()); }};
template <auto function>
constexpr Function kOfTwoIntegers = {
    2, [](Word a, Word b) -> Word { return function(a.bits, b.bits); }};

const std::map<std::string_view, Function>& functions() {
  static const std::map<std::string_view, Function> all = {
      {"int_and", kOfTwoIntegers<std::bit_and{}>},
      {"int_or", kOfTwoIntegers<std::bit_or{}>},
      {"int_xor", kOfTwoIntegers<std::bit_xor{}>},
      {"int_pow", kOfTwoIntegers<integer_power>},
      {"float_from", {1, [](Word a, Word) -> Word { return static_cast<double>(a.bits); }}},
      {"float_add", kOfTwoFloats<std::plus{}>},
      {"float_sub", kOfTwoFloats<std::minus{}>},
      {"float_mul", kOfTwoFloats<std::multiplies{}>},
      {"float_truediv", kOfTwoFloats<std::divides{}>},
      {"float_mod", kOfTwoFloats<floored_rest>},
      {"float_floordiv",
       kOfTwoFloats<[](double a, double b) { return std::round((a - floored_rest(a, b)) / b); }>},
      {"float_pow", kOfTwoFloats<[](double a, double b) { return std::pow(a, b); }>},
      {"float_min", kOfTwoFloats<[](double a, double b) { return std::min(a, b); }>},
      {"float_max", kOfTwoFloats<[](double a, double b) { return std::max(a, b); }>},
      {"float_lt", kOfTwoFloats<[](double a, double b) { return int64_t{a < b}; }>},
      {"float_eq", kOfTwoFloats<[](double a, double b) { return int64_t{a == b}; }>},
      {"float_floor", kRounding<std::floor>},
      {"float_ceil", kRounding<std::ceil>},
      {"float_trunc", kRounding<std::trunc>},
      {"float_round", kRounding<std::nearbyint>},
      {"float_abs", kOfOneFloat<std::fabs>},
      {"float_sqrt", kOfOneFloat<std::sqrt>},
      {"float_log2", kOfOneFloat<std::log2>},
      {"float_sin", kOfOneFloat<std::sin>},
      {"float_cos", kOfOneFloat<std::cos>},
      {"float_tan", kOfOneFloat<std::tan>},
      {"float_asin", kOfOneFloat<std::asin>},
      {"float_acos", kOfOneFloat<std::acos>},
      {"float_atan", kOfOneFloat<std::atan>},
      {"float_sinh", kOfOneFloat<std::sinh>},
      {"float_cosh", kOfOneFloat<std::cosh>},
      {"float_tanh", kOfOneFloat<std::tanh>}};
  return all;
}

using Reals = std::pair<double, double>;

/// Finite bounds on the float with these bits, if all its steps are monotonic.
std::optional<Reals> range_of_float(Expr bits) {
  const auto if_finite = [](double low, double high) {
    return std::isfinite(low) && std::isfinite(high) ? std::optional(Reals(low, high))
                                                     : std::nullopt;
  };
  if (bits.is_constant()) return if_finite(Word(bits->value).real(), Word(bits->value).real());
  if (bits->kind != Kind::Call) return std::nullopt;
  const std::string& name = bits->name;
  const Expr first = bits->operands.front(), last = bits->operands.back();
  if (name == "float_from") return Reals(first->low, first->high);
  static constexpr std::array monotonic = {"float_add", "float_sub", "float_mul",  "float_truediv",
                                           "float_min", "float_max", "float_sqrt", "float_log2"};
  if (!contains(monotonic, name)) return std::nullopt;
  const std::optional<Reals> a = range_of_float(first),
                             b = first == last ? a : range_of_float(last);
  if (!a || !b || (name == "float_truediv" && b->first <= 0 && b->second >= 0)) return std::nullopt;
  std::vector<double> corners;
  for (const double x : {a->first, a->second}) {
    for (const double y : {b->first, b->second}) {
      corners.push_back(functions().at(name).evaluate(x, y).real());
      if (std::isnan(corners.back())) return std::nullopt;
    }
  }
  return if_finite(std::ranges::min(corners), std::ranges::max(corners));
}

}  // namespace

bool has_call(std::string_view name, size_t operands) {
  return functions().contains(name) && functions().at(name).operands == operands;
}

Expr call(std::string_view name, std::vector<Expr> operands) {
  if (std::ranges::all_of(operands, &Expr::is_constant))
    return evaluate_call(name, operands.front()->value, operands.back()->value);
  return Expr::intern(
      {.kind = Kind::Call, .operands = std::move(operands), .name = std::string(name)});
}

int64_t evaluate_call(std::string_view name, int64_t a, int64_t b) {
  return functions().at(name).evaluate(a, b).bits;
}

Interval interval_of_call(const Node& node) {
  const std::string& name = node.name;
  const Expr a = node.operands.front(), b = node.operands.back();
  if (name == "float_lt" || name == "float_eq") return {0, 1};
  if (name == "int_and" && (a->low >= 0 || b->low >= 0))
    return {0, std::min(a->low >= 0 ? a->high : kUnbounded, b->low >= 0 ? b->high : kUnbounded)};
  if (name == "int_pow" && a->low >= 0) return {a->low > 0 && b->low >= 0 ? 1 : 0, kUnbounded};
  if (name.starts_with("int_") && a->low >= 0 && b->low >= 0) return {0, kUnbounded};
  static constexpr std::array roundings = {"float_floor", "float_ceil", "float_trunc",
                                           "float_round"};
  if (const auto range = contains(roundings, name) ? range_of_float(a) : std::nullopt) {
    const int64_t low = evaluate_call(name, Word(range->first).bits, 0),
                  high = evaluate_call(name, Word(range->second).bits, 0);
    // A bound this far out is a share of "none", and would only make proofs overflow.
    constexpr int64_t kFar = int64_t{1} << 44;
    return {low < -kFar ? -kUnbounded : low, high > kFar ? kUnbounded : high};
  }
  return {-kUnbounded, kUnbounded};
}

}  // namespace flyback::symbolic

#include "graph/op.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace flyback {
namespace {

struct FloatFormat {
  int digits, min_exponent, max_exponent;  // As in `std::numeric_limits`.
};

FloatFormat format_of(DType dtype) {
  switch (dtype) {
    case DType::F16: return {11, -13, 16};
    case DType::BF16: return {8, -125, 128};
    case DType::E4M3: return {4, -5, 9};
    case DType::E5M2: return {3, -13, 16};
    case DType::F32: return {24, -125, 128};
    default: return {53, -1021, 1024};
  }
}

double round_to(double value, DType dtype) {
  if (dtype == DType::E4M3)
    value = std::clamp(value, -largest_finite(dtype), largest_finite(dtype));
  if (!std::isfinite(value) || dtype == DType::F64) return value;
  const FloatFormat format = format_of(dtype);
  int exponent = 0;
  std::frexp(value, &exponent);
  const int last_place = std::max(exponent, format.min_exponent) - format.digits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  return std::abs(rounded) > largest_finite(dtype) ? std::copysign(INFINITY, value) : rounded;
}

}  // namespace

const OpTraits& traits(Op op) {
#define FLYBACK_TRAITS(id, ...) OpTraits{__VA_ARGS__},
  static constexpr std::array table = {FLYBACK_OPS(FLYBACK_TRAITS)};
#undef FLYBACK_TRAITS
  return table[static_cast<size_t>(op)];
}

std::string_view name_of(Combiner combiner) {
  static constexpr std::array names = {"Sum",       "Product", "Min",    "Max",
                                       "LogSumExp", "Moments", "ArgMin", "ArgMax"};
  return names[static_cast<size_t>(combiner)];
}

Op joining_op(Combiner combiner) {
  static constexpr std::array ops = {Op::Add,       Op::Mul, Op::Min, Op::Max,
                                     Op::LogAddExp, Op::Add, Op::Min, Op::Max};
  return ops[static_cast<size_t>(combiner)];
}

bool has_atomics(Combiner combiner, DType dtype) {
  return (dtype == DType::I32 || dtype == DType::I64) &&
         (combiner == Combiner::Sum || combiner == Combiner::Min || combiner == Combiner::Max);
}

double as_real(const Number& number, DType dtype) {
  if (dtype == DType::U64)
    return static_cast<double>(static_cast<uint64_t>(std::get<int64_t>(number)));
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

Number convert(const Number& number, DType dtype) {
  const double real = as_real(number);
  if (is_float(dtype)) return round_to(round_to(real, widened(dtype)), dtype);
  if (dtype == DType::Bool) return int64_t{real != 0};
  int64_t whole = std::numeric_limits<int64_t>::min();
  if (const auto* integer = std::get_if<int64_t>(&number)) {
    whole = *integer;
  } else if (std::abs(real) < 0x1p63) {
    whole = static_cast<int64_t>(real);
  } else if (dtype == DType::U64 && real > 0 && real < 0x1p64) {
    whole = static_cast<int64_t>(static_cast<uint64_t>(real));
  }
  switch (dtype) {
    case DType::U8: return int64_t{static_cast<uint8_t>(whole)};
    case DType::I8: return int64_t{static_cast<int8_t>(whole)};
    case DType::U16: return int64_t{static_cast<uint16_t>(whole)};
    case DType::I16: return int64_t{static_cast<int16_t>(whole)};
    case DType::U32: return int64_t{static_cast<uint32_t>(whole)};
    case DType::I32: return int64_t{static_cast<int32_t>(whole)};
    default: return whole;
  }
}

Number highest(DType dtype) {
  if (is_float(dtype)) return std::numeric_limits<double>::infinity();
  if (is_unsigned(dtype)) return convert(int64_t{-1}, dtype);
  return std::numeric_limits<int64_t>::max() >> (64 - 8 * bytes_of(dtype));
}

Number lowest(DType dtype) {
  if (is_float(dtype)) return -std::numeric_limits<double>::infinity();
  return is_unsigned(dtype) ? 0 : -std::get<int64_t>(highest(dtype)) - 1;
}

Number neutral(Combiner combiner, DType dtype) {
  if (combiner == Combiner::Sum || combiner == Combiner::Product) {
    return int64_t{combiner == Combiner::Product};
  }
  return joining_op(combiner) == Op::Min ? highest(dtype) : lowest(dtype);
}

double largest_finite(DType dtype) {
  if (dtype == DType::E4M3) return 448;  // The next code is its NaN.
  const FloatFormat format = format_of(dtype);
  return std::ldexp(1 - std::ldexp(1.0, -format.digits), format.max_exponent);
}

}  // namespace flyback

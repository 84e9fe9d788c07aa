#include "interpreter/elements.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <complex>
#include <cstring>
#include <numbers>
#include <random>

#include "base/error.h"
#include "base/util.h"

namespace flyback::interpreter {
namespace {

using program::Fault;

int fraction_bits(DType dtype) {
  return dtype == DType::F16 ? 10 : dtype == DType::BF16 ? 7 : dtype == DType::E4M3 ? 3 : 2;
}

/// The fields of a float of 8 or 16 bits.
struct SmallFloat {
  explicit SmallFloat(DType dtype)
      : fraction(fraction_bits(dtype)),
        sign(uint64_t{1} << (8 * bytes_of(dtype) - 1)),
        bias(static_cast<int>(sign >> fraction) / 2 - 1),
        // e4m3 has no infinity, and only its last code is a NaN.
        infinity(dtype == DType::E4M3 ? sign : sign - (uint64_t{1} << fraction)) {}

  double decode(uint64_t bits) const {
    const uint64_t magnitude = bits & (sign - 1), one = uint64_t{1} << fraction;
    const int exponent = static_cast<int>(magnitude >> fraction);
    double size = std::ldexp(static_cast<double>(magnitude % one + (exponent > 0 ? one : 0)),
                             std::max(exponent, 1) - bias - fraction);
    if (magnitude == infinity) size = INFINITY;
    if (magnitude > infinity || magnitude == sign - 1) size = NAN;
    return (bits & sign) != 0 ? -size : size;
  }

  /// `value` must be one of the type's.
  uint64_t encode(double value) const {
    const uint64_t signed_bit = std::signbit(value) ? sign : 0;
    if (!std::isfinite(value)) return signed_bit | (std::isinf(value) ? infinity : sign - 1);
    const int exponent = value == 0 ? 1 : std::max(std::ilogb(value) + bias, 1);
    const auto steps =
        static_cast<uint64_t>(std::ldexp(std::abs(value), fraction + bias - exponent));
    return signed_bit | ((static_cast<uint64_t>(exponent - 1) << fraction) + steps);
  }

  int fraction;
  uint64_t sign;
  int bias;
  uint64_t infinity;
};

Number from_bits(uint64_t bits, DType dtype) {
  if (dtype == DType::F64) return std::bit_cast<double>(bits);
  if (dtype == DType::F32) return double{std::bit_cast<float>(static_cast<uint32_t>(bits))};
  if (is_float(dtype)) return SmallFloat(dtype).decode(bits);
  return convert(static_cast<int64_t>(bits), dtype);
}

uint64_t to_bits(const Number& number, DType dtype) {
  if (dtype == DType::F64) return std::bit_cast<uint64_t>(as_real(number));
  if (dtype == DType::F32) return std::bit_cast<uint32_t>(static_cast<float>(as_real(number)));
  if (is_float(dtype)) return SmallFloat(dtype).encode(as_real(number));
  return static_cast<uint64_t>(std::get<int64_t>(number)) &
         (~uint64_t{0} >> (64 - 8 * bytes_of(dtype)));
}

bool is_less(const Number& a, const Number& b, DType dtype) {
  if (is_float(dtype)) return as_real(a) < as_real(b);
  const int64_t x = std::get<int64_t>(a), y = std::get<int64_t>(b);
  return dtype == DType::U64 ? static_cast<uint64_t>(x) < static_cast<uint64_t>(y) : x < y;
}

double on_reals(Op op, double a, double b, double c) {
  const auto borrows = [&](double rest) { return rest != 0 && (rest < 0) != (b < 0); };
  switch (op) {
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Fma: return std::fma(a, b, c);
    case Op::Div: return a / b;
    case Op::FloorDiv: {
      const double rest = std::fmod(a, b), whole = std::rint((a - rest) / b - borrows(rest));
      return b == 0 ? a / b : whole != 0 ? whole : std::copysign(0, a / b);
    }
    case Op::Fmod: return std::fmod(a, b);
    case Op::Remainder: return borrows(std::fmod(a, b)) ? std::fmod(a, b) + b : std::fmod(a, b);
    case Op::Min: return a < b || std::isnan(a) ? a : b;
    case Op::Max: return a > b || std::isnan(a) ? a : b;
    case Op::Pow: return std::pow(a, b);
    case Op::Neg: return -a;
    case Op::Abs: return std::abs(a);
    case Op::Floor: return std::floor(a);
    case Op::Ceil: return std::ceil(a);
    case Op::Round: return std::rint(a);
    case Op::Trunc: return std::trunc(a);
    case Op::Sqrt: return std::sqrt(a);
    case Op::Rsqrt: return 1 / std::sqrt(a);
    case Op::Exp: return std::exp(a);
    case Op::Exp2: return std::exp2(a);
    case Op::Expm1: return std::expm1(a);
    case Op::Log: return std::log(a);
    case Op::Log2: return std::log2(a);
    case Op::Log10: return std::log10(a);
    case Op::Log1p: return std::log1p(a);
    case Op::Sin: return std::sin(a);
    case Op::Cos: return std::cos(a);
    case Op::Tan: return std::tan(a);
    case Op::Asin: return std::asin(a);
    case Op::Acos: return std::acos(a);
    case Op::Atan: return std::atan(a);
    case Op::Atan2: return std::atan2(a, b);
    case Op::Sinh: return std::sinh(a);
    case Op::Cosh: return std::cosh(a);
    case Op::Tanh: return std::tanh(a);
    case Op::Asinh: return std::asinh(a);
    case Op::Acosh: return std::acosh(a);
    case Op::Atanh: return std::atanh(a);
    case Op::Erf: return std::erf(a);
    case Op::Erfc: return std::erfc(a);
    case Op::Lgamma: return std::lgamma(a);
    case Op::LogAddExp: return std::max(a, b) + std::log1p(std::exp(a == b ? 0 : -std::abs(a - b)));
    case Op::Hypot: return std::hypot(a, b);
    case Op::Copysign: return std::copysign(a, b);
    case Op::Sigmoid: return 1 / (1 + std::exp(-a));
    default: fail("the interpreter has no {} of floats", op);
  }
}

/// Wide enough for any int64 or uint64, so that nothing overflows before the result wraps.
using Wide = __int128;
using Wrapping = unsigned __int128;

Wide power(Wide base, Wide exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 != 0 ? base : 1) : 0;
  Wrapping result = 1, square = base;
  for (; exponent != 0; exponent /= 2, square *= square) {
    if (exponent % 2 == 1) result *= square;
  }
  return static_cast<Wide>(result);
}

/// Division by zero gives 0.
Wide on_integers(Op op, Wide a, Wide b, int bits) {
  const Wide rest = b == 0 ? 0 : a % b;
  const bool borrows = rest != 0 && (rest < 0) != (b < 0), shifts_out = b < 0 || b >= bits;
  switch (op) {
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return static_cast<Wide>(static_cast<Wrapping>(a) * static_cast<Wrapping>(b));
    case Op::Div: return b == 0 ? 0 : a / b;
    case Op::FloorDiv: return b == 0 ? 0 : a / b - borrows;
    case Op::Fmod: return rest;
    case Op::Remainder: return borrows ? rest + b : rest;
    case Op::Min: return a < b ? a : b;
    case Op::Max: return a > b ? a : b;
    case Op::Pow: return power(a, b);
    case Op::Neg: return -a;
    case Op::Abs: return a < 0 ? -a : a;
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::Not: return ~a;
    case Op::ShiftLeft: return shifts_out ? 0 : a << b;
    case Op::ShiftRight: return a >> (shifts_out ? 127 : b);
    case Op::Popcount: return std::popcount(static_cast<uint32_t>(a));
    default: fail("the interpreter has no {} of integers", op);
  }
}

}  // namespace

Number read_element(const void* memory, int64_t offset, DType dtype) {
  uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const char*>(memory) + offset * bytes_of(dtype), bytes_of(dtype));
  return from_bits(bits, dtype);
}

void write_element(void* memory, int64_t offset, DType dtype, const Number& number) {
  const uint64_t bits = to_bits(number, dtype);
  std::memcpy(static_cast<char*>(memory) + offset * bytes_of(dtype), &bits, bytes_of(dtype));
}

Number poison(DType dtype) { return is_float(dtype) ? NAN : convert(0x5555555555555555, dtype); }

Number apply(Op op, DType dtype, DType from, std::span<const Number> in, int32_t& fault) {
  const Number &first = in.front(), &second = in[in.size() > 1 ? 1 : 0];
  const bool are_equal = is_float(from) ? as_real(first) == as_real(second) : first == second;
  switch (op) {
    case Op::Cast:
      return convert(from == DType::U64 && is_float(dtype) ? as_real(first, from) : first, dtype);
    case Op::Bitcast: return from_bits(to_bits(first, from), dtype);
    case Op::Select: return convert(in[as_real(first) != 0 ? 1 : 2], dtype);
    case Op::Equal: return int64_t{are_equal};
    case Op::Less: return int64_t{is_less(first, second, from)};
    case Op::LessEqual: return int64_t{are_equal || is_less(first, second, from)};
    case Op::Random: {
      std::mt19937_64 bits(hash_combine(std::get<int64_t>(first), std::get<int64_t>(second)));
      return std::ldexp(static_cast<double>(bits() >> 40), -24);
    }
    case Op::Assert:
      if (as_real(first) == 0)
        fault =
            static_cast<int>(from == DType::Bool ? Fault::FailedAssertion : Fault::DivisionByZero);
      return int64_t{as_real(first) != 0};
    default: break;
  }
  if (is_float(from))
    return convert(on_reals(op, as_real(first), as_real(second), as_real(in.back())), dtype);
  if (op == Op::Not && dtype == DType::Bool) return int64_t{as_real(first) == 0};
  const auto wide = [&](const Number& number) -> Wide {
    const int64_t whole = std::get<int64_t>(number);
    return from == DType::U64 ? Wide{static_cast<uint64_t>(whole)} : whole;
  };
  const Wide result = on_integers(op, wide(first), wide(second), 8 * bytes_of(from));
  return convert(static_cast<int64_t>(result), dtype);
}

int64_t checked(const Number& index, int64_t extent, bool matters, bool clamps, int32_t& fault) {
  const int64_t position = std::get<int64_t>(index);
  if (position >= 0 && position < extent) return position;
  if (matters && !clamps) fault = static_cast<int>(Fault::IndexOutOfRange);
  return clamps ? std::max<int64_t>(extent - 1, 0) : 0;
}

std::vector<Number> scanned(Combiner combiner, DType dtype, std::span<const Number> row) {
  const DType wide = is_float(dtype) ? DType::F64 : dtype;
  std::vector<Number> running;
  Number total = convert(neutral(combiner, dtype), wide);
  int32_t no_fault = 0;
  for (const Number& element : row) {
    total = apply(joining_op(combiner), wide, wide, std::array{total, element}, no_fault);
    running.push_back(convert(total, dtype));
  }
  return running;
}

Number reduced(Combiner combiner, DType dtype, std::span<const Number> row) {
  if (!finds_index(combiner))
    return row.empty() ? convert(neutral(combiner, dtype), dtype)
                       : scanned(combiner, dtype, row).back();
  int64_t best = 0;
  for (int64_t i = 1; i < std::ssize(row) && !std::isnan(as_real(row[best])); ++i) {
    const bool wins = combiner == Combiner::ArgMax ? is_less(row[best], row[i], dtype)
                                                   : is_less(row[i], row[best], dtype);
    if (wins || std::isnan(as_real(row[i]))) best = i;
  }
  return best;
}

Number of_rank(int64_t rank, std::vector<Number> row) {
  std::ranges::sort(row);
  return row.empty() ? Number() : row[std::clamp<int64_t>(rank, 0, std::ssize(row) - 1)];
}

std::vector<Number> order_of(std::span<const Number> row) {
  std::vector<int> order = sequence(row.size());
  std::ranges::stable_sort(order, {}, [&](int position) { return row[position]; });
  return mapped(order, [](int position) { return Number(int64_t{position}); });
}

std::vector<Number> fourier_part(bool is_imaginary, DType dtype, std::span<const Number> re,
                                 std::span<const Number> im, int64_t count) {
  const auto roots = mapped(sequence(re.size()), [&](int k) {
    return std::polar(1.0, -2 * std::numbers::pi * k / static_cast<double>(re.size()));
  });
  return mapped(sequence(count), [&](int frequency) {
    std::complex<double> sum;
    for (size_t k = 0; k < re.size(); ++k)
      sum += std::complex(as_real(re[k]), as_real(im[k])) * roots[k * frequency % re.size()];
    return convert(is_imaginary ? sum.imag() : sum.real(), dtype);
  });
}

int64_t bisected(int64_t count, const std::function<bool(int64_t)>& goes_right) {
  int64_t low = 0;
  for (int64_t high = count; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (goes_right(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

Number dot(DType dtype, std::span<const Number> a, std::span<const Number> b) {
  double real = 0;
  uint64_t whole = 0;
  for (size_t k = 0; k < a.size(); ++k) {
    if (is_float(dtype)) {
      real += as_real(a[k]) * as_real(b[k]);
    } else {
      whole += static_cast<uint64_t>(std::get<int64_t>(a[k])) * std::get<int64_t>(b[k]);
    }
  }
  return convert(is_float(dtype) ? Number(real) : static_cast<int64_t>(whole), dtype);
}

}  // namespace flyback::interpreter

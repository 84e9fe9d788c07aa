// Operations on single elements. Graphs map them over tensors; loops apply them to scalars.
#pragma once

#include <string_view>
#include <variant>

#include "base/dtype.h"

namespace flyback {

// Each entry: the enumerator, the function's name in kernels, its rough cost, and whether it sees
// its operands exactly. The others are arithmetic steps, whose operands may be wider than declared.
#define FLYBACK_OPS(X)                   \
  X(Cast, "cast", 1, true)               \
  X(Bitcast, "bitcast", 0, true)         \
  X(Add, "add", 1, false)                \
  X(Sub, "sub", 1, false)                \
  X(Mul, "mul", 1, false)                \
  X(Fma, "multiply_add", 1, false)       \
  X(Div, "divide", 4, false)             \
  X(FloorDiv, "floor_divide", 8, true)   \
  X(Fmod, "truncated_rest", 8, true)     \
  X(Remainder, "floored_rest", 8, true)  \
  X(Min, "minimum", 1, true)             \
  X(Max, "maximum", 1, true)             \
  X(Pow, "power", 16, true)              \
  X(Neg, "negate", 1, false)             \
  X(Abs, "absolute", 1, false)           \
  X(And, "bit_and", 1, true)             \
  X(Or, "bit_or", 1, true)               \
  X(Xor, "bit_xor", 1, true)             \
  X(Not, "bit_not", 1, true)             \
  X(ShiftLeft, "shift_left", 1, true)    \
  X(ShiftRight, "shift_right", 1, true)  \
  X(Popcount, "count_bits", 1, true)     \
  X(Equal, "equal", 1, true)             \
  X(Less, "less", 1, true)               \
  X(LessEqual, "less_equal", 1, true)    \
  X(Select, "select", 1, true)           \
  X(Floor, "floor", 1, true)             \
  X(Ceil, "ceil", 1, true)               \
  X(Round, "round", 1, true)             \
  X(Trunc, "trunc", 1, true)             \
  X(Sqrt, "sqrt", 4, false)              \
  X(Rsqrt, "rsqrt", 4, false)            \
  X(Exp, "exp", 6, false)                \
  X(Exp2, "exp2", 6, false)              \
  X(Expm1, "expm1", 12, false)           \
  X(Log, "log", 12, false)               \
  X(Log2, "log2", 12, false)             \
  X(Log10, "log10", 12, false)           \
  X(Log1p, "log1p", 12, false)           \
  X(Sin, "sin", 16, true)                \
  X(Cos, "cos", 16, true)                \
  X(Tan, "tan", 16, true)                \
  X(Asin, "asin", 16, true)              \
  X(Acos, "acos", 16, true)              \
  X(Atan, "atan", 16, false)             \
  X(Atan2, "atan2", 16, false)           \
  X(Sinh, "sinh", 16, false)             \
  X(Cosh, "cosh", 16, false)             \
  X(Tanh, "tanh", 12, false)             \
  X(Asinh, "asinh", 16, false)           \
  X(Acosh, "acosh", 16, true)            \
  X(Atanh, "atanh", 16, true)            \
  X(Erf, "erf", 16, false)               \
  X(Erfc, "erfc", 24, false)             \
  X(Lgamma, "lgamma", 32, true)          \
  X(LogAddExp, "log_add_exp", 24, false) \
  X(Hypot, "hypot", 12, false)           \
  X(Copysign, "copysign", 1, true)       \
  X(Sigmoid, "sigmoid", 8, false)        \
  X(Random, "random_uniform", 64, true)  \
  X(Assert, "require", 1, true)

/// `Div` truncates integers. `Random` takes a key and a counter, and is uniform in [0, 1).
/// `Cast` to e4m3 saturates. `Assert` reports an error if its operand is false, or is a divisor
/// that is zero.
enum class Op : uint8_t {
#define FLYBACK_ENUMERATOR(id, ...) id,
  FLYBACK_OPS(FLYBACK_ENUMERATOR)
#undef FLYBACK_ENUMERATOR
};

struct OpTraits {
  std::string_view name;
  int cost;
  bool exact;
};
const OpTraits& traits(Op op);
inline std::string_view name_of(Op op) { return traits(op).name; }

/// How a reduction, a scan or a scatter joins elements. On bool, `Sum` and `Max` mean "any".
/// The last three carry tuples, and only reduce. `Moments` gives the mean and the sum of squared
/// deviations from it. `ArgMax` and `ArgMin` give the value and its index, and prefer a NaN, and
/// then the first of equals.
enum class Combiner : uint8_t { Sum, Product, Min, Max, LogSumExp, Moments, ArgMin, ArgMax };
std::string_view name_of(Combiner combiner);
inline bool finds_index(Combiner combiner) { return combiner >= Combiner::ArgMin; }
/// The operation that joins two values.
Op joining_op(Combiner combiner);
/// Whether atomics can join such values, with a result that does not depend on their order.
bool has_atomics(Combiner combiner, DType dtype);

/// A constant element: an integer or bool, or a float. A uint64 is held by its bits.
using Number = std::variant<int64_t, double>;
double as_real(const Number& number, DType dtype = DType::I64);
/// The value that `number` has after a cast to `dtype`.
Number convert(const Number& number, DType dtype);
/// The smallest and largest value of a type. Floats give infinities.
Number lowest(DType dtype);
Number highest(DType dtype);
/// What a reduction of no elements gives.
Number neutral(Combiner combiner, DType dtype);
/// The largest finite value of a floating type.
double largest_finite(DType dtype);

}  // namespace flyback

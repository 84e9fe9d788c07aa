// Python's arithmetic on numbers that depend on sizes. The host evaluates it, floats included.
#pragma once

#include <string_view>

#include "symbolic/expr.h"

namespace flyback::symbolic {

struct Fraction {
  Expr above, below = 1;
};

/// A Python int, bool or float.
struct PyNumber {
  // NOLINTNEXTLINE(google-explicit-constructor): an int is just its formula.
  PyNumber(Expr integer) : value(integer), fraction(Fraction{integer}) {}
  static PyNumber real(double constant);

  Expr value;  ///< The integer, or the bits of the float.
  bool is_float = false;
  /// Its value, unless a step before the last has rounded. `int(n / 2)` thus stays `n // 2`.
  std::optional<Fraction> fraction;
};

/// `function` is named as in Python's `operator` and `math` modules or its builtins, such as
/// `floordiv`, `log2` or `max`. Gives nothing if it is unknown, or does not take such arguments.
std::optional<PyNumber> apply_python(std::string_view function,
                                     const std::vector<PyNumber>& arguments);

}  // namespace flyback::symbolic

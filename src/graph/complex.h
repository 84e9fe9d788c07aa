// Builds the nodes for complex numbers, which are pairs of real values.
#pragma once

#include <functional>

#include "graph/graph.h"

namespace flyback::graph {

struct Complex {
  Value re, im = {};  ///< A real number may lack `im`.

  /// Zeros, if it has none.
  Value imaginary() const;
  /// Applies a function that is linear, such as a view, to both parts.
  Complex each(const std::function<Value(Value)>& function) const;
  /// The parts side by side, along a new last axis.
  Value interleaved() const;
  static Complex from_interleaved(Value pairs);
};

Complex operator*(const Complex& a, const Complex& b);
Complex conjugate(const Complex& z);
Complex from_polar(Value length, Value angle);

/// Cuts the axis short, or adds zeros.
Complex cut_or_padded(const Complex& z, int axis, Expr length);
/// Along the last axis, whose size is static, and without any scaling.
Complex fourier(const Complex& z, bool is_inverse = false);

}  // namespace flyback::graph

// Complex numbers, which exist only during import. A complex tensor is the real one that
// `view_as_real` shows, with `Layout::is_complex` set.
#pragma once

#include "import/call.h"

namespace flyback::import {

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

bool is_complex(const Argument& argument);
/// Whether any argument or result is complex.
bool has_complex(const Call& call);
/// Any tensor or number, with parts of `dtype`.
Complex complex_operand(const Call& call, const Argument& argument, DType dtype);
Tensor complex_constant(graph::Graph& graph, double re, double im);
/// The shape that PyTorch shows for a layout.
Shape shape_without_parts(const Layout& layout);
/// As `Call::give`. If the result is to be real, it is the real part.
void give_complex(Call& call, const Complex& z);

}  // namespace flyback::import

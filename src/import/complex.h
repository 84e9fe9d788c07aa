// Complex tensors, which exist only during import. One is the real tensor that `view_as_real`
// shows, with `Layout::is_complex` set.
#pragma once

#include "graph/complex.h"
#include "import/call.h"

namespace flyback::import {

using graph::Complex;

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

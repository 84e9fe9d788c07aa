// Looks into elementwise expressions, through the views between their steps.
//
// Equal nodes are one, and views of views merge. So two values that these functions reach hold the
// same elements if they compare equal.
#pragma once

#include "graph/graph.h"

namespace flyback::graph {

/// What the value is a plain view of, or else the value itself.
Value under_view(Value value);
/// The index into that of each of the value's positions.
Indices indices_under_view(Value value);
/// The operands of the value's last step, at the value's own positions, if that step is `op`.
std::vector<Value> operands_of(Value value, Op op);

/// Whether all its elements are known to be this number.
bool is_filled_with(Value value, double number);
/// False if it is known to be the same all along the axis.
bool varies_along(Value value, int axis);
/// Whether it is known to count up or down along the axis, so that no number comes twice.
bool counts_along(Value value, int axis);
/// Undoes broadcasting: each axis along which it does not vary gets size 1.
Value unbroadcast(Value value);

}  // namespace flyback::graph

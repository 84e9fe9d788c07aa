// What can be told about how a value changes along its axes.
#pragma once

#include "graph/graph.h"

namespace flyback::graph {

/// False if it is known to be a broadcast along the axis.
bool varies_along(Value value, int axis);
/// Whether it is known to count up or down along the axis, so that no number comes twice.
bool counts_along(Value value, int axis);

}  // namespace flyback::graph

// Seeing a tensor's bytes as another dtype.
#pragma once

#include "graph/graph.h"

namespace flyback::import {

/// The last axis grows or shrinks to give `shape`.
graph::Value reinterpreted(graph::Value x, DType dtype, const Shape& shape);

}  // namespace flyback::import

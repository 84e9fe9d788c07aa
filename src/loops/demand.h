// How each value of a graph is used, which decides whether and how it is stored.
#pragma once

#include "graph/graph.h"

namespace flyback::loops {

struct Demand {
  int readers = 0;                 ///< The nodes that read it, directly or through views.
  bool repeated = false;           ///< A view shows some of its elements more than once.
  Shape strides;                   ///< The layout that a later user wants it in, if any.
  bool is_mostly_skipped = false;  ///< It is a mask that attention reads only in rows with holes.
};

/// One for each node.
std::vector<Demand> find_demands(const graph::Graph& graph);

}  // namespace flyback::loops

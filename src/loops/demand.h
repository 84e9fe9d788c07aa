// How each value of a graph is used, which decides whether and how it is stored.
#pragma once

#include "graph/graph.h"

namespace flyback::loops {

struct Demand {
  int readers = 0;                 ///< The nodes that read it, directly or through views.
  double coverage = 0;             ///< The sum of the shares of it that they read.
  int64_t copies = 1;              ///< How often a short last axis repeats each element.
  bool repeated = false;           ///< A view repeats some of its elements in another way.
  Shape strides;                   ///< The layout that a later user wants it in, if any.
  bool is_mostly_skipped = false;  ///< It is a mask that attention reads only in rows with holes.

  void add_readers(int count, double share) { readers += count, coverage += share; }
};

/// One for each node.
std::vector<Demand> find_demands(const graph::Graph& graph);

}  // namespace flyback::loops

// The meaning of each primitive of the graph, on whole arrays.
#pragma once

#include "interpreter/steps.h"

namespace flyback::interpreter {

/// A value's elements, in row-major order.
using Array = std::vector<Number>;

/// The results of a graph's nodes so far.
class Arrays {
 public:
  explicit Arrays(const graph::Graph& graph) : results_(graph.nodes().size()) {}

  /// The graph must be `spelled_out`.
  void compute(const graph::Node& node, const Frame& frame);
  void set(const graph::Node& node, Array array) { results_[node.id] = {std::move(array)}; }
  /// These take a loop's `LoopEnd`, whose results are always those of the turns so far.
  void start_loop(const graph::Node& end, const Frame& frame);
  void begin_turn(const graph::Node& end, const Frame& frame);
  void end_turn(const graph::Node& end, const Frame& frame);
  /// Poison, if its node is on a branch that was not taken.
  const Array& of(graph::Value value, const Frame& frame);

 private:
  std::vector<std::vector<Array>> results_;
};

/// Calls `visit` with each position of the shape, in row-major order.
void for_each_position(const Shape& shape, const Frame& frame,
                       const std::function<void(const std::vector<int64_t>&)>& visit);

/// With attention and quantized Bs as the lighter primitives that define them.
graph::GraphPtr spelled_out(const graph::Graph& graph);
/// The format in which a quantized B is taken exactly, as kernels may take it.
graph::OperandFormat without_rounding(graph::OperandFormat format);
/// The number of groups, if the row lies past the last.
int64_t group_of(int64_t row, const Array& ends);

}  // namespace flyback::interpreter

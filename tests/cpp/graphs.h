// Builds small graphs for the stages' tests, and compares their values.
#pragma once

#include <gmock/gmock.h>

#include <random>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "interpreter/nodes.h"

namespace flyback {

class WithGraph : public testing::Test {
 protected:
  graph::Value input(const Shape& shape, DType dtype = DType::BF16, Role role = Role::Tensor) {
    auto& parameters = graph_.signature.parameters;
    parameters.push_back(
        {.name = "x", .role = role, .spec = {dtype, shape, contiguous_strides(shape)}});
    return graph_.add(graph::Input{static_cast<int>(parameters.size()) - 1}, {}, {{dtype, shape}});
  }

  void write_first_input(graph::Value value) {
    graph_.signature.parameters[0].written = true;
    graph_.writes.push_back({0, value});
  }

  const graph::Graph& returning(graph::Value result) {
    graph_.signature.outputs = {
        {result.dtype(), result.shape(), contiguous_strides(result.shape())}};
    graph_.outputs = {{0, result}};
    return graph_;
  }

  /// For seeded inputs that are whole numbers from 0 to 7, and sizes at their hints.
  static std::vector<double> result_of(const graph::Graph& given) {
    const graph::GraphPtr graph = interpreter::spelled_out(given);
    int32_t fault = 0;
    interpreter::Frame frame{.fault = fault};
    for (const Expr size : graph->signature.sizes()) frame.sizes[size] = size.hint();
    interpreter::Arrays arrays(*graph);
    for (const graph::Node& node : graph->nodes()) {
      const auto* input = node.as<graph::Input>();
      if (input == nullptr) {
        arrays.compute(node, frame);
        continue;
      }
      std::mt19937 random(input->parameter);
      arrays.set(node, mapped(sequence(graph::Value{&node}.count().hint()), [&](int) {
                   return convert(static_cast<int64_t>(random() % 8), node.results[0].dtype);
                 }));
    }
    return mapped(arrays.of(graph->outputs[0].value, frame),
                  [](const Number& number) { return as_real(number); });
  }

  /// A pass has changed the graph, but not its result.
  void expect_same_result(const graph::GraphPtr& changed, double tolerance = 0) const {
    ASSERT_NE(changed, nullptr);
    EXPECT_THAT(result_of(*changed),
                testing::Pointwise(testing::DoubleNear(tolerance), result_of(graph_)));
  }

  graph::Graph graph_;
};

}  // namespace flyback

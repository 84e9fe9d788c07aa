// Algebra on the graph, which knows nothing of any model or device. Each pass is one file. It
// returns a new graph, or null if it has nothing to change.
#pragma once

#include <functional>

#include "graph/graph.h"

namespace flyback::rewrite {

/// What is known of the numbers in a tensor.
struct ValueRange {
  double low, high;
  bool whole;  ///< All are whole numbers.
  // These are only known of a frozen vector of integers.
  bool is_balanced = false;  ///< Each number from `low` to `high` occurs equally often.
  bool is_ascending = false;
  bool is_e2m1 = false;  ///< It is a frozen vector of the numbers of e2m1's 16 codes.
};

/// A slow path, and why it was taken, for `flyback explain` to point out.
struct Remark {
  OriginRef origin;
  std::string message;
};

struct Context {
  /// Looks at a frozen weight. The program is then only right for weights within that range.
  std::function<ValueRange(const Parameter&)> range_of = {};
  std::vector<Remark>* remarks = nullptr;

  void remark(const graph::Node& node, std::string message) const {
    if (remarks != nullptr) remarks->push_back({node.origin, std::move(message)});
  }
};

/// Makes attention of a product, an elementwise function, a softmax and another product.
graph::GraphPtr recognise_attention(const graph::Graph& graph, const Context& context);
/// Computes only the part of each value that something reads.
graph::GraphPtr narrow(const graph::Graph& graph, const Context& context);
/// Makes a GEMM of a sum over the product of two broadcast factors.
graph::GraphPtr find_gemms(const graph::Graph& graph, const Context& context);
/// Spells each sort over integer keys, in the way that suits its length and how much of it is read.
graph::GraphPtr expand_sorts(const graph::Graph& graph, const Context& context);
/// Drops the sort around grouped GEMMs with so few rows that each may as well pick its matrix.
graph::GraphPtr unsort_experts(const graph::Graph& graph, const Context& context);
/// Where each of many vectors meets a matrix that an index picks, as in MoE, makes the matrices B.
/// If many share one, sorts the vectors into a grouped GEMM.
graph::GraphPtr group_experts(const graph::Graph& graph, const Context& context);
/// Multiplies the codes of a convolution whose image and weights are both dequantized from int8, as
/// PT2E leaves them, and applies the zero point and the scales to the sums.
graph::GraphPtr recognise_int8_convolutions(const graph::Graph& graph, const Context& context);
/// Gives a GEMM whose B is dequantized the codes, scales and zero points themselves. Frozen codes
/// are packed in the fewest bits that their values need.
graph::GraphPtr recognise_quantized(const graph::Graph& graph, const Context& context);
/// Makes two GEMMs of one whose halves are multiplied, as in GEGLU or a fused gate and up, so that
/// the product becomes their epilogue.
graph::GraphPtr split_gates(const graph::Graph& graph, const Context& context);
/// Splits what an attention does to its scores into a scale, a `score_mod`, a bias, and the key
/// ranges that its masks leave.
graph::GraphPtr split_scores(const graph::Graph& graph, const Context& context);

/// All of the passes above, in order.
graph::GraphPtr rewrite(const graph::Graph& graph, const Context& context);

}  // namespace flyback::rewrite

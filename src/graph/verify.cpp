#include "base/error.h"
#include "base/util.h"
#include "graph/graph.h"

namespace flyback::graph {
namespace {

Shape without_last(const Shape& shape) { return {shape.begin(), shape.end() - 1}; }

bool all_shaped(std::span<const Value> values, const Shape& shape) {
  return std::ranges::all_of(values, [&](Value value) { return value.shape() == shape; });
}

bool all_ranked(std::span<const Value> values, int rank) {
  return std::ranges::all_of(values, [&](Value value) { return value.rank() == rank; });
}

bool index_operands_fit(std::span<const Value> indices, const Shape& extents, const Shape& shape) {
  return indices.size() == extents.size() && all_shaped(indices, shape) &&
         std::ranges::all_of(indices, [](Value index) { return index.dtype() == DType::I64; });
}

bool is_well_formed(const Node& node) {
  const std::span<const Value> in = node.operands;
  if (node.results.empty()) return in.empty() || in[0].count() == 1;
  const Type& out = node.results[0];
  return std::visit(
      Overloaded{[&](const Map&) { return !in.empty() && all_shaped(in, out.shape); },
                 [&](const Reindex& p) {
                   return in[0].dtype() == out.dtype && std::ssize(p.map.indices) == in[0].rank() &&
                          index_operands_fit(in.subspan(1), p.extents, out.shape);
                 },
                 [&](const Scatter& p) {
                   return in[0].type() == out && in[1].dtype() == out.dtype &&
                          std::ssize(p.map.indices) == in[0].rank() &&
                          index_operands_fit(in.subspan(2), p.extents, in[1].shape());
                 },
                 [&](const Reduce&) {
                   return in[0].rank() > 0 && without_last(in[0].shape()) == out.shape;
                 },
                 [&](const Scan&) { return in[0].rank() > 0 && in[0].type() == out; },
                 [&](const Sort&) { return in[0].rank() == 2 && node.results.size() == 2; },
                 [&](const Rank&) { return in[0].rank() == 2 && !is_float(in[0].dtype()); },
                 [&](const Contraction& p) {
                   return all_ranked(in, 3) && in[0].size(0) == in[1].size(0) &&
                          in[0].size(2) == in[1].size(2) * codes_per_element(p.packing) &&
                          out.shape == Shape{in[0].size(0), in[0].size(1), in[1].size(1)};
                 },
                 [&](const Attention&) {
                   const Expr b = out.shape[0], h = out.shape[1], q = out.shape[2],
                              k = in[1].size(2);
                   return all_ranked(in, 4) && in[1].shape() == Shape{b, h, k, in[0].size(3)} &&
                          in[2].shape() == Shape{b, h, k, out.shape[3]} &&
                          all_shaped(in.subspan(3), {b, h, q, k});
                 },
                 [&](const Stage&) { return in[0].type() == out; },
                 [&](const auto&) { return in.empty(); }},
      node.primitive);
}

}  // namespace

void verify(const Node& node) {
  if (is_well_formed(node)) return;
  fail("operands of the types {} cannot give {}",
       join(mapped(node.operands, [](Value operand) { return operand.type(); })),
       join(node.results));
}

}  // namespace flyback::graph

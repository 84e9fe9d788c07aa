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

/// Whether each is absent or has this shape.
bool given_are_shaped(std::initializer_list<Value> values, const Shape& shape) {
  return std::ranges::all_of(values, [&](Value value) { return !value || value.shape() == shape; });
}

bool fits(const Contraction& how, const GemmOperands<Value>& in, const Type& out) {
  if (!all_ranked(std::array{in.a, in.b}, 3)) return false;
  const OperandFormat& format = how.b_format;
  const Expr batches = in.a.size(0), m = in.a.size(1), k = in.a.size(2), n = in.b.size(1);
  const Expr matrices = in.b.size(0);
  const bool has_blocks = in.zero_points || in.scales || in.offsets;
  return out.shape == Shape{batches, m, n} && k == in.b.size(2) * format.codes_per_element() &&
         batches == (in.group_ends ? 1 : matrices) &&
         given_are_shaped({in.group_ends}, {matrices}) && (format.is_quantized() || !has_blocks) &&
         given_are_shaped({in.zero_points, in.scales, in.offsets},
                          {matrices, n / format.block.n, k / format.block.k}) &&
         format.has_table() == static_cast<bool>(in.table) &&
         given_are_shaped({in.table}, {1, 1, 16}) &&
         given_are_shaped({in.a_scales}, {batches, m, k / format.block.k}) &&
         how.k_ranges.has_value() == (in.k_begin && in.k_end) &&
         given_are_shaped({in.k_begin, in.k_end}, {batches, m, 1});
}

bool fits(const AttentionOperands<Value>& in, const std::vector<Type>& out) {
  if (!all_ranked(std::array{in.q, in.k, in.v}, 4) || out.size() != 2) return false;
  const Expr b = in.q.size(0), h = in.q.size(1), queries = in.q.size(2), keys = in.k.size(2);
  return in.k.shape() == Shape{b, h, keys, in.q.size(3)} &&
         in.v.shape() == Shape{b, h, keys, out[0].shape.at(3)} &&
         given_are_shaped({in.score_mod, in.bias}, {b, h, queries, keys}) &&
         given_are_shaped({in.key_begin, in.key_end, in.needs_bias}, {b, h, queries, 1}) &&
         out[1].shape == Shape{b, h, queries};
}

/// Whether an expression of the score stays on its way to a `score_mod`.
bool may_use_score(const Node& node, Value operand) {
  const Value result{&node};
  if (const auto* how = result.as<Attention>())
    return how->named(node.operands).score_mod == operand;
  return (result.as<Map>() != nullptr && !node.has_effect()) ||
         (result.as<Reindex>() != nullptr && node.operands.size() == 1);
}

bool is_well_formed(const Node& node) {
  const std::span<const Value> in = node.operands;
  for (const Value operand : in) {
    if (operand.node->uses_score && !may_use_score(node, operand)) return false;
  }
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
                 [&](const Order&) {
                   return in[0].rank() == 2 && out == Type{DType::I32, in[0].shape()} &&
                          (in[0].dtype() == DType::I32 || in[0].dtype() == DType::I64);
                 },
                 [&](const Search&) {
                   return all_ranked(in, 2) && in[0].dtype() == in[1].dtype() &&
                          in[0].size(0) == in[1].size(0) && out == Type{DType::I64, in[1].shape()};
                 },
                 [&](const Fourier&) {
                   return in[0].rank() > 0 && in[0].size(-1).is_constant() &&
                          in.back().type() == in[0].type() && node.results.size() == 2 &&
                          without_last(in[0].shape()) == without_last(out.shape);
                 },
                 [&](const SegmentReduce&) {
                   return in[0].rank() == 2 && all_shaped(in.subspan(1), {out.shape.at(0)}) &&
                          out == Type{in[0].dtype(), {out.shape[0], in[0].size(1)}};
                 },
                 [&](const Contraction& p) { return fits(p, p.named(node.operands), out); },
                 [&](const Attention& p) { return fits(p.named(node.operands), node.results); },
                 [&](const LoopBegin& p) {
                   return in.size() + 1 == node.results.size() && p.carried <= std::ssize(in);
                 },
                 [&](const LoopEnd&) {
                   return in.size() == node.results.size() + 1 && in[0].as<LoopBegin>() != nullptr;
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

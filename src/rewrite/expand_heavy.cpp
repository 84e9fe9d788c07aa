#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

constexpr int kWidestHead = 256;

bool has_attention_kernel(const Target& target, const std::vector<Value>& operands) {
  const auto fits = [&](Expr width) {
    return width.is_constant() && width->value > 1 && width->value <= kWidestHead &&
           (!target.is_cuda() || width->value % 8 == 0);
  };
  const DType dtype = operands[0].dtype();
  return (is_half(dtype) || (!target.is_cuda() && dtype == DType::F32)) &&
         fits(operands[0].size(3)) && fits(operands[2].size(3));
}

/// Whether a tile of it would be mostly empty, as for a depthwise convolution.
bool is_thin_product(const Node& node) {
  if (!std::holds_alternative<Contraction>(node.primitive)) return false;
  const Value left = node.operands[0], right = node.operands[1];
  return left.size(2)->high < 4 || right.size(1)->high < 4 || left.dtype() == DType::Bool;
}

}  // namespace

GraphPtr expand_heavy(const Graph& graph, const Context& context) {
  const auto lacks_kernel = [&](const Node& node) {
    return std::holds_alternative<Attention>(node.primitive) &&
           !has_attention_kernel(context.target, node.operands);
  };
  if (!needs_any(graph, lacks_kernel) && !needs_any(graph, is_thin_product)) return nullptr;
  const GraphPtr spelled =
      rebuild(graph, [&](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
        if (!lacks_kernel(old)) return {};
        const auto& how = std::get<Attention>(old.primitive);
        return {spelled_attention(in[0], in[1], in[2], in.size() > 3 ? in[3] : Value(), how)};
      });
  return rebuild(*spelled, [](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
    if (!is_thin_product(old)) return {};
    const auto& [dtype, shape] = old.results[0];
    return {
        reshape(sum(cast(unsqueeze(in[0], 2), dtype) * cast(unsqueeze(in[1], 1), dtype)), shape)};
  });
}

}  // namespace flyback::rewrite

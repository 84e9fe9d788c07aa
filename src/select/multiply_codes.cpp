#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/dequantized.h"
#include "select/operand_layout.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

bool has_8_bit_weights(const Node& node, const Context& context) {
  const auto* how = node.as<Contraction>();
  if (how == nullptr || how->window) return false;
  const GemmOperands<Value> in = how->named(node.operands);
  const OperandFormat::Codes codes = how->b_format.codes;
  const bool has_instruction = codes == OperandFormat::Codes::E4M3
                                   ? context.target.chip().has.fp8_mma
                                   : codes == OperandFormat::Codes::Int8;
  // With few rows the weights' bytes set the pace, whatever A's type is.
  return has_instruction && in.scales && !in.zero_points && !in.offsets && !in.a_scales &&
         !in.group_ends && !is_looked_up(in.b) && !in.a.is_constant() &&
         GemmProblem::of(*how, in, context.few_rows).most_m > kSkinnyRows;
}

/// Each row's scale of B, or each block's, in float32.
Value scales_by_row(const OperandFormat& format, const GemmOperands<Value>& in) {
  return reindex(cast(in.scales, DType::F32), with_size(in.scales.shape(), 1, in.b.size(1)),
                 [&](const Indices& at) { return with_size(at, 1, at[1] / format.block.n); });
}

/// `((a - z) * s) @ (b * t)^T = (a @ b^T - z * sum(b)) * s * t^T`
Value with_row_scales(const OperandFormat& format, const GemmOperands<Value>& in,
                      const Context& context) {
  const auto a = rewrite::dequantized_in_rows(in.a, context, in.b.dtype());
  if (!a || format.block.k > rewrite::kLongestInt8K || (a->zero_points && !in.b.is_constant()))
    return {};
  Value sums = cast(contract(a->codes, in.b), DType::F32);
  if (a->zero_points) sums = sums - a->zero_points * transpose(sum(cast(in.b, DType::F32)));
  return sums * (a->scales * transpose(scales_by_row(format, in)));
}

Value with_block_scales(const OperandFormat& format, const GemmOperands<Value>& in,
                        const Context& context) {
  const auto a = rewrite::dequantized_in_float8_blocks(in.a, context);
  if (!a) return {};
  const Contraction how{.b_format = {.codes = format.codes, .block = {1, format.block.k}}};
  const GemmOperands<Value> codes{
      .a = a->codes, .b = in.b, .scales = scales_by_row(format, in), .a_scales = a->scales};
  const bool fits = streaming_refusal(GemmProblem::of(how, codes, 0), context.target).empty();
  return fits ? gemm(how, codes) : Value();
}

}  // namespace

GraphPtr multiply_codes(const Graph& graph, const Context& context) {
  const auto matches = [&](const Node& node) { return has_8_bit_weights(node, context); };
  return replace(graph, matches, [&](const Node& old, const std::vector<Value>& operands) {
    const Contraction& how = *old.as<Contraction>();
    const GemmOperands<Value> in = how.named(operands);
    const OperandFormat& format = how.b_format;
    const bool has_blocks = format.block.k == rewrite::kFloat8Block && is_float8(in.b.dtype());
    Value product = in.b.size(2) == format.block.k ? with_row_scales(format, in, context) : Value();
    if (!product && has_blocks) product = with_block_scales(format, in, context);
    return product ? std::vector{product} : std::vector<Value>();
  });
}

}  // namespace flyback::select

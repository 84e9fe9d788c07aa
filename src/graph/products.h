// Builds the heavy primitives, and spells out in lighter ones what their descriptors mean.
#pragma once

#include "graph/graph.h"

namespace flyback::graph {

DType accumulator_of(DType dtype);

/// One `Contraction` node.
Value gemm(Contraction how, const GemmOperands<Value>& operands);
/// A [..., M, K] times B [..., N, K], broadcast over the leading axes, in the accumulator's dtype.
Value contract(Value a, Value b, Contraction how = {});

/// The float32 numbers that int32 codes of e2m1 stand for.
Value e2m1_numbers(Value codes);
/// Integer codes [..., K] in a format of 4 bits.
Value pack_nibbles(const OperandFormat& format, Value codes);
/// A quantized B's codes, one to an element.
Value unpacked_codes(const OperandFormat& format, Value b);
/// A zero point, scale or offset for each element of its block.
Value spread_over_block(const OperandFormat& format, Value per_block);
/// The numbers that B stands for, as [batch, N, K].
Value dequantized_b(const OperandFormat& format, const GemmOperands<Value>& operands);
/// A times its scales, in float32. One without scales stays as it is.
Value dequantized_a(const OperandFormat& format, const GemmOperands<Value>& operands);

struct Attended {
  Value output, log_sum_exp;
};
/// One `Attention` node.
Attended attention(Attention how, const AttentionOperands<Value>& operands);
/// The expression, computed on `scores` in place of the `Score` leaf.
Value applied(Value score_mod, Value scores);
/// What its softmax is taken of, as [batch, heads, queries, keys].
Value attention_scores(const Attention& how, const AttentionOperands<Value>& operands);
/// Attention from two GEMMs and a softmax.
Attended unfused_attention(const Attention& how, const AttentionOperands<Value>& operands);
/// The `Score` leaf for these queries and keys.
Value score_leaf(Value q, Value k);
/// A formula of the axes of `q`, as `key_begin` or `key_end`.
Value key_bound(Value q, Expr formula);

}  // namespace flyback::graph

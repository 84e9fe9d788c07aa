// Whole layers that PyTorch has one operator for: `torch.nn`'s transformer, and a mixture of
// experts.
#include <cmath>

#include "base/error.h"
#include "base/util.h"
#include "graph/products.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

Value projected(const Call& c, Value x, Value weight, Value bias) {
  return cast(contract(x, weight, {.tf32 = c.context.tf32_products}) + bias, x.dtype());
}

/// Where a query may not see a key, to be broadcast over [batch, heads, queries, keys].
Value hidden_keys(const Call& c) {
  constexpr int kPerKey = 1;
  const Value mask = cast(c.tensor("mask"), DType::Bool);
  return c.integer("mask_type", 0) == kPerKey ? unsqueeze(unsqueeze(mask, 1), 1) : mask;
}

struct Projected {
  Value output, weights;
};

/// The queries, keys and values are [batch, length, width], before their projections.
Projected attend(const Call& c, const std::vector<Value>& inputs, Expr heads) {
  const Shape shape = require_axes(inputs[0].shape(), 3);
  const Expr width = shape[2], each = width / heads;
  const std::vector<Value> in = mapped(sequence(3), [&](int i) {
    const auto part = [&](Call::Name name) { return slice(c.tensor(name), 0, i * width, width); };
    const Value x = projected(c, inputs[i], part("qkv_weight"), part("qkv_bias"));
    return move_axis(reshape(x, {x.size(0), x.size(1), heads, each}), 2, 1);
  });
  // Unlike in `scaled_dot_product_attention`, a query that sees no key gives NaN.
  const Attention how{.scale = 1 / std::sqrt(static_cast<double>(static_value(each))),
                      .empty_gives_nan = true};
  Value scores = contract(in[0], in[1]) * how.scale;
  AttentionOperands<Value> operands = {in[0], in[1], in[2]};
  if (c.has("mask")) {
    const Value bias = where(hidden_keys(c), -INFINITY, c.constant(0, scores.dtype()));
    operands.bias = expand(bias, scores.shape());
    scores = scores + bias;
  }
  const Value mixed = attention(how, operands).output;
  const Value joined = reshape(move_axis(mixed, 1, 2), shape);
  return {projected(c, joined, c.tensor("proj_weight"), c.tensor("proj_bias")), softmax(scores)};
}

void multi_head_attention(Call& c) {
  const auto [output, weights] =
      attend(c, {c.self(), c.tensor("key"), c.tensor("value")}, c.size("num_head"));
  c.give(output);
  if (!c.flag("need_weights", true)) return c.give_argument({});
  c.give(c.flag("average_attn_weights", true) ? mean(move_axis(weights, 1, -1)) : weights);
}

Value encoder_layer(const Call& c) {
  const auto normalized = [&](Value x, int which) {
    const Moments found = moments(x);
    const Value variance = found.squared_deviations / c.formula(x.size(-1), found.mean.dtype());
    const Value y = (widen(x) - found.mean) * map(Op::Rsqrt, {variance + c.real("eps")});
    return cast(y * c.tensor(text("norm_weight_{}", which)) + c.tensor(text("norm_bias_{}", which)),
                x.dtype());
  };
  const auto with_residual = [&](Value x, int which, const auto& block) {
    return c.flag("norm_first") ? x + block(normalized(x, which)) : normalized(x + block(x), which);
  };
  const auto self_attention = [&](Value x) {
    return attend(c, {x, x, x}, c.size("num_heads")).output;
  };
  const auto feed_forward = [&](Value x) {
    const Value y = widen(projected(c, x, c.tensor("ffn_weight_1"), c.tensor("ffn_bias_1")));
    const Value active =
        c.flag("use_gelu") ? y * 0.5 * (1 + map(Op::Erf, {y * std::sqrt(0.5)})) : maximum(y, 0);
    return projected(c, cast(active, x.dtype()), c.tensor("ffn_weight_2"), c.tensor("ffn_bias_2"));
  };
  return with_residual(with_residual(c.self(), 1, self_attention), 2, feed_forward);
}

Value grouped_mm(const Call& c) {
  const Value left = c.self(), right = c.tensor_at(1);
  if (right.rank() != 3 || c.has("bias"))
    unsupported("it must have a matrix for each group, and no bias");
  const Contraction how{.tf32 = c.context.tf32_products};
  if (left.rank() == 3) return contract(left, transpose(right), how);
  if (left.count() * right.count() == 0) return c.constant(0, c.dtype());
  const Value product =
      gemm(how, {.a = unsqueeze(left, 0), .b = transpose(right), .group_ends = c.tensor("offs")});
  return select(product, 0, 0);
}

/// Float8 operands, with a scale for each row of the left, and for each column of each matrix.
Value scaled_grouped_mm(const Call& c) {
  const Value left_scale = c.tensor("scale_a"), right_scale = c.tensor("scale_b");
  if (c.self().rank() != 2 || left_scale.rank() != 1 || right_scale.rank() != 2 ||
      c.has("scale_result"))
    unsupported("its left side must be a matrix, and its scales must be for rows");
  const Value product = grouped_mm(c);
  const Expr m = left_scale.size(0);
  const Value row = c.formula(axes_of({m, 1})[0], DType::I32, {m, 1});
  const Value ends = slice(c.tensor("offs"), 0, 0, right_scale.size(0) - 1);
  const Value group = sum(cast(ends <= row, DType::I32));
  return product * unsqueeze(left_scale, 1) * gather(right_scale, 0, expand(group, c.shape()));
}

}  // namespace

void add_layers(Operators& ops) {
  ops.define("_native_multi_head_attention", multi_head_attention);
  ops.add("_transformer_encoder_layer_fwd", encoder_layer);
  ops.add("_grouped_mm transformers.grouped_mm_fallback", grouped_mm);
  ops.add("_scaled_grouped_mm", scaled_grouped_mm);
}

}  // namespace flyback::import

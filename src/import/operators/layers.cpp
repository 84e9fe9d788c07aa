// Whole layers that PyTorch has one operator for: `torch.nn`'s transformer, and a mixture of
// experts.
#include <bit>
#include <cmath>

#include "base/error.h"
#include "base/util.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

Value linear(const Call& c, Value x, Value weight, Value bias) {
  return cast(contract(x, weight, {.tf32 = c.context.tf32_products}) + bias, x.dtype());
}

/// Where a query may not see a key, to be broadcast over [batch, heads, queries, keys].
Value hidden_keys(const Call& c) {
  constexpr int kPerKey = 1;
  const Value mask = cast(c.tensor("mask"), DType::Bool);
  return c.integer("mask_type", 0) == kPerKey ? unsqueeze(unsqueeze(mask, 1), 1) : mask;
}

struct Attended {
  Value output, weights;
};

/// The queries, keys and values are [batch, length, width], before their projections.
Attended attend(const Call& c, const std::vector<Value>& inputs, Expr heads) {
  const Shape shape = require_axes(inputs[0].shape(), 3);
  const Expr width = shape[2], each = width / heads;
  const std::vector<Value> in = mapped(sequence(3), [&](int i) {
    const auto part = [&](Call::Name name) { return slice(c.tensor(name), 0, i * width, width); };
    const Value x = linear(c, inputs[i], part("qkv_weight"), part("qkv_bias"));
    return move_axis(reshape(x, {x.size(0), x.size(1), heads, each}), 2, 1);
  });
  const Attention how{1 / std::sqrt(static_cast<double>(static_value(each)))};
  Value scores = contract(in[0], in[1]) * how.scale;
  std::vector<Value> operands = in;
  if (c.has("mask")) {
    const Value bias = where(hidden_keys(c), -INFINITY, c.constant(0, scores.dtype()));
    operands.push_back(expand(bias, scores.shape()));
    scores = scores + bias;
  }
  Value mixed = c.graph().add(how, operands, {in[0].type()});
  // Unlike in `scaled_dot_product_attention`, a query that sees no key gives NaN.
  if (c.has("mask")) mixed = where(reduce(hidden_keys(c), Combiner::Min), NAN, mixed);
  const Value joined = reshape(move_axis(mixed, 1, 2), shape);
  return {linear(c, joined, c.tensor("proj_weight"), c.tensor("proj_bias")), softmax(scores)};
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
    const Value deviation = widen(x) - mean(x);
    const Value y = deviation * map(Op::Rsqrt, {mean(deviation * deviation) + c.real("eps")});
    return cast(y * c.tensor(text("norm_weight_{}", which)) + c.tensor(text("norm_bias_{}", which)),
                x.dtype());
  };
  const auto with_residual = [&](Value x, int which, const auto& block) {
    return c.flag("norm_first") ? x + block(normalized(x, which)) : normalized(x + block(x), which);
  };
  const auto attention = [&](Value x) { return attend(c, {x, x, x}, c.size("num_heads")).output; };
  const auto feed_forward = [&](Value x) {
    const Value y = widen(linear(c, x, c.tensor("ffn_weight_1"), c.tensor("ffn_bias_1")));
    const Value active =
        c.flag("use_gelu") ? y * 0.5 * (1 + map(Op::Erf, {y * std::sqrt(0.5)})) : maximum(y, 0);
    return linear(c, cast(active, x.dtype()), c.tensor("ffn_weight_2"), c.tensor("ffn_bias_2"));
  };
  return with_residual(with_residual(c.self(), 1, attention), 2, feed_forward);
}

/// `table[indices]`, for 1-d indices.
Value pick(Value table, Value indices) {
  const Shape shape = with_size(table.shape(), 0, indices.size(0));
  return gather(table, 0, reindex(stage(indices), {shape, {{axes_of(shape)[0]}}}));
}

/// Rows [s, k] in runs that end at `ends`, each run times its own of the matrices [e, n, k]. Rows
/// after the last run give zeros.
///
/// Each run is padded to whole tiles. So a tile has one matrix, and the tiles are a batched product
/// whose size does not depend on the data.
Value grouped_product(const Call& c, Value rows, Value matrices, Value ends) {
  const Expr count = rows.size(0), groups = matrices.size(0);
  if (count * groups == 0) return c.constant(0, c.dtype());
  const auto usual = static_cast<uint64_t>(count.hint() / groups.hint());
  const int64_t height =
      count->high <= 2 * groups->low
          ? 1
          : static_cast<int64_t>(std::bit_ceil(std::clamp<uint64_t>(usual, 16, 128)));
  const Expr tiles = min(count, (count + groups * (height - 1)) / height);

  const auto positions = [&](Expr n) { return c.formula(axes_of({n})[0], DType::I64, {n}); };
  const auto within = [&](Value index, Expr n) { return clamp(index, 0, c.formula(n - 1)); };
  const auto group_of = [&](Expr n, Value last) {
    return within(reshape(sum(cast(last <= unsqueeze(positions(n), 1), DType::I64)), {n}), groups);
  };
  const Value starts = reindex_padded(ends, {groups}, {axes_of({groups})[0] - 1});
  const Value own_tiles = (ends - starts + (height - 1)) / height;
  const Value tile_ends = scan(own_tiles, Combiner::Sum);
  const Value padding_before = (tile_ends - own_tiles) * height - starts;

  const Value tile_groups = group_of(tiles, tile_ends);
  const Value sources = reshape(positions(tiles * height), {tiles, height}) -
                        unsqueeze(pick(padding_before, tile_groups), 1);
  const Value left =
      reshape(pick(rows, within(flattened(sources), count)), {tiles, height, rows.size(1)});
  const Value right = pick(matrices, tile_groups);
  // With one row in a tile, the matrix goes first, which makes the product a plain sum.
  const Contraction how{.tf32 = c.context.tf32_products};
  const Value product = height == 1 ? contract(right, left, how) : contract(left, right, how);
  const Value padded = reshape(cast(product, c.dtype()), {tiles * height, matrices.size(1)});

  const Value places = positions(count) + pick(padding_before, group_of(count, ends));
  const Value is_in_a_run = positions(count) < select(ends, 0, groups - 1);
  return where(unsqueeze(is_in_a_run, 1), pick(padded, within(places, tiles * height)), 0);
}

Value grouped_mm(const Call& c) {
  const Value left = c.self(), right = c.tensor_at(1);
  if (right.rank() != 3 || c.has("bias"))
    unsupported("it must have a matrix for each group, and no bias");
  if (left.rank() == 3) return contract(left, transpose(right), {.tf32 = c.context.tf32_products});
  return grouped_product(c, left, transpose(right), cast(c.tensor("offs"), DType::I64));
}

}  // namespace

void add_layers(Operators& ops) {
  ops.define("_native_multi_head_attention", multi_head_attention);
  ops.add("_transformer_encoder_layer_fwd", encoder_layer);
  ops.add("_grouped_mm transformers.grouped_mm_fallback", grouped_mm);
}

}  // namespace flyback::import

#include "graph/products.h"

#include <cmath>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"

namespace flyback::graph {
namespace {

using Codes = OperandFormat::Codes;

/// The lowest bit of an int32's `code`-th nibble.
Expr nibble_shift(const OperandFormat& format, Expr code) {
  return (format.codes == Codes::Int4 ? code / 2 + code % 2 * 4 : code) * 4;
}

/// In a word of `Codes::E2M1`: the lowest bit of a code's magnitude, and the bit of its sign. The
/// code is the first or second of its two, in one of the four runs of 8.
Expr magnitude_shift(Expr run, Expr half) { return (18 - run * 3) % 12 + half * 16; }
Expr sign_shift(Expr run, Expr half) { return (run + 3) % 4 + 12 + half * 16; }

Value pack_e2m1(Value codes) {
  const Shape shape = with_size(codes.shape(), -1, codes.size(-1) / 8);
  Value words;
  for (int code = 0; code < 8; ++code) {
    const int run = code / 2, half = code % 2;
    const Value own = reindex(cast(codes, DType::I32), shape, [&](const Indices& at) {
      return with_size(at, -1, at.back() / 4 * 32 + at.back() % 4 * 2 + run * 8 + half);
    });
    const Value placed =
        (own & 7) << magnitude_shift(run, half).hint() | own >> 3 << sign_shift(run, half).hint();
    words = words ? words | placed : placed;
  }
  return stage(words);
}

Value unpack_e2m1(Value b) {
  const Shape shape = with_size(b.shape(), 2, b.size(2) * 8);
  const Indices at = axes_of(shape);
  const Value words = reindex(b, {shape, {with_size(at, 2, at[2] / 32 * 4 + at[2] % 8 / 2)}});
  const auto from = [&](auto shift) {
    return words >> iota(b.graph(), shift(at[2] % 32 / 8, at[2] % 2), DType::I32, shape);
  };
  return (from(magnitude_shift) & 7) | (from(sign_shift) & 1) << 3;
}

/// Repeats each element `count` times along `axis`.
Value repeated(Value value, int axis, int64_t count) {
  return reindex(value, with_size(value.shape(), axis, value.size(axis) * count),
                 [&](const Indices& at) { return with_size(at, axis, at[axis] / count); });
}

}  // namespace

DType accumulator_of(DType dtype) {
  return is_float(dtype) ? widened(dtype) : promote(dtype, DType::I32);
}

Value gemm(Contraction how, const GemmOperands<Value>& operands) {
  const Value a = operands.a;
  const DType dtype = how.b_format.is_quantized() ? DType::F32 : accumulator_of(a.dtype());
  how.tf32 = how.tf32 && a.dtype() == DType::F32;
  std::vector<Value> list = as_list(operands, how.given);
  return a.graph().add(how, std::move(list), {{dtype, {a.size(0), a.size(1), operands.b.size(1)}}});
}

Value contract(Value a, Value b, Contraction how) {
  Graph& graph = a.graph();
  const Expr m = a.size(-2), n = b.size(-2), k = a.size(-1);
  const auto batch_of = [&](Value v) {
    return fill(graph, 0, DType::Bool, {v.shape().begin(), v.shape().end() - 2});
  };
  const Shape batch = broadcast_shape(std::vector{batch_of(a), batch_of(b)});
  const auto with = [&](Expr rows, Expr columns) {
    Shape shape = batch;
    shape.insert(shape.end(), {rows, columns});
    return shape;
  };
  Expr batches = element_count(batch), rows = m;
  if (batches * m * n * k == 0) return fill(graph, 0, accumulator_of(a.dtype()), with(m, n));
  a = expand(a, with(m, k));
  if (batch_of(b).count() == 1) {  // One B for all: the batch is more rows.
    rows = batches * m;
    batches = 1;
  } else {
    b = expand(b, with(n, k));
  }
  return reshape(gemm(how, {reshape(a, {batches, rows, k}), reshape(b, {batches, n, k})}),
                 with(m, n));
}

Value e2m1_numbers(Value codes) {
  // From 2 on, a magnitude's bits are the lowest of an exponent and the highest of a mantissa.
  const Value bits = codes & 7;
  const Value size = where(bits < 2, cast(bits, DType::F32) / 2,
                           map(Op::Bitcast, {(bits + 252) << 22}, DType::F32));
  return where(codes < 8, size, -size);
}

Value pack_nibbles(const OperandFormat& format, Value codes) {
  if (format.codes == Codes::E2M1) return pack_e2m1(codes);
  Value words;
  for (int code = 0; code < 8; ++code) {
    const Value nibbles =
        cast(slice(codes, -1, code, codes.size(-1) / 8, 8), DType::I32) - format.base;
    const Value placed = nibbles << nibble_shift(format, code).hint();
    words = words ? words | placed : placed;
  }
  return stage(words);
}

Value unpacked_codes(const OperandFormat& format, Value b) {
  if (format.codes_per_element() == 1) return b;
  if (format.codes == Codes::E2M1) return unpack_e2m1(b);
  const Value words = repeated(b, 2, 8);
  const Expr shift = nibble_shift(format, axes_of(words.shape()).back() % 8);
  return ((words >> iota(b.graph(), shift, DType::I32, words.shape())) & 15) + format.base;
}

Value spread_over_block(const OperandFormat& format, Value per_block) {
  return repeated(repeated(per_block, 2, format.block.k), 1, format.block.n);
}

Value dequantized_b(const OperandFormat& format, const GemmOperands<Value>& operands) {
  if (!format.is_quantized()) return operands.b;
  const auto spread = [&](Value per_block) { return spread_over_block(format, per_block); };
  const Value codes = unpacked_codes(format, operands.b);
  // Casts go under views, so that later passes still see which parameter B is a view of.
  Value b = operands.table
                ? reindex(cast(operands.table, format.dtype),
                          {codes.shape(), {{0, 0, lookup(0, 16)}}}, {codes}, {16}, /*clamps=*/true)
                : cast_under_view(codes, format.dtype);
  if (operands.zero_points) b = pin(b - spread(operands.zero_points));
  if (operands.offsets) {
    const Operand scales = operands.scales ? Operand(spread(operands.scales)) : Operand(1);
    return map(Op::Fma, {b, scales, spread(operands.offsets)});
  }
  return operands.scales ? cast(b * spread(operands.scales), format.dtype) : b;
}

Value dequantized_a(const OperandFormat& format, const GemmOperands<Value>& operands) {
  if (!operands.a_scales) return operands.a;
  return cast(operands.a, DType::F32) * repeated(operands.a_scales, 2, format.block.k);
}

Attended attention(Attention how, const AttentionOperands<Value>& operands) {
  const Value q = operands.q;
  std::vector<Value> list = as_list(operands, how.given);
  const Value output = q.graph().add(how, std::move(list),
                                     {{q.dtype(), with_size(q.shape(), 3, operands.v.size(3))},
                                      {widened(q.dtype()), {q.size(0), q.size(1), q.size(2)}}});
  return {output, {output.node, 1}};
}

Value applied(Value score_mod, Value scores) {
  std::unordered_map<const Node*, Value> done;
  const std::function<Value(Value)> replaced = [&](Value value) {
    if (!value.node->uses_score) return value;
    if (value.as<Score>() != nullptr) return reshape(cast(scores, value.dtype()), value.shape());
    if (!done.contains(value.node)) {
      const std::vector<Value> operands = mapped(value.node->operands, replaced);
      done[value.node] = copy_node(*value.node, operands, scores.graph())[0];
    }
    return done[value.node];
  };
  return cast(replaced(score_mod), scores.dtype());
}

Value attention_scores(const Attention& how, const AttentionOperands<Value>& operands) {
  Value scores = contract(operands.q, operands.k, {.tf32 = how.tf32}) * how.scale;
  if (operands.score_mod) scores = applied(operands.score_mod, scores);
  if (operands.bias) {
    const Value bias = cast(operands.bias, scores.dtype());
    scores = how.bias_replaces ? where(bias < kMaskingBias, bias, scores + bias) : scores + bias;
  }
  const Value key =
      iota(scores.graph(), axes_of(scores.shape()).back(), DType::I64, scores.shape());
  if (operands.key_begin) scores = where(operands.key_begin <= key, scores, -INFINITY);
  if (operands.key_end) scores = where(key < operands.key_end, scores, -INFINITY);
  return scores;
}

Attended unfused_attention(const Attention& how, const AttentionOperands<Value>& operands) {
  const Value scores = attention_scores(how, operands);
  const Value row_max = reduce(scores, Combiner::Max), sees_nothing = equals(row_max, -INFINITY);
  const Value weights = exp(scores - where(sees_nothing, 0, row_max)), row_sum = sum(weights);
  const Value scale = where(sees_nothing, how.empty_gives_nan ? NAN : 0.0, 1 / row_sum);
  const DType dtype = operands.v.dtype();
  const Value mixed = contract(cast(weights, dtype), transpose(operands.v), {.tf32 = how.tf32});
  return {cast(mixed * scale, dtype), select(row_max + log(row_sum), 3, 0)};
}

Value score_leaf(Value q, Value k) {
  return q.graph().add(Score{}, {}, {{widened(q.dtype()), with_size(q.shape(), 3, k.size(2))}});
}

Value key_bound(Value q, Expr formula) {
  return iota(q.graph(), formula, DType::I64, with_size(q.shape(), 3, 1));
}

}  // namespace flyback::graph

#include <array>

#include "base/text.h"
#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/dequantized.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// The place in a word of its `code`-th code, in bits.
Expr nibble_shift(Expr code) { return (code / 2 + code % 2 * 4) * 4; }

Value pack_nibbles(Value codes, int base) {
  Value words;
  for (int code = 0; code < 8; ++code) {
    const Value nibbles = cast(slice(codes, -1, code, codes.size(-1) / 8, 8), DType::I32) - base;
    const Value placed = nibbles << nibble_shift(code).hint();
    words = words ? words | placed : placed;
  }
  return stage(words);
}

Value spread(Value value, int run) {
  return reindex(value, with_size(value.shape(), -1, value.size(-1) * run),
                 [&](const Indices& at) { return with_size(at, -1, at.back() / run); });
}

/// The weight again, from its packed codes, for products that have no decoding kernel.
Value unpacked(const Dequantized& weight, Value words, int base, DType dtype) {
  const Shape& shape = weight.codes.shape();
  const Indices at = axes_of(shape);
  const Value codes =
      ((spread(words, 8) >> iota(words.graph(), nibble_shift(at.back() % 8), DType::I32, shape)) &
       15) +
      base;
  const Value steps = pin(cast(codes, dtype) - spread(cast(weight.zero, dtype), kCodeRun));
  const Value scale = spread(weight.scale, kCodeRun);
  if (uniform_number(weight.offset) == Number(0.0)) return cast(steps * scale, dtype);
  return map(Op::Fma, {steps, scale, spread(cast(weight.offset, dtype), kCodeRun)});
}

/// Whether its factors change only every so many runs.
bool has_groups_of(const Dequantized& weight, int runs) {
  return symbolic::divides(runs, weight.scale.size(-1)) &&
         std::ranges::all_of(std::array{weight.zero, weight.scale, weight.offset},
                             [&](Value factor) { return runs == 1 || per_run(factor, runs); });
}

/// Whether a GPU's block has room for one tile's factors, beside its left operand and its weights.
bool factors_fit(const Dequantized& weight, Value left, const Target& target) {
  constexpr int64_t kGroupBytes = 16 * 8, kMostLeftBytes = 66 << 10, kStreamedLeftBytes = 35 << 10,
                    kOtherBytes = 13 << 10;
  const int64_t whole_left =
                    left.size(1)->high * (left.size(2)->value * bytes_of(left.dtype()) + 128),
                room = target.shared_bytes - kOtherBytes -
                       (whole_left <= kMostLeftBytes ? whole_left : kStreamedLeftBytes),
                runs = weight.scale.size(-1)->value;
  const auto fits_with = [&](int length) {
    return runs / length * kGroupBytes <= room && has_groups_of(weight, length);
  };
  return !target.is_cuda() || std::ranges::any_of(std::array{1, 2, 4, 8, 16}, fits_with);
}

/// The left operand's own codes, if the integer tensor cores should take those. A single row
/// gains nothing by it, and frozen rows may be multiplied on the CPU.
std::optional<Dequantized> left_codes(Value left, const Dequantized& weight,
                                      const Context& context) {
  const bool is_frozen = std::ranges::all_of(std::array{weight.zero, weight.scale, weight.offset},
                                             &Value::is_constant);
  if (!context.target.is_cuda() || left.size(1)->high == 1 || left.is_constant() || !is_frozen ||
      !has_groups_of(weight, kWholeRun / kCodeRun))
    return std::nullopt;
  const std::optional<Dequantized> rows = dequantized_in_rows(left, context);
  return rows && factors_fit(weight, rows->codes, context.target) ? rows : std::nullopt;
}

/// Each column's sum, [1, 1, n]. Most of it may cancel against the product, so a wide scale counts
/// as the two numbers of `dtype` that stand for it there.
Value column_totals(const Dequantized& weight, DType dtype) {
  const auto wide = [](Value factor) { return spread(cast(factor, DType::F32), kCodeRun); };
  Value scale = wide(weight.scale);
  if (weight.scale.dtype() != dtype) {
    const Value first = widen(pin(cast(scale, dtype)));
    scale = first + pin(cast(scale - first, dtype));
  }
  return transpose(
      sum((cast(weight.codes, DType::F32) - wide(weight.zero)) * scale + wide(weight.offset)));
}

/// Whether each element comes from one of a matrix of integers that the model holds or is given.
bool has_codes(Value weight, int budget = 12) {
  if (weight.as<Input>() != nullptr)
    return !is_float(weight.dtype()) && weight.dtype() != DType::Bool && weight.rank() > 1;
  if (budget == 0 || (weight.as<Map>() == nullptr && weight.as<Reindex>() == nullptr)) return false;
  return std::ranges::any_of(weight.node->operands, [&](Value from) {
    return from.count().hint() * 8 >= weight.count().hint() && has_codes(from, budget - 1);
  });
}

}  // namespace

GraphPtr decode_weights(const Graph& graph, const Context& context) {
  return rebuild(graph, [&](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
    if (!std::holds_alternative<Contraction>(old.primitive) || !is_float(in[1].dtype())) return {};
    const auto unrecognised = [&](std::string_view why) {
      if (context.remarks != nullptr && has_codes(in[1]))
        context.remarks->push_back(
            {old.origin, text("a quantized product was not recognised: {}", why)});
      return std::vector<Value>();
    };
    if (!is_half(in[1].dtype()) && (context.target.is_cuda() || in[1].dtype() != DType::F32))
      return unrecognised(text("it is in {}", in[1].dtype()));
    if (!is_static(in[1].shape()) || !symbolic::divides(kCodeRun, in[1].size(2)))
      return unrecognised("its depth is not a fixed multiple of 32");
    const std::optional<Dequantized> weight = dequantized_in_runs(in[1], context);
    if (!weight)
      return unrecognised(
          "its weights are not (code - zero) * scale + offset, in groups of 32n and in its own "
          "dtype");

    Graph& into = in[0].graph();
    const DType dtype = in[0].dtype();
    const ValueRange codes = range_of(weight->codes, context),
                     zeros = range_of(weight->zero, context);
    if (codes.low < -128 || codes.high > 127) return unrecognised("its codes do not fit int8");
    const bool packs = weight->codes.is_constant() && codes.high - codes.low <= 15;
    // The usual bases come first, so that weights of one scheme share their kernels.
    const int base = !packs                               ? 0
                     : codes.low >= -8 && codes.high <= 7 ? -8
                     : codes.low >= 0 && codes.high <= 15 ? 0
                                                          : static_cast<int>(codes.low);
    const Value stored = packs ? pack_nibbles(weight->codes, base) : cast(weight->codes, DType::I8);
    if (in[0].size(1)->high > kSkinnyRows || in[0].size(0) != 1 ||
        !factors_fit(*weight, in[0], context.target)) {
      if (!packs) return {};
      return {
          into.add(old.primitive, {in[0], unpacked(*weight, stored, base, dtype)}, old.results)};
    }
    const Contraction how{
        .packing = packs ? Packing::Nibbles : Packing::Bytes,
        .base = base,
        .small_whole_zeros = zeros.whole && zeros.low >= base - 100 && zeros.high <= base + 100};
    const std::optional<Dequantized> left =
        packs ? left_codes(in[0], *weight, context) : std::nullopt;
    const Value product = into.add(how,
                                   {left ? left->codes : in[0], stored, cast(weight->zero, dtype),
                                    weight->scale, cast(weight->offset, dtype)},
                                   old.results);
    if (!left) return {product};
    return {(left->zero ? product - left->zero * column_totals(*weight, dtype) : product) *
            left->scale};
  });
}

}  // namespace flyback::rewrite

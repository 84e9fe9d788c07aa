#include "base/text.h"
#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "rewrite/dequantized.h"
#include "rewrite/lookups.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// Whether each element comes from one of a matrix of integers that the model holds or is given.
bool comes_from_codes(Value weight, int budget = 12) {
  if (weight.as<Input>() != nullptr)
    return !is_float(weight.dtype()) && weight.dtype() != DType::Bool && weight.rank() > 1;
  if (budget == 0 || (weight.as<Map>() == nullptr && weight.as<Reindex>() == nullptr)) return false;
  return std::ranges::any_of(weight.node->operands, [&](Value from) {
    return from.count().hint() * 8 >= weight.count().hint() && comes_from_codes(from, budget - 1);
  });
}

/// What is taken off int4 codes. The usual bases come first, so that weights of one scheme share
/// their kernels.
int int4_base(const ValueRange& codes) {
  if (codes.low >= -8 && codes.high <= 7) return -8;
  return codes.low >= 0 && codes.high <= 15 ? 0 : static_cast<int>(codes.low);
}

bool has_plain_float_b(const Node& node) {
  const auto* how = node.as<Contraction>();
  if (how == nullptr) return false;
  const DType dtype = how->named(node.operands).b.dtype();
  return is_float(dtype) && !is_float8(dtype);
}

bool is_e2m1(Value table, const Context& context) {
  while (table.is(Op::Cast) && is_float(table.dtype())) table = table.operand(0);
  if (table == e2m1_numbers(iota(table.graph(), axes_of({16})[0], DType::I32, {16}))) return true;
  const auto* input = table.as<Input>();
  return input != nullptr && !is_float8(table.dtype()) && context.range_of &&
         context.range_of(table.graph().signature.parameters[input->parameter]).is_e2m1;
}

/// Frozen codes of 0 to 255 fit int8 by `code - zero = (code - 128) - (zero - 128)`.
Dequantized with_signed_codes(Dequantized weight, const Context& context) {
  if (weight.table || is_float(weight.codes.dtype()) || !weight.codes.is_constant()) return weight;
  const auto are_bytes = [&](Value numbers) {
    const ValueRange range = range_of(numbers, context);
    return range.whole && range.low >= 0 && range.high <= 255;
  };
  Value& zeros = weight.zero_points;
  if (range_of(weight.codes, context).high <= 127 || !are_bytes(weight.codes) ||
      (zeros ? !are_bytes(zeros) : !weight.scales))
    return weight;
  const auto shifted = [](Value bytes) { return cast(cast(bytes, DType::I32) - 128, DType::I8); };
  zeros = shifted(zeros ? zeros : fill(weight.codes.graph(), 0, DType::I32, weight.scales.shape()));
  weight.codes = shifted(weight.codes);
  return weight;
}

/// As MXFP4's scales are. bfloat16 holds them exactly.
bool are_powers_of_two(Value scales) {
  while (scales.as<Reindex>() != nullptr) scales = scales.operand(0);
  return scales.is(Op::Exp2) && scales.operand(0).is(Op::Cast) &&
         !is_float(scales.operand(0).operand(0).dtype());
}

/// Its codes are `None` if no format holds them.
OperandFormat format_of(const Dequantized& weight, DType dtype, const Context& context) {
  using Codes = OperandFormat::Codes;
  OperandFormat format{.dtype = dtype,
                       .has_wide_scales = weight.scales && weight.scales.dtype() != dtype,
                       .block = weight.block};
  if (weight.table || is_float(weight.codes.dtype())) {
    format.codes = !weight.table                                                ? Codes::E4M3
                   : is_e2m1(weight.table, context) && weight.block.k % 32 == 0 ? Codes::E2M1
                                                                                : Codes::Table;
    return format;
  }
  const ValueRange codes = range_of(weight.codes, context);
  if (codes.low < -128 || codes.high > 127) return format;
  const bool is_int4 = weight.codes.is_constant() && codes.high - codes.low <= 15;
  format.codes = is_int4 ? Codes::Int4 : Codes::Int8;
  format.base = is_int4 ? int4_base(codes) : 0;
  const ValueRange zeros =
      weight.zero_points ? range_of(weight.zero_points, context) : ValueRange{0, 0, true};
  format.has_small_whole_zero_points =
      zeros.whole && zeros.low >= format.base - 100 && zeros.high <= format.base + 100;
  return format;
}

Value stored_codes(const OperandFormat& format, Value codes) {
  if (format.codes_per_element() > 1) return pack_nibbles(format, codes);
  if (is_float(codes.dtype())) return codes;
  // All variants then share one copy.
  const bool is_computed = codes.is_constant() && (codes.dtype() != DType::I8 || last_step(codes));
  return is_computed ? stage(cast(codes, DType::I8)) : cast(codes, DType::I8);
}

}  // namespace

GraphPtr recognise_quantized(const Graph& graph, const Context& context) {
  const auto recognise = [&](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
    Contraction how = *old.as<Contraction>();
    GemmOperands<Value> operands = how.named(in);
    const std::optional<Picked> picked = as_picked(operands.b);
    const Value b = picked ? picked->all : operands.b;
    const auto unrecognised = [&](std::string_view why) {
      if (comes_from_codes(b))
        context.remark(old, text("a quantized GEMM was not recognised: {}", why));
      return std::vector<Value>();
    };
    if (!is_half(b.dtype()) && b.dtype() != DType::F32)
      return unrecognised(text("it is in {}", b.dtype()));
    if (!is_static(b.shape()) || !symbolic::divides(32, b.size(2)))
      return unrecognised("its K is not a fixed multiple of 32");
    const Regrouped in_order = regrouped(b, context).value_or(Regrouped{b, {}});
    std::optional<Dequantized> weight = dequantized_in_blocks(in_order.weight, context);
    if (!weight)
      return unrecognised(
          "its weights are not (code - zero_point) * scale + offset, in groups of 16n and in its "
          "own dtype");
    weight = with_signed_codes(*weight, context);
    if (weight->scales && b.dtype() == DType::BF16 && are_powers_of_two(weight->scales))
      weight->scales = cast_under_view(weight->scales, b.dtype());
    how.b_format = format_of(*weight, b.dtype(), context);
    if (!how.b_format.is_quantized()) return unrecognised("its codes do not fit int8");

    const auto as_b = [&](Value given) { return given ? cast(given, b.dtype()) : given; };
    operands.b = stored_codes(how.b_format, weight->codes);
    operands.zero_points = as_b(weight->zero_points);
    operands.scales = weight->scales;
    operands.offsets = as_b(weight->offsets);
    if (weight->table) operands.table = reshape(weight->table, {1, 1, 16});
    if (in_order.order)
      operands.a = gather(operands.a, 2, expand(in_order.order, operands.a.shape()));
    for (Value* of_b : {&operands.b, &operands.zero_points, &operands.scales, &operands.offsets}) {
      if (picked && *of_b) *of_b = pick(*of_b, picked->ids);
    }
    return {gemm(how, operands)};
  };
  return replace(graph, has_plain_float_b, recognise);
}

}  // namespace flyback::rewrite

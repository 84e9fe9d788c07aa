#include "base/text.h"
#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "rewrite/dequantized.h"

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
  return how != nullptr && is_float(how->named(node.operands).b.dtype());
}

}  // namespace

GraphPtr recognise_quantized(const Graph& graph, const Context& context) {
  const auto recognise = [&](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
    Contraction how = *old.as<Contraction>();
    GemmOperands<Value> operands = how.named(in);
    const Value b = operands.b;
    const auto unrecognised = [&](std::string_view why) {
      if (comes_from_codes(b))
        context.remark(old, text("a quantized GEMM was not recognised: {}", why));
      return std::vector<Value>();
    };
    if (!is_half(b.dtype()) && b.dtype() != DType::F32)
      return unrecognised(text("it is in {}", b.dtype()));
    if (!is_static(b.shape()) || !symbolic::divides(kLeastBlockK, b.size(2)))
      return unrecognised("its K is not a fixed multiple of 32");
    const std::optional<Dequantized> weight = dequantized_in_blocks(b, context);
    if (!weight)
      return unrecognised(
          "its weights are not (code - zero_point) * scale + offset, in groups of 32n and in its "
          "own dtype");
    const ValueRange codes = range_of(weight->codes, context);
    if (codes.low < -128 || codes.high > 127) return unrecognised("its codes do not fit int8");

    const bool is_int4 = weight->codes.is_constant() && codes.high - codes.low <= 15;
    const int base = is_int4 ? int4_base(codes) : 0;
    const ValueRange zeros =
        weight->zero_points ? range_of(weight->zero_points, context) : ValueRange{0, 0, true};
    how.b_format = {.codes = is_int4 ? OperandFormat::Codes::Int4 : OperandFormat::Codes::Int8,
                    .dtype = b.dtype(),
                    .has_wide_scales = weight->scales && weight->scales.dtype() != b.dtype(),
                    .block = weight->block,
                    .base = base,
                    .has_small_whole_zero_points =
                        zeros.whole && zeros.low >= base - 100 && zeros.high <= base + 100};
    const auto as_b = [&](Value given) { return given ? cast(given, b.dtype()) : given; };
    operands.b = is_int4 ? pack_int4(weight->codes, base) : cast(weight->codes, DType::I8);
    operands.zero_points = as_b(weight->zero_points);
    operands.scales = weight->scales;
    operands.offsets = as_b(weight->offsets);
    return {gemm(how, operands)};
  };
  return replace(graph, has_plain_float_b, recognise);
}

}  // namespace flyback::rewrite

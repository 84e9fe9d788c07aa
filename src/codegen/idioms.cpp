#include "codegen/idioms.h"

#include <cmath>

#include "base/text.h"

namespace flyback::codegen {
namespace {

struct WithConstant {
  Scalar other;
  double constant;
};

/// The operands of a float32 `op` that is commutative, if one is a constant.
std::optional<WithConstant> with_constant(Scalar scalar, Op op) {
  if (!scalar->is(op) || scalar->dtype != DType::F32) return std::nullopt;
  for (const int i : {0, 1}) {
    if (scalar->operands[i]->kind == loops::Kind::Constant)
      return {{scalar->operands[1 - i], as_real(scalar->operands[i]->number())}};
  }
  return std::nullopt;
}

/// Under the casts that only pin a float32.
Scalar unpinned(Scalar scalar) {
  const bool pins = scalar->is(Op::Cast) && scalar->dtype == scalar->operands[0]->dtype;
  return pins ? unpinned(scalar->operands[0]) : scalar;
}

/// `u8(clamp(round(x) + zero_point, 0, high))`, as the call of `function` for it.
std::optional<std::string> as_quantization(Printer& out, Scalar code, std::string_view function) {
  if (!code->is(Op::Cast) || code->dtype != DType::U8) return std::nullopt;
  const auto high = with_constant(code->operands[0], Op::Min),
             low = high ? with_constant(high->other, Op::Max) : std::nullopt,
             zero_point = low ? with_constant(unpinned(low->other), Op::Add) : std::nullopt;
  const auto is_code = [](double x) { return x >= 0 && x <= 255 && x == std::floor(x); };
  if (!zero_point || low->constant != 0 || !is_code(high->constant) ||
      !is_code(zero_point->constant) || !zero_point->other->is(Op::Round) ||
      zero_point->other->dtype != DType::F32)
    return std::nullopt;
  return text("{}<{}, {}>({})", function, zero_point->constant, high->constant,
              out.value(zero_point->other->operands[0]));
}

}  // namespace

std::optional<std::string> as_cuda_idiom(Printer& out, Scalar scalar) {
  if (const auto sum = with_constant(scalar, Op::Add);
      sum && sum->constant == 1 && sum->other->is(Op::Erf) && sum->other->dtype == DType::F32)
    return text("one_plus_erf({})", out.value(sum->other->operands[0]));
  if (scalar->is(Op::Cast) && scalar->dtype == DType::F32)
    return as_quantization(out, scalar->operands[0], "quantized_as_f32");
  return as_quantization(out, scalar, "quantized");
}

}  // namespace flyback::codegen

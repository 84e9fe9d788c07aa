#include "graph/arithmetic.h"

#include <cmath>

#include "base/error.h"
#include "base/util.h"
#include "graph/indexing.h"

namespace flyback::graph {
namespace {

/// Whether every value of `from` is a value of `to`.
bool holds_exactly(DType to, DType from) {
  if (is_float(to) && !is_float(from)) return bytes_of(from) < bytes_of(to);
  return promote(to, from) == to;
}

/// Whether clamping keeps it at or below `limit`, for `Op::Min`, or at or above, for `Op::Max`.
bool is_bounded(Value value, Op clamp, double limit) {
  const auto is_inside = [&](Value bound) {
    const std::optional<Number> number = uniform_number(bound);
    return number && (clamp == Op::Min ? as_real(*number) <= limit : as_real(*number) >= limit);
  };
  for (; value.is(Op::Min) || value.is(Op::Max); value = value.operand(0)) {
    if (value.is(clamp) == is_inside(value.operand(1))) return value.is(clamp);
  }
  return is_inside(value);
}

/// Puts NaN in place of what would round to more than the largest e4m3.
Value with_overflow_as_nan(Value value) {
  constexpr double kLastToFit = 464;
  if (is_bounded(value, Op::Min, kLastToFit) && is_bounded(value, Op::Max, -kLastToFit))
    return value;
  value = cast(value, DType::F32);
  return where(abs(value) > kLastToFit, map(Op::Copysign, {NAN, value}), value);
}

}  // namespace

Value fill(Graph& graph, Number number, DType dtype, Shape shape) {
  return graph.add(Fill{convert(number, dtype)}, {}, {{dtype, std::move(shape)}});
}

Value iota(Graph& graph, Expr formula, DType dtype, Shape shape) {
  if (formula.is_constant()) return fill(graph, formula->value, dtype, std::move(shape));
  if (is_float(dtype)) return cast(iota(graph, formula, DType::I64, std::move(shape)), dtype);
  return graph.add(Iota{formula}, {}, {{dtype, std::move(shape)}});
}

std::optional<Number> uniform_number(Value value) {
  const auto* filled = value.as<Fill>();
  return filled != nullptr ? std::optional(filled->number) : std::nullopt;
}

Value map(Op op, const std::vector<Operand>& operands, std::optional<DType> dtype) {
  std::vector<Value> tensors;
  std::optional<DType> common;
  for (const Operand& operand : operands) {
    const Value tensor = operand.tensor();
    if (!tensor) continue;
    if (op != Op::Select || &operand != operands.data()) {
      common = promote(common.value_or(tensor.dtype()), tensor.dtype());
    }
    tensors.push_back(tensor);
  }
  ensure(common || dtype, "{} has no operand to take a dtype from", op);
  const DType input = common ? *common : dtype.value_or(DType::F32);
  Graph& graph = tensors.front().graph();
  const Shape shape = broadcast_shape(tensors);
  std::vector<Value> values;
  for (const Operand& operand : operands) {
    Value value = operand.beside(graph, input);
    const bool is_condition = op == Op::Select && values.empty();
    if (!is_condition && widened(value.dtype()) != widened(input)) value = cast(value, input);
    values.push_back(expand(value, shape));
  }
  // Only a cast rounds to float8.
  const DType result = dtype.value_or(input);
  const bool computes = is_float8(result) && op != Op::Select && op != Op::Bitcast;
  return cast(graph.add(Map{op}, std::move(values), {{computes ? DType::F32 : result, shape}}),
              result);
}

Value cast(Value value, DType dtype) {
  if (value.dtype() == dtype) return value;
  if (dtype == DType::E4M3 && value.graph().e4m3_overflows) value = with_overflow_as_nan(value);
  if (const std::optional<Number> number = uniform_number(value)) {
    const bool is_wide = value.dtype() == DType::U64 && is_float(dtype);
    return fill(value.graph(), is_wide ? as_real(*number, DType::U64) : *number, dtype,
                value.shape());
  }
  // A round trip through a wider type is still a rounding point, so half types keep it.
  if (value.is(Op::Cast) && holds_exactly(value.dtype(), value.operand(0).dtype()) &&
      !is_half(value.operand(0).dtype())) {
    return cast(value.operand(0), dtype);
  }
  return value.graph().add(Map{Op::Cast}, {value}, {{dtype, value.shape()}});
}

Value pin(Value value) {
  if (!is_float(value.dtype()) || value.as<Map>() == nullptr) return value;
  return value.graph().add(Map{Op::Cast}, {value}, {value.type()});
}

DType signed_like(DType dtype) {
  const int bytes = bytes_of(dtype);
  return bytes == 1 ? DType::I8 : bytes == 2 ? DType::I16 : bytes == 4 ? DType::I32 : DType::I64;
}

Value where(Value condition, Operand chosen, Operand otherwise) {
  return map(Op::Select, {condition, chosen, otherwise});
}

}  // namespace flyback::graph

#include "graph/arithmetic.h"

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
  return graph.add(Map{op}, std::move(values), {{dtype.value_or(input), shape}});
}

Value cast(Value value, DType dtype) {
  if (value.dtype() == dtype) return value;
  if (const std::optional<Number> number = uniform_number(value)) {
    return fill(value.graph(), *number, dtype, value.shape());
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

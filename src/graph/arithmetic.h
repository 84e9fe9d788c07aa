// Builds elementwise nodes. Operands broadcast, and plain numbers take the other operand's kind.
#pragma once

#include "graph/graph.h"

namespace flyback::graph {

Value fill(Graph& graph, Number number, DType dtype, Shape shape = {});
/// `formula` uses the axes of `shape`.
Value iota(Graph& graph, Expr formula, DType dtype, Shape shape = {});
/// The number that all of a value's elements are known to equal.
std::optional<Number> uniform_number(Value value);

/// A tensor, or a number beside one.
class Operand {
 public:
  Operand(Value value) : value_(value) {}            // NOLINT(google-explicit-constructor)
  Operand(double number) : number_(number) {}        // NOLINT(google-explicit-constructor)
  Operand(int64_t number) : number_(number) {}       // NOLINT(google-explicit-constructor)
  Operand(int number) : number_(int64_t{number}) {}  // NOLINT(google-explicit-constructor)

  Value tensor() const { return value_; }
  Value beside(Graph& graph, DType dtype) const {
    return value_ ? value_ : fill(graph, number_, widened(dtype));
  }

 private:
  Value value_;
  Number number_;
};

/// The result's dtype defaults to the promotion of the tensor operands.
Value map(Op op, const std::vector<Operand>& operands, std::optional<DType> dtype = {});
Value cast(Value value, DType dtype);
/// Makes the value a rounding point: its users see exactly its dtype's value.
Value pin(Value value);
inline Value widen(Value value) { return cast(value, widened(value.dtype())); }
/// The signed integer type of the same size.
DType signed_like(DType dtype);
Value where(Value condition, Operand chosen, Operand otherwise);

inline Value operator+(Operand a, Operand b) { return map(Op::Add, {a, b}); }
inline Value operator-(Operand a, Operand b) { return map(Op::Sub, {a, b}); }
inline Value operator*(Operand a, Operand b) { return map(Op::Mul, {a, b}); }
inline Value operator/(Operand a, Operand b) { return map(Op::Div, {a, b}); }
inline Value operator&(Operand a, Operand b) { return map(Op::And, {a, b}); }
inline Value operator|(Operand a, Operand b) { return map(Op::Or, {a, b}); }
inline Value operator^(Operand a, Operand b) { return map(Op::Xor, {a, b}); }
inline Value operator<<(Operand a, Operand b) { return map(Op::ShiftLeft, {a, b}); }
inline Value operator>>(Operand a, Operand b) { return map(Op::ShiftRight, {a, b}); }
inline Value operator<(Operand a, Operand b) { return map(Op::Less, {a, b}, DType::Bool); }
inline Value operator<=(Operand a, Operand b) { return map(Op::LessEqual, {a, b}, DType::Bool); }
inline Value operator>(Operand a, Operand b) { return b < a; }
inline Value operator>=(Operand a, Operand b) { return b <= a; }
inline Value operator-(Value a) { return map(Op::Neg, {a}); }
inline Value operator~(Value a) { return map(Op::Not, {a}); }
inline Value equals(Operand a, Operand b) { return map(Op::Equal, {a, b}, DType::Bool); }
inline Value minimum(Operand a, Operand b) { return map(Op::Min, {a, b}); }
inline Value maximum(Operand a, Operand b) { return map(Op::Max, {a, b}); }
inline Value clamp(Value a, Operand low, Operand high) { return minimum(maximum(a, low), high); }
inline Value is_nan(Value a) { return ~equals(a, a); }
inline Value abs(Value a) { return map(Op::Abs, {a}); }
inline Value exp(Value a) { return map(Op::Exp, {a}); }
inline Value sigmoid(Value a) { return map(Op::Sigmoid, {a}); }
inline Value log(Value a) { return map(Op::Log, {a}); }
inline Value sqrt(Value a) { return map(Op::Sqrt, {a}); }
inline Value floor(Value a) { return map(Op::Floor, {a}); }
inline Value round(Value a) { return map(Op::Round, {a}); }

}  // namespace flyback::graph

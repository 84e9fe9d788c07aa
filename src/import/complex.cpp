#include "import/complex.h"

#include "base/util.h"

namespace flyback::import {

using namespace graph;

namespace {

/// Looks through the choice that `interleaved` makes, so that only the part is computed.
Value part_of(Value pairs, int part) {
  const Value chosen = select(pairs, -1, part);
  const auto* view = chosen.as<Reindex>();
  if (view == nullptr || !view->extents.empty() || !chosen.operand(0).is(Op::Select)) return chosen;
  const Value choice = chosen.operand(0);
  const auto* test = choice.operand(0).as<Iota>();
  if (test == nullptr) return chosen;
  const Expr outcome = at_indices(test->formula, view->map.indices);
  if (!outcome.is_constant()) return chosen;
  return cast(reindex(choice.operand(outcome != 0 ? 1 : 2), {chosen.shape(), view->map}),
              chosen.dtype());
}

}  // namespace

Value Complex::imaginary() const { return im ? im : fill(re.graph(), 0, re.dtype(), re.shape()); }

Complex Complex::each(const std::function<Value(Value)>& function) const {
  return {function(re), im ? function(im) : im};
}

Value Complex::interleaved() const {
  Shape shape = broadcast_shape(std::vector{re, imaginary()});
  shape.emplace_back(2);
  return where(iota(re.graph(), less(0, axes_of(shape).back()), DType::Bool, shape),
               unsqueeze(imaginary(), -1), unsqueeze(re, -1));
}

Complex Complex::from_interleaved(Value pairs) { return {part_of(pairs, 0), part_of(pairs, 1)}; }

Complex operator*(const Complex& a, const Complex& b) {
  if (!b.im) return a.each([&](Value part) { return part * b.re; });
  if (!a.im) return b * a;
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

Complex conjugate(const Complex& z) { return {z.re, z.im ? -z.im : z.im}; }

Complex from_polar(Value length, Value angle) {
  return {length * map(Op::Cos, {angle}), length * map(Op::Sin, {angle})};
}

bool is_complex(const Argument& argument) {
  if (const auto* list = argument.as<Arguments>()) return std::ranges::any_of(*list, is_complex);
  return argument.as<Tensor>() != nullptr && argument.as<Tensor>()->layout().is_complex;
}

bool has_complex(const Call& call) {
  return std::ranges::any_of(call.arguments(),
                             [](const auto& a) { return is_complex(a.second); }) ||
         std::ranges::any_of(call.expected(), [](const Expected& result) {
           return std::holds_alternative<Layout>(result) && std::get<Layout>(result).is_complex;
         });
}

Complex complex_operand(const Call& call, const Argument& argument, DType dtype) {
  if (argument.as<Tensor>() == nullptr || !is_complex(argument))
    return {call.operand(argument, dtype)};
  return Complex::from_interleaved(argument.as<Tensor>()->read()).each([&](Value part) {
    return cast(part, dtype);
  });
}

Tensor complex_constant(Graph& graph, double re, double im) {
  const Complex z{fill(graph, re, DType::F64), fill(graph, im, DType::F64)};
  return {z.interleaved(), {.spec = {DType::F64, {2}, {1}}, .is_complex = true}};
}

Shape shape_without_parts(const Layout& layout) {
  return {layout.spec.shape.begin(), layout.spec.shape.end() - (layout.is_complex ? 1 : 0)};
}

void give_complex(Call& call, const Complex& z) {
  call.give(call.layout().is_complex ? z.interleaved() : z.re);
}

}  // namespace flyback::import

#include "import/complex.h"

#include "base/util.h"

namespace flyback::import {

using namespace graph;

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

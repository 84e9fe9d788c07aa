#include "graph/complex.h"

#include "graph/arithmetic.h"
#include "graph/indexing.h"

namespace flyback::graph {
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

Complex cut_or_padded(const Complex& z, int axis, Expr length) {
  return z.each([&](Value part) {
    const Shape shape = with_size(part.shape(), axis, length);
    return reindex_padded(part, shape, axes_of(shape));
  });
}

Complex fourier(const Complex& z, bool is_inverse) {
  if (z.re.size(-1) == 1 || z.re.count() == 0) return z;
  if (is_inverse && !z.im) return conjugate(fourier(z));
  if (is_inverse) {  // Exchanging the parts, before and after, turns the roots the other way.
    const Complex exchanged = fourier({z.im, z.re});
    return {exchanged.im, exchanged.re};
  }
  const Value re = z.re.graph().add(Fourier{}, z.im ? std::vector{z.re, z.im} : std::vector{z.re},
                                    {z.re.type(), z.re.type()});
  return {re, {re.node, 1}};
}

}  // namespace flyback::graph

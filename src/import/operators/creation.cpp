// Operators that make a tensor from nothing but sizes and numbers.
#include "base/error.h"
#include "base/util.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

Value position(const Call& c, DType dtype) {
  return c.formula(axes_of(c.shape()).at(0), dtype, c.shape());
}

Value arange(const Call& c) {
  const auto is_whole = [&](Call::Name name) {
    return !c.has(name) || c[name].as<Expr>() != nullptr;
  };
  if (is_whole("start") && is_whole("step")) {
    const Expr value = c.size("start", 0) + axes_of(c.shape()).at(0) * c.size("step", 1);
    return c.formula(value, DType::I64, c.shape());
  }
  const DType dtype = is_float(c.dtype()) ? DType::F64 : DType::I64;
  return c.operand("start", dtype, 0) + position(c, dtype) * c.operand("step", dtype, 1);
}

/// Counts from whichever end is nearer, so that both ends are exact.
Value evenly_spaced(const Call& c) {
  const DType dtype = is_float(c.dtype()) ? widened(c.dtype()) : DType::F64;
  const auto end_point = [&](Call::Name name) {
    const Value given = c.operand(name, dtype);
    return is_float(c.dtype()) || c.has("base") ? given : cast(cast(given, c.dtype()), dtype);
  };
  const Value start = end_point("start"), end = end_point("end");
  const Expr steps = c.shape().at(0), at = axes_of(c.shape())[0];
  const Value step = (end - start) / c.formula(max(steps - 1, 1), dtype);
  return where(c.formula(less(at, max(steps / 2, 1)), DType::Bool, c.shape()),
               start + step * position(c, dtype),
               end - step * c.formula(steps - 1 - at, dtype, c.shape()));
}

}  // namespace

void add_creation(Operators& ops) {
  // The content of an empty tensor is anyone's guess, so zeros will do.
  ops.add(
      "zeros zeros_like new_zeros zero empty empty_like empty_strided empty_permuted new_empty "
      "new_empty_strided _efficientzerotensor",
      [](Call& c) { return c.constant(0, c.dtype()); });
  ops.add("ones ones_like new_ones", [](Call& c) { return c.constant(1, c.dtype()); });
  ops.add("full full_like new_full", [](Call& c) { return c.operand("fill_value", c.dtype()); });
  ops.add("fill", [](Call& c) { return c.operand("value", c.dtype()); });
  ops.add("scalar_tensor", [](Call& c) { return c.operand("s", c.dtype()); });
  ops.add("arange prims.iota", arange);
  ops.add("linspace", evenly_spaced);
  ops.add("logspace", [](Call& c) {
    if (!is_float(c.dtype())) unsupported("it must give floats");
    const Value exponents = evenly_spaced(c);
    return map(Op::Pow, {c.operand("base", exponents.dtype(), 10), exponents});
  });
  ops.add("eye", [](Call& c) {
    const Indices at = axes_of(c.shape());
    return c.formula(equal(at.at(0), at.at(1)), DType::Bool, c.shape());
  });
  ops.add("one_hot", [](Call& c) {
    const Value classes = unsqueeze(c.self(), -1);
    c.context.require((classes >= 0) & (classes < c.formula(require_axes(c.shape(), 1).back())));
    return equals(classes, c.formula(axes_of(c.shape()).back(), DType::I64, c.shape()));
  });
}

}  // namespace flyback::import

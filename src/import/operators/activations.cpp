// Activation functions. Each is computed wide and rounded once, as eager's kernels do.
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/util.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

Value softplus(Value x) { return map(Op::Log1p, {exp(x)}); }
Value log_sigmoid(Value x) { return minimum(x, 0) - softplus(-abs(x)); }
Value elu(Value x, Operand alpha, Operand input_scale) {
  return where(x > 0, x, map(Op::Expm1, {x * input_scale}) * alpha);
}

/// tanh(softplus(x)) is n / (n + 2) for n = e^x (e^x + 2), and rounds to 1 from x = 20 on.
Value mish(Value x) {
  const Value power = exp(minimum(x, 20)), n = power * (power + 2);
  return x * (n / (n + 2));
}

Value gelu(const Call& c, Value x) {
  if (c.word("approximate", "none") == "none")
    return x * 0.5 * (1 + map(Op::Erf, {x * std::sqrt(0.5)}));
  // (1 + tanh(u)) / 2 is sigmoid(2u), which costs less and does not cancel.
  const double slope = 2 * std::sqrt(2 / std::numbers::pi);
  return x * sigmoid(x * (x * x * (0.044715 * slope) + slope));
}

}  // namespace

void add_activations(Operators& ops) {
  const auto add = [&](const char* names, auto function) {
    ops.add(names, [=](Call& c) { return function(c, widen(c.self())); });
  };
  const auto number = [](const Call& c, Call::Name name, double otherwise) {
    return c.operand(name, c.dtype(), otherwise);
  };
  const auto threshold = [=](const Call& c, Call::Name name, double otherwise) {
    return cast(number(c, name, otherwise), c.dtype());
  };
  ops.add("relu", [](Call& c) { return maximum(c.self(), 0); });
  ops.add("relu6", [](Call& c) { return clamp(c.self(), 0, 6); });
  ops.add("hardtanh", [=](Call& c) {
    return clamp(c.self(), threshold(c, "min_val", -1), threshold(c, "max_val", 1));
  });
  ops.add("threshold", [=](Call& c) {
    return where(c.self() <= threshold(c, "threshold", 0), threshold(c, "value", 0), c.self());
  });
  add("gelu", gelu);
  add("silu", [](Call&, Value x) { return x * sigmoid(x); });
  add("mish", [](Call&, Value x) { return mish(x); });
  add("leaky_relu",
      [=](Call& c, Value x) { return where(x > 0, x, x * number(c, "negative_slope", 0.01)); });
  add("elu", [=](Call& c, Value x) {
    return elu(x, number(c, "alpha", 1), number(c, "input_scale", 1)) * number(c, "scale", 1);
  });
  add("selu", [](Call&, Value x) { return elu(x, 1.6732632423543772, 1) * 1.0507009873554805; });
  add("celu",
      [=](Call& c, Value x) { return elu(x, number(c, "alpha", 1), 1 / number(c, "alpha", 1)); });
  const auto hard_sigmoid = [](Value x) { return clamp(x + 3, 0, 6) * (1.0 / 6); };
  add("hardsigmoid", [=](Call&, Value x) { return hard_sigmoid(x); });
  add("hardswish", [=](Call&, Value x) { return x * hard_sigmoid(x); });
  add("hardshrink",
      [=](Call& c, Value x) { return where(abs(x) <= threshold(c, "lambd", 0.5), 0, x); });
  add("softshrink", [=](Call& c, Value x) {
    return x - clamp(x, -number(c, "lambd", 0.5), number(c, "lambd", 0.5));
  });
  add("softplus", [=](Call& c, Value x) {
    const Value beta = number(c, "beta", 1);
    return where(x * beta > number(c, "threshold", 20), x, softplus(x * beta) / beta);
  });
  add("log_sigmoid log_sigmoid_forward", [](Call&, Value x) { return log_sigmoid(x); });
  add("_prelu_kernel", [](Call& c, Value x) { return where(x > 0, x, x * c.tensor("weight")); });
  add("prelu", [](Call& c, Value x) {
    const Value weight = c.tensor("weight");
    Shape per_channel(x.rank(), 1);
    if (x.rank() > 1) per_channel[1] = weight.count();
    return where(x > 0, x, x * reshape(weight, per_channel));
  });
  add("rrelu", [=](Call& c, Value x) {
    if (c.flag("training")) unsupported("only its inference form is supported");
    return where(x > 0, x, x * ((number(c, "lower", 1.0 / 8) + number(c, "upper", 1.0 / 3)) / 2));
  });
  add("glu", [](Call& c, Value x) {
    const int axis = c.axis("dim", x.rank(), -1);
    const Expr half = c.shape().at(axis);
    return slice(x, axis, 0, half) * sigmoid(slice(x, axis, half, half));
  });
}

}  // namespace flyback::import

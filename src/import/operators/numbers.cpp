// Python numbers: taking them out of tensors, arithmetic on floats, and assertions.
#include "base/error.h"
#include "base/util.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

void item(Call& c) {
  const auto* formula = c.wants_more() ? std::get_if<Expr>(&c.expected()[0]) : nullptr;
  // A float stays on the device, where arithmetic can use it without a wait.
  if (formula == nullptr)
    return c.give_argument(RuntimeFloat{reshape(cast(c.self(), DType::F64), {})});
  const std::vector<Expr> unknown = c.context.undefined_sizes(*formula);
  // A bool is recorded as `Eq(u0, 1)`.
  const bool is_bool = c.self().dtype() == DType::Bool && unknown.size() == 1;
  c.context.read_size(c.self(), is_bool ? unknown[0] : *formula);
  c.give_argument(*formula);
}

/// The argument, if it is a number that depends on sizes alone.
std::optional<symbolic::PyNumber> as_formula(const Argument& argument) {
  if (const auto* whole = argument.as<Expr>()) return *whole;
  if (const auto* truth = argument.as<bool>()) return Expr(*truth ? 1 : 0);
  if (const auto* real = argument.as<double>()) return symbolic::PyNumber::real(*real);
  return argument.as<RuntimeFloat>() != nullptr ? argument.as<RuntimeFloat>()->formula
                                                : std::nullopt;
}

/// What Python's `function` gives, if the host can work that out from the sizes.
std::optional<symbolic::PyNumber> on_host(const Call& c, std::string_view function) {
  std::vector<symbolic::PyNumber> operands;
  for (size_t i = 0; i < c.argument_count(); ++i) {
    const std::optional<symbolic::PyNumber> operand = as_formula(c.at(i));
    if (!operand) return std::nullopt;
    operands.push_back(*operand);
  }
  if (function == "floordiv" || function == "mod" || function == "truediv") {
    c.context.require(symbolic::apply_python("ne", {operands.at(1), Expr(0)}).value().value,
                      "a number is divided by zero");
  }
  return symbolic::apply_python(function, operands);
}

using OnDevice = std::function<Value(const std::vector<Value>&)>;

/// Integers and bools are formulas where they can be. Kernels compute the floats that they use, and
/// what depends on a float from the data.
void compute(Call& c, std::string_view function, const OnDevice& on_device) {
  const std::optional<symbolic::PyNumber> known = on_host(c, function);
  if (known && !known->is_float) return c.give_argument(known->value);
  const auto* recorded = c.wants_more() ? std::get_if<Expr>(&c.expected()[0]) : nullptr;
  if (recorded != nullptr && c.context.undefined_sizes(*recorded).empty())
    return c.give_argument(*recorded);
  if (!on_device) unsupported("its operands must be integers");
  const Value result = on_device(
      mapped(sequence(c.argument_count()), [&](int i) { return c.operand(c.at(i), DType::F64); }));
  if (recorded == nullptr) return c.give_argument(RuntimeFloat{result, known});
  c.give_argument(c.context.read_size(cast(result, DType::I64), *recorded));
}

}  // namespace

void add_numbers(Operators& ops) {
  ops.define("item _local_scalar_dense", item);

  using Operands = const std::vector<Value>&;
  const auto add = [&](const std::string& names, const std::string& function, OnDevice on_device) {
    ops.define(names, [=](Call& c) { compute(c, function, on_device); });
  };
  const auto applying = [](Op op, size_t count) -> OnDevice {
    return [=](Operands x) {
      if (x.size() != count) unsupported("it must have {} operands", count);
      return count == 1 ? map(op, {x[0]}) : map(op, {x[0], x[1]});
    };
  };
  const auto add_operator = [&](const std::string& function, OnDevice on_device) {
    add("_operator." + function, function, std::move(on_device));
  };
  for (const auto& [function, op] : {std::pair("add", Op::Add),
                                     {"sub", Op::Sub},
                                     {"mul", Op::Mul},
                                     {"truediv", Op::Div},
                                     {"pow", Op::Pow},
                                     {"floordiv", Op::FloorDiv},
                                     {"mod", Op::Remainder}}) {
    add_operator(function, applying(op, 2));
  }
  for (const char* function : {"lshift", "rshift", "and_", "or_", "xor"})
    add_operator(function, {});
  add_operator("lt", [](Operands x) { return x.at(0) < x.at(1); });
  add_operator("le", [](Operands x) { return x.at(0) <= x.at(1); });
  add_operator("gt", [](Operands x) { return x.at(0) > x.at(1); });
  add_operator("ge", [](Operands x) { return x.at(0) >= x.at(1); });
  add_operator("eq", [](Operands x) { return equals(x.at(0), x.at(1)); });
  add_operator("ne", [](Operands x) { return ~equals(x.at(0), x.at(1)); });
  add_operator("neg", applying(Op::Neg, 1));
  add_operator("abs", applying(Op::Abs, 1));
  add_operator("pos", [](Operands x) { return x.at(0); });
  add("torch.sym_float", "float", [](Operands x) { return x.at(0); });
  add("torch.sym_not _operator.not_", "not_", {});
  add("torch.sym_min", "min", applying(Op::Min, 2));
  add("torch.sym_max", "max", applying(Op::Max, 2));
  add("math.trunc torch.sym_int", "trunc", applying(Op::Trunc, 1));
  add("builtins.round", "round", applying(Op::Round, 1));
  for (const Op op : {Op::Floor, Op::Ceil, Op::Sqrt, Op::Log2, Op::Sin, Op::Cos, Op::Tan, Op::Asin,
                      Op::Acos, Op::Atan, Op::Sinh, Op::Cosh, Op::Tanh}) {
    add(text("math.{0} torch._sym_{0}", op), text("{}", op), applying(op, 1));
  }

  ops.define("_assert_scalar", [](Call& c) {
    const Expr holds =
        c.at(0).as<Expr>() != nullptr ? c.size("self") : Expr(c.flag("self") ? 1 : 0);
    c.context.require(holds, c.word("assert_msg"));
  });
  ops.define("_assert_async", [](Call& c) { c.context.require(cast(c.self(), DType::Bool)); });
  // The importer checks every tensor against its record, and the runtime each size against its
  // range.
  ops.define("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size",
             [](Call&) {});
}

}  // namespace flyback::import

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

}  // namespace

void add_numbers(Operators& ops) {
  ops.define("item _local_scalar_dense", item);

  // Integers and bools that come from sizes are in the graph's record, and need no arithmetic.
  const auto add = [&](const char* names, auto function) {
    ops.define(names, [=](Call& c) {
      const auto* formula = c.wants_more() ? std::get_if<Expr>(&c.expected()[0]) : nullptr;
      if (formula != nullptr && c.context.undefined_sizes(*formula).empty())
        return c.give_argument(*formula);
      const Value result = function([&](size_t i) { return c.operand(c.at(i), DType::F64); });
      if (formula == nullptr) return c.give_argument(RuntimeFloat{result});
      c.give_argument(c.context.read_size(cast(result, DType::I64), *formula));
    });
  };
  for (const auto& [names, op] : {std::pair("_operator.add", Op::Add),
                                  {"_operator.sub", Op::Sub},
                                  {"_operator.mul", Op::Mul},
                                  {"_operator.truediv", Op::Div},
                                  {"_operator.pow", Op::Pow},
                                  {"_operator.floordiv", Op::FloorDiv},
                                  {"_operator.mod", Op::Remainder},
                                  {"torch.sym_min", Op::Min},
                                  {"torch.sym_max", Op::Max}}) {
    add(names, [op = op](const auto& at) { return map(op, {at(0), at(1)}); });
  }
  for (const auto& [names, op] : {std::pair("math.trunc torch.sym_int", Op::Trunc),
                                  {"math.floor", Op::Floor},
                                  {"math.ceil", Op::Ceil}}) {
    add(names, [op = op](const auto& at) { return map(op, {at(0)}); });
  }
  add("_operator.lt", [](const auto& at) { return at(0) < at(1); });
  add("_operator.le", [](const auto& at) { return at(0) <= at(1); });
  add("_operator.gt", [](const auto& at) { return at(0) > at(1); });
  add("_operator.ge", [](const auto& at) { return at(0) >= at(1); });
  add("_operator.eq", [](const auto& at) { return equals(at(0), at(1)); });
  add("_operator.ne", [](const auto& at) { return ~equals(at(0), at(1)); });
  add("_operator.neg", [](const auto& at) { return -at(0); });
  add("_operator.abs", [](const auto& at) { return abs(at(0)); });
  add("torch._sym_sqrt math.sqrt", [](const auto& at) { return sqrt(at(0)); });
  add("torch.sym_float _operator.pos", [](const auto& at) { return at(0); });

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

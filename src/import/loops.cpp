// PyTorch's loops: `while_loop`, `scan` and `map`.
#include "base/util.h"
#include "graph/looping.h"
#include "import/body.h"

namespace flyback::import {

using namespace graph;

namespace {

/// An argument that is a list, or nothing if it is absent.
Arguments list_at(const Call& call, size_t position) {
  if (position >= call.argument_count()) return {};
  const auto* list = call.at(position).as<Arguments>();
  if (list == nullptr) unsupported("its operands must come in lists");
  return *list;
}

std::vector<Value> values_in(const Arguments& arguments) {
  return mapped(arguments, [](const Argument& argument) {
    if (argument.as<Tensor>() == nullptr) unsupported("a loop can carry and stack only tensors");
    return argument.as<Tensor>()->read();
  });
}

Expr first_size(const std::vector<Value>& values) {
  if (values.empty()) fail("it needs a tensor to run over");
  return require_axes(values[0].shape(), 1)[0];
}

}  // namespace

std::vector<Value> Body::run_turn(const Json& input, const std::vector<Value>& own,
                                  const Arguments& shared) {
  const Json& graph = input.at("arg").at("as_graph").at("graph");
  Body body(graph, context_, sizes_);
  Arguments arguments;
  for (const Value value : own) {
    const Expected recorded = body.expected(graph.at("inputs").at(arguments.size()));
    const auto* layout = std::get_if<Layout>(&recorded);
    if (layout == nullptr || layout->spec.shape != value.shape())
      unsupported("PyTorch recorded another shape for an operand of its body");
    arguments.emplace_back(Tensor(value, *layout));
  }
  arguments.insert(arguments.end(), shared.begin(), shared.end());
  const auto contents = [&] {
    return mapped(arguments, [](const Argument& argument) {
      return argument.as<Tensor>() != nullptr ? argument.as<Tensor>()->storage().value : Value();
    });
  };
  const std::vector<Value> before = contents();
  const Arguments results = run_subgraph(input, arguments);
  if (contents() != before) unsupported("its body writes to an operand");
  return mapped(results, [&](const Argument& result) {
    const auto* truth = result.as<Expr>();
    return truth != nullptr ? iota(context_.graph(), *truth, DType::Bool) : values_in({result})[0];
  });
}

void Body::run_while_loop(const Json& inputs, Call& call) {
  constexpr int64_t kEndless = int64_t{1} << 60;
  const std::vector<Value> start = values_in(list_at(call, 2));
  const Arguments shared = list_at(call, 3);
  const auto test = [&](const std::vector<Value>& carried) {
    return reshape(cast(run_turn(inputs.at(0), carried, shared).at(0), DType::Bool), {});
  };
  const Expr runs = context_.read_size(test(start), context_.new_size(0, 1));
  const LoopValues last = loop(call.graph(), runs * kEndless, {start}, [&](const LoopValues& now) {
    const std::vector<Value> next = run_turn(inputs.at(1), now.carried, shared);
    return LoopValues{.carried = next, .goes_on = test(next)};
  });
  for (const Value value : last.carried) call.give(value);
}

void Body::run_scan(const Json& inputs, Call& call, bool carries) {
  const size_t rows = carries ? 2 : 1;
  const LoopValues start{carries ? values_in(list_at(call, 1)) : std::vector<Value>(),
                         values_in(list_at(call, rows))};
  const LoopValues all = loop(call.graph(), first_size(start.rows), start, [&](LoopValues now) {
    now.carried.insert(now.carried.end(), now.rows.begin(), now.rows.end());
    const std::vector<Value> given = run_turn(inputs.at(0), now.carried, list_at(call, rows + 1));
    const auto split = given.begin() + std::min(std::ssize(start.carried), std::ssize(given));
    return LoopValues{{given.begin(), split}, {split, given.end()}};
  });
  for (const Value value : all.carried) call.give(value);
  for (const Value value : all.rows) call.give(value);
}

}  // namespace flyback::import

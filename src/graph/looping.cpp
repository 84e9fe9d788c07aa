#include "graph/looping.h"

#include <utility>

#include "base/error.h"
#include "base/util.h"
#include "graph/arithmetic.h"

namespace flyback::graph {
namespace {

const Type kToken{DType::Bool, {}};

LoopValues values_of(Value token, size_t carried) {
  LoopValues values;
  for (size_t result = 1; result < token.node->results.size(); ++result)
    (result <= carried ? values.carried : values.rows)
        .push_back({token.node, static_cast<int>(result)});
  return values;
}

}  // namespace

LoopValues loop(Graph& graph, Expr turns, const LoopValues& start,
                const std::function<LoopValues(const LoopValues&)>& body) {
  std::vector<Value> operands;
  std::vector<Type> types = {kToken};
  for (const Value value : start.carried) operands.push_back(value), types.push_back(value.type());
  for (const Value value : start.rows) {
    operands.push_back(value);
    types.push_back({value.dtype(), {value.shape().begin() + 1, value.shape().end()}});
  }
  const size_t first = graph.nodes().size(), carried = start.carried.size();
  const Expr counter = Expr::size(text("turn{}", first), 0, std::max<int64_t>(turns->high, 1), 0);
  const Value token =
      graph.add(LoopBegin{counter, turns, static_cast<int>(carried)}, operands, types);
  const LoopValues next = body(values_of(token, carried));

  const auto types_of = [](const auto& values) {
    return mapped(values, [](Value v) { return v.type(); });
  };
  if (types_of(next.carried) != types_of(start.carried))
    unsupported("what a loop carries must keep its shape and dtype");
  for (size_t id = first; id < graph.nodes().size(); ++id) {
    const Value made{&graph.nodes()[id]};
    if (made.is(Op::Random)) unsupported("a loop cannot draw random numbers");
    if (made.as<Read>() != nullptr)
      unsupported("sizes and branches in a loop cannot depend on data");
  }
  operands = {token, next.goes_on ? next.goes_on : fill(graph, 1, DType::Bool)};
  types.resize(1 + carried);
  operands.insert(operands.end(), next.carried.begin(), next.carried.end());
  for (const Value value : next.rows) {
    operands.push_back(value);
    Shape& shape = types.emplace_back(value.type()).shape;
    shape.insert(shape.begin(), turns);
  }
  return values_of(graph.add(LoopEnd{}, operands, types), carried);
}

}  // namespace flyback::graph

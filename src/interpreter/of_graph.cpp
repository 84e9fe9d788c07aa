#include "base/util.h"
#include "interpreter/elements.h"
#include "interpreter/interpreter.h"
#include "interpreter/nodes.h"

namespace flyback::interpreter {
namespace {

using namespace graph;
using program::Operand;

/// Calls `visit` with each element's number, and its offset in memory.
void for_each_element(const TensorSpec& spec, const Frame& frame,
                      const std::function<void(size_t, int64_t)>& visit) {
  const Expr offset = offset_of(axes_of(spec.shape), spec.strides);
  size_t position = 0;
  for_each_position(spec.shape, frame, [&](const std::vector<int64_t>& axes) {
    visit(position++, frame.value_of(offset, [&](int64_t id) { return axes[id]; }));
  });
}

/// The nodes, each before the loops that it does not depend on. A `LoopEnd` also stands in the
/// place of its `LoopBegin`.
std::vector<const Node*> in_running_order(const Graph& graph) {
  std::vector<std::vector<const Node*>> open(1);
  std::vector<size_t> depths(graph.nodes().size());
  for (const Node& node : graph.nodes()) {
    size_t& depth = depths[node.id];
    for (const Value operand : node.operands) depth = std::max(depth, depths[operand.node->id]);
    if (node.as<LoopBegin>() != nullptr) {
      depth = open.size();
      open.emplace_back();
      continue;
    }
    open[depth].push_back(&node);
    if (node.as<LoopEnd>() == nullptr) continue;
    open[--depth].push_back(&node);
    std::ranges::copy(open.back(), back_inserter(open[depth]));
    open.pop_back();
  }
  return open[0];
}

/// What the launches of one program share. So it serves one call at a time.
struct State {
  explicit State(GraphPtr spelled) : graph(std::move(spelled)), arrays(*graph) {}

  GraphPtr graph;
  Arrays arrays;
};

}  // namespace

program::Program of_graph(const Graph& graph, const compiler::Options&) {
  const auto state = std::make_shared<State>(spelled_out(graph));
  const Signature& signature = state->graph->signature;
  Steps steps(signature, 0);
  const auto store = [&](Value value, const Operand& to, const TensorSpec& spec, Expr condition) {
    steps.launch({to}, condition, [=](const Frame& frame) {
      const Array& array = state->arrays.of(value, frame);
      for_each_element(spec, frame, [&](size_t position, int64_t offset) {
        write_element(frame.buffers[0], offset, spec.dtype, array[position]);
      });
    });
  };
  const auto launch = [&](const Node& node, auto work) {
    steps.launch({}, node.condition,
                 [state, &node, work](const Frame& frame) { (state->arrays.*work)(node, frame); });
  };
  const auto read_on_host = [&](const Node& node, Value value, Expr size) {
    const Operand place{Operand::Kind::Late, node.id, 8};
    store(value, place, {value.dtype()}, node.condition);
    steps.on_host(program::Read{place, value.dtype(), size}, node.condition);
  };
  std::vector<const Node*> begun;
  for (const Node* next : in_running_order(*state->graph)) {
    const Node& node = *next;
    if (const auto* input = node.as<Input>()) {
      const TensorSpec& spec = signature.parameters[input->parameter].spec;
      steps.launch({{Operand::Kind::Parameter, input->parameter}}, 1,
                   [=, &node](const Frame& frame) {
                     Array array;
                     for_each_element(spec, frame, [&](size_t, int64_t offset) {
                       array.push_back(read_element(frame.buffers[0], offset, spec.dtype));
                     });
                     state->arrays.set(node, std::move(array));
                   });
    } else if (const auto* read = node.as<Read>()) {
      read_on_host(node, node.operands[0], read->size);
    } else if (node.as<LoopEnd>() != nullptr && !contains(begun, next)) {
      begun.push_back(next);
      launch(node, &Arrays::start_loop);
      steps.open_loop(*node.operands[0].as<LoopBegin>(), node.condition);
      launch(node, &Arrays::begin_turn);
    } else if (node.as<LoopEnd>() != nullptr) {
      const Expr goes_on = Expr::size(text("goes_on{}", node.id), 0, 1, 1);
      launch(node, &Arrays::end_turn);
      read_on_host(node, node.operands[1], goes_on);
      steps.close_loop(1 - goes_on);
    } else if (const auto* require = node.as<Require>()) {
      steps.on_host(program::Require{require->condition, require->message}, node.condition);
    } else {
      launch(node, &Arrays::compute);
    }
  }
  for (const auto& [index, value] : state->graph->outputs)
    store(value, {Operand::Kind::Output, index}, signature.outputs[index], 1);
  for (const auto& [index, value] : state->graph->writes)
    store(value, {Operand::Kind::Parameter, index}, signature.parameters[index].spec, 1);
  return std::move(steps.program);
}

}  // namespace flyback::interpreter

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
  for (const Node& node : state->graph->nodes()) {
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
      const Operand place{Operand::Kind::Late, node.id, 8};
      store(node.operands[0], place, {node.operands[0].dtype()}, node.condition);
      steps.on_host(program::Read{place, node.operands[0].dtype(), read->size}, node.condition);
    } else if (const auto* require = node.as<Require>()) {
      steps.on_host(program::Require{require->condition, require->message}, node.condition);
    } else {
      steps.launch({}, node.condition,
                   [state, &node](const Frame& frame) { state->arrays.compute(node, frame); });
    }
  }
  for (const auto& [index, value] : state->graph->outputs)
    store(value, {Operand::Kind::Output, index}, signature.outputs[index], 1);
  for (const auto& [index, value] : state->graph->writes)
    store(value, {Operand::Kind::Parameter, index}, signature.parameters[index].spec, 1);
  return std::move(steps.program);
}

}  // namespace flyback::interpreter

// Recurrent layers.
#include <utility>

#include "base/error.h"
#include "base/util.h"
#include "graph/looping.h"
#include "graph/products.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

/// The hidden state, and then an LSTM's cell state.
using State = std::vector<Value>;
/// Takes the products of the input and of the hidden state, with all gates side by side.
using Cell = State (*)(Value from_input, Value from_hidden, const State& state);

Value tanh(Value x) { return map(Op::Tanh, {x}); }

Value gate(Value gates, int number, const State& state) {
  const Expr width = state.back().size(-1);
  return slice(gates, -1, number * width, width);
}

State lstm(Value x, Value h, const State& state) {
  const auto sum = [&](int number) { return gate(x + h, number, state); };
  const Value cell = sigmoid(sum(1)) * state.at(1) + sigmoid(sum(0)) * tanh(sum(2));
  return {sigmoid(sum(3)) * tanh(cell), cell};
}

State gru(Value x, Value h, const State& state) {
  const Value reset = sigmoid(gate(x + h, 0, state)), keep = sigmoid(gate(x + h, 1, state));
  const Value fresh = tanh(gate(x, 2, state) + reset * gate(h, 2, state));
  return {fresh + keep * (state[0] - fresh)};
}

struct Layer {
  Value input_weight, hidden_weight, input_bias, hidden_bias, projection;
};

Value linear(const Call& c, Value x, Value weight, Value bias = {}) {
  const Value y = contract(cast(x, weight.dtype()), weight, {.tf32 = c.context.tf32_products});
  return bias ? y + bias : y;
}

State step(const Call& c, Cell cell, const Layer& layer, Value from_input, const State& state) {
  State next = cell(from_input, linear(c, state[0], layer.hidden_weight, layer.hidden_bias), state);
  if (layer.projection) next[0] = linear(c, next[0], layer.projection);
  return mapped(next, [&](Value part) { return cast(part, layer.hidden_weight.dtype()); });
}

State first_state(const Call& c) {
  const State state = c["hx"].as<Arguments>() != nullptr ? c.tensors("hx") : State{c.tensor("hx")};
  if (state.empty()) fail("it needs a first state");
  return state;
}

void run_cell(Call& c, Cell cell) {
  const Layer layer{
      c.tensor("w_ih"), c.tensor("w_hh"), c.optional_tensor("b_ih"), c.optional_tensor("b_hh"), {}};
  const Value from_input = linear(c, c.self(), layer.input_weight, layer.input_bias);
  for (const Value part : step(c, cell, layer, from_input, first_state(c))) c.give(part);
}

/// One for each direction of each layer.
std::vector<Layer> layers_of(const Call& c, const State& first) {
  const std::vector<Value> weights = c.tensors("params");
  const bool projects = first.front().size(-1) != first.back().size(-1);
  size_t next = 0;
  const auto take = [&](bool is_there) { return is_there ? weights.at(next++) : Value(); };
  std::vector<Layer> layers;
  while (next < weights.size()) {
    layers.push_back({take(true), take(true), take(c.flag("has_biases")),
                      take(c.flag("has_biases")), take(projects)});
  }
  return layers;
}

/// Runs one layer over the first axis, forwards or backwards. Its rows are the hidden states.
LoopValues run_over(const Call& c, Cell cell, const Layer& layer, Value x, const State& first,
                    bool is_backward) {
  const auto in_turn = [&](Value rows) {
    return reindex(rows, rows.shape(), [&](const Indices& at) {
      return is_backward ? with_size(at, 0, rows.size(0) - 1 - at[0]) : at;
    });
  };
  const Value from_input = in_turn(linear(c, x, layer.input_weight, layer.input_bias));
  const State start =
      mapped(first, [&](Value part) { return cast(part, layer.hidden_weight.dtype()); });
  if (x.size(0) == 1) {
    const State next = step(c, cell, layer, select(from_input, 0, 0), start);
    return {next, {unsqueeze(next[0], 0)}};
  }
  const LoopValues all =
      loop(c.graph(), x.size(0), {start, {from_input}}, [&](const LoopValues& now) {
        const State next = step(c, cell, layer, now.rows[0], now.carried);
        return LoopValues{next, {next[0]}};
      });
  return {all.carried, {in_turn(all.rows[0])}};
}

void run_layers(Call& c, Cell cell) {
  if (c.has("batch_sizes")) unsupported("packed sequences are not supported");
  if (c.flag("train") && c.real("dropout") > 0) unsupported("only its inference form is supported");
  const int time = c.flag("batch_first") ? 1 : 0, directions = c.flag("bidirectional") ? 2 : 1;
  Value x = c.self();
  const State first = first_state(c);
  const std::vector<Layer> layers = layers_of(c, first);
  std::vector<State> last;
  std::vector<Value> halves;
  for (const int number : sequence(layers.size())) {
    const State state = mapped(first, [&](Value all) { return select(all, 0, number); });
    const LoopValues run =
        run_over(c, cell, layers[number], move_axis(x, time, 0), state, number % directions == 1);
    last.push_back(run.carried);
    halves.push_back(move_axis(run.rows[0], 0, time));
    if (std::ssize(halves) == directions) x = concatenate(std::exchange(halves, {}), -1);
  }
  c.give(x);
  for (const int part : sequence(first.size())) {
    const Value all =
        concatenate(mapped(last, [&](const State& s) { return unsqueeze(s[part], 0); }), 0);
    // On the CPU, torch 2.11 records an LSTM's states with an axis that eager's do not have.
    c.give_argument(Tensor(all, {{all.dtype(), all.shape(), contiguous_strides(all.shape())}}));
  }
}

}  // namespace

void add_recurrent(Operators& ops) {
  const auto add = [&](const std::string& name, Cell cell) {
    ops.define(name, [=](Call& c) { run_layers(c, cell); });
    ops.define(name + "_cell", [=](Call& c) { run_cell(c, cell); });
  };
  add("lstm", lstm);
  add("gru", gru);
  add("rnn_tanh", [](Value x, Value h, const State&) { return State{tanh(x + h)}; });
  add("rnn_relu", [](Value x, Value h, const State&) { return State{maximum(x + h, 0)}; });
}

}  // namespace flyback::import

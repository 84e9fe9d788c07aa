#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// A result this small is folded even if it is larger than what it comes from.
constexpr int64_t kSmallBytes = 16 << 10;

int64_t bytes_in(const Type& type) {
  return element_count(type.shape).hint() * bytes_of(type.dtype);
}

/// For each node, whether its results are to be constants of the program.
std::vector<bool> choose_constants(const Graph& graph) {
  std::vector<bool> stored(graph.nodes().size());
  std::vector<int64_t> held(
      stored.size());  // The bytes of the constants that each node comes from.
  for (const Node& node : graph.nodes()) {
    if (!node.is_constant) continue;
    const Value value{&node};
    const int64_t own = bytes_in(value.type());
    int64_t sources = 0;
    for (const Value operand : node.operands) sources += held[operand.node->id];
    const bool is_view = value.as<Reindex>() != nullptr && node.operands.size() == 1;
    const bool is_worth_it =
        own <= sources + sources / 4 || (own <= kSmallBytes && !value.is(Op::Cast));
    stored[node.id] =
        value.as<Input>() != nullptr || (!node.operands.empty() && !is_view && is_worth_it);
    held[node.id] = stored[node.id] ? own : std::min(own, sources);
  }
  return stored;
}

class Splitter {
 public:
  explicit Splitter(const Graph& graph) : graph_(graph), stored_(choose_constants(graph)) {}

  Frozen split() {
    const std::vector<Parameter>& parameters = graph_.signature.parameters;
    main_->signature = graph_.signature;
    main_->signature.parameters.clear();
    for (const Parameter& parameter : parameters) {
      const bool is_frozen = parameter.role == Role::Constant;
      std::vector<Parameter>& list = (is_frozen ? packer_ : main_)->signature.parameters;
      new_index_.push_back(static_cast<int>(list.size()));
      list.push_back(parameter);
      if (is_frozen) list.back().role = Role::Tensor;
    }
    for (Result& result : main_->signature.results) {
      if (result.kind == Result::Kind::Argument) result.source = new_index_[result.source];
    }

    // Stored values first go to the packer. Only those that something else reads become constants.
    const std::vector<int> uses = count_uses(graph_);
    std::vector<bool> is_read(uses.size());
    for (const Destination& output : graph_.outputs) is_read[output.value.node->id] = true;
    for (const Destination& write : graph_.writes) is_read[write.value.node->id] = true;
    for (auto node = graph_.nodes().rbegin(); node != graph_.nodes().rend(); ++node) {
      if (stored_[node->id] || (!is_read[node->id] && !node->has_effect())) continue;
      for (const Value operand : node->operands) is_read[operand.node->id] = true;
    }
    rebuild(graph_, *main_, [&](const Node& old, const std::vector<Value>&) -> std::vector<Value> {
      if (old.is_constant) copy_to_packer(old);
      const auto* input = std::get_if<Input>(&old.primitive);
      if (!old.is_constant && input != nullptr)
        return {main_->add(Input{new_index_[input->parameter]}, {}, old.results)};
      if (!stored_[old.id]) return {};
      return mapped(sequence(old.results.size()), [&](int result) {
        return is_read[old.id] ? add_constant({&old, result})
                               : main_->add(Empty{}, {}, {old.results[result]});
      });
    });
    for (Destination& write : main_->writes) write.index = new_index_[write.index];
    return {rebuild(*main_), std::move(packer_)};
  }

 private:
  void copy_to_packer(const Node& old) {
    packer_->origin = old.origin;
    const auto* input = std::get_if<Input>(&old.primitive);
    const auto operands = mapped(old.operands, [&](Value operand) { return in_packer(operand); });
    packed_[old.id] =
        input != nullptr
            ? std::vector{packer_->add(Input{new_index_[input->parameter]}, {}, old.results)}
            : copy_node(old, operands, *packer_);
  }

  Value in_packer(Value old) const { return packed_.at(old.node->id)[old.result]; }

  Value add_constant(Value old) {
    Signature& packing = packer_->signature;
    std::vector<Parameter>& parameters = main_->signature.parameters;
    Parameter constant{.name = "packed." + std::to_string(packing.outputs.size()),
                       .role = Role::Constant};
    if (const auto* input = old.as<Input>()) {
      constant = graph_.signature.parameters[input->parameter];
      packing.results.push_back(
          {Result::Kind::Argument, new_index_[input->parameter], constant.spec});
    } else {
      const auto* staged = old.as<Stage>();
      constant.spec = {
          old.dtype(), old.shape(),
          staged != nullptr ? staged->strides(old.type()) : contiguous_strides(old.shape())};
      const int index = static_cast<int>(packing.outputs.size());
      packing.outputs.push_back(constant.spec);
      packing.results.push_back({Result::Kind::Output, index, constant.spec});
      packer_->outputs.push_back({index, in_packer(old)});
    }
    parameters.push_back(constant);
    return main_->add(Input{static_cast<int>(parameters.size()) - 1}, {}, {old.type()});
  }

  const Graph& graph_;
  std::vector<bool> stored_;
  GraphPtr main_ = std::make_unique<Graph>(), packer_ = std::make_unique<Graph>();
  std::vector<int> new_index_;
  std::vector<std::vector<Value>> packed_ = std::vector<std::vector<Value>>(stored_.size());
};

}  // namespace

Frozen split_frozen(const Graph& graph) { return Splitter(graph).split(); }

}  // namespace flyback::rewrite

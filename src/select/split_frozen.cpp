#include <map>

#include "base/util.h"
#include "graph/rebuild.h"
#include "select/select.h"

namespace flyback::select {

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

/// The variants share one packer, so that a weight which they pack alike is held once.
class Splitter {
 public:
  explicit Splitter(const Signature& signature) : parameters_(signature.parameters) {
    for (const Parameter& parameter : signature.parameters) {
      const bool is_frozen = parameter.role == Role::Constant;
      std::vector<Parameter>& weights = packer_->signature.parameters;
      new_index_.push_back(is_frozen ? static_cast<int>(weights.size()) : live_count_++);
      if (is_frozen) weights.emplace_back(parameter).role = Role::Tensor;
    }
  }

  /// The graph with constants in place of what the packer computes. It takes all so far.
  GraphPtr without_frozen(const Graph& graph) {
    Graph main;
    main.signature = with_constants(graph.signature);
    std::vector<Parameter>& parameters = main.signature.parameters;

    // Stored values first go to the packer. Only those that something else reads become constants.
    const std::vector<bool> stored = choose_constants(graph), is_read = read_by_main(graph, stored);
    packed_.assign(stored.size(), {});
    rebuild(graph, main, [&](const Node& old, const std::vector<Value>&) -> std::vector<Value> {
      if (old.is_constant) copy_to_packer(old);
      if (const auto* input = old.as<Input>(); input != nullptr && !old.is_constant)
        return {main.add(Input{new_index_[input->parameter]}, {}, old.results)};
      if (!stored[old.id]) return {};
      return mapped(sequence(old.results.size()), [&](int result) {
        const Value value{&old, result};
        if (!is_read[old.id]) return main.add(Empty{}, {}, {value.type()});
        const int index = live_count_ + constant_for(value);
        if (index == std::ssize(parameters)) parameters.push_back(constants_.back());
        return main.add(Input{index}, {}, {value.type()});
      });
    });
    for (Destination& write : main.writes) write.index = new_index_[write.index];
    return rebuild(main);
  }

  /// With all constants so far in place of the frozen weights.
  Signature with_constants(Signature signature) const {
    std::erase_if(signature.parameters,
                  [](const Parameter& own) { return own.role == Role::Constant; });
    signature.parameters.insert(signature.parameters.end(), constants_.begin(), constants_.end());
    for (Result& result : signature.results) {
      if (result.kind == Result::Kind::Argument) result.source = new_index_[result.source];
    }
    return signature;
  }

  GraphPtr packer() { return std::move(packer_); }

 private:
  static std::vector<bool> read_by_main(const Graph& graph, const std::vector<bool>& stored) {
    std::vector<bool> is_read(stored.size());
    for (const Destination& output : graph.outputs) is_read[output.value.node->id] = true;
    for (const Destination& write : graph.writes) is_read[write.value.node->id] = true;
    for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
      if (stored[node->id] || (!is_read[node->id] && !node->has_effect())) continue;
      for (const Value operand : node->operands) is_read[operand.node->id] = true;
    }
    return is_read;
  }

  void copy_to_packer(const Node& old) {
    packer_->origin = old.origin;
    const auto* input = old.as<Input>();
    const auto operands = mapped(old.operands, [&](Value operand) { return in_packer(operand); });
    packed_[old.id] =
        input != nullptr
            ? std::vector{packer_->add(Input{new_index_[input->parameter]}, {}, old.results)}
            : copy_node(old, operands, *packer_);
  }

  Value in_packer(Value old) const { return packed_.at(old.node->id)[old.result]; }

  /// Its position among the constants.
  int constant_for(Value old) {
    const Value packed = in_packer(old);
    const auto [known, is_new] =
        positions_.try_emplace({packed.node->id, packed.result}, constants_.size());
    if (!is_new) return known->second;
    Signature& packing = packer_->signature;
    if (const auto* input = old.as<Input>()) {
      const Parameter& weight = constants_.emplace_back(parameters_[input->parameter]);
      packing.results.push_back(
          {Result::Kind::Argument, new_index_[input->parameter], weight.spec});
      return known->second;
    }
    const auto* staged = old.as<Stage>();
    const TensorSpec spec = {
        old.dtype(), old.shape(),
        staged != nullptr ? staged->strides(old.type()) : contiguous_strides(old.shape())};
    const int index = static_cast<int>(packing.outputs.size());
    packing.outputs.push_back(spec);
    packing.results.push_back({Result::Kind::Output, index, spec});
    packer_->outputs.push_back({index, packed});
    constants_.push_back({"packed." + std::to_string(index), Role::Constant, spec});
    return known->second;
  }

  std::vector<Parameter> parameters_, constants_;
  std::vector<int> new_index_;  ///< Of each parameter, among the packer's or among the others.
  int live_count_ = 0;
  GraphPtr packer_ = std::make_unique<Graph>();
  std::map<std::pair<int, int>, int> positions_;  ///< By the packer's node and result.
  std::vector<std::vector<Value>> packed_;        ///< For each node of the variant in work.
};

}  // namespace

Selected split_frozen(const Signature& signature, std::vector<Variant> variants) {
  Splitter splitter(signature);
  for (Variant& variant : variants) variant.graph = splitter.without_frozen(*variant.graph);
  Selected selected{splitter.with_constants(signature), std::move(variants), splitter.packer()};
  // Earlier variants also take the constants that later ones added.
  const std::vector<Parameter>& all = selected.signature.parameters;
  for (const Variant& variant : selected.variants) {
    std::vector<Parameter>& own = variant.graph->signature.parameters;
    own.insert(own.end(), all.begin() + std::ssize(own), all.end());
  }
  return selected;
}

}  // namespace flyback::select

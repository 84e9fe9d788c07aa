#include "graph/graph.h"

#include <bit>

#include "base/error.h"
#include "base/util.h"

namespace flyback {

std::string Origin::str() const {
  return text("{}{}{}", op, module.empty() ? "" : " in module " + module,
              line.empty() ? "" : " at " + line);
}

std::string_view Origin::bare_op() const {
  const std::string_view name = std::string_view(op).substr(op.find('.') + 1);
  return name.substr(0, name.find('.'));
}

}  // namespace flyback

namespace flyback::graph {
namespace {

uint64_t bits_of(const Number& number) {
  return std::visit([](auto value) { return std::bit_cast<uint64_t>(value); }, number);
}

uint64_t hash_of(const Node& node) {
  uint64_t hash =
      std::visit(Overloaded{[](const Input& input) -> uint64_t { return input.parameter; },
                            [](const Fill& fill) { return bits_of(fill.number); },
                            [](const Iota& iota) { return iota.formula->hash; },
                            [](const Map& map) { return static_cast<uint64_t>(map.op); },
                            [](const Reindex& reindex) {
                              uint64_t mixed = 0;
                              for (const Expr index : reindex.map.indices)
                                mixed = hash_combine(mixed, index->hash);
                              return mixed;
                            },
                            [](const Require& require) { return require.condition->hash; },
                            [](const auto&) -> uint64_t { return 0; }},
                 node.primitive);
  hash = hash_combine(hash, node.primitive.index());
  for (const Value operand : node.operands) hash = hash_combine(hash, operand.node->id);
  for (const Type& type : node.results) {
    for (const Expr size : type.shape) hash = hash_combine(hash, size->hash);
  }
  return hash;
}

bool mentions_sizes(Expr formula) { return !sizes_in(formula).empty(); }

bool is_constant(const Node& node) {
  if (node.has_effect() || node.condition != 1 || !is_static(node.results[0].shape)) return false;
  const auto is_fixed = [](const IndexMap& map) {
    return !mentions_sizes(map.guard) && std::ranges::none_of(map.indices, mentions_sizes);
  };
  const auto& parameters = node.graph->signature.parameters;
  return std::ranges::all_of(node.operands, &Value::is_constant) &&
         std::visit(
             Overloaded{
                 [&](const Input& p) { return parameters[p.parameter].role == Role::Constant; },
                 [&](const Iota& p) { return !mentions_sizes(p.formula); },
                 [&](const Rank& p) { return !mentions_sizes(p.rank); },
                 [&](const Reindex& p) { return is_fixed(p.map); },
                 [&](const Scatter& p) { return is_fixed(p.map); },
                 [](const Score&) { return false; }, [](const LoopBegin&) { return false; },
                 [](const auto&) { return true; }},
             node.primitive);
}

bool uses_score(const Node& node) {
  return std::holds_alternative<Score>(node.primitive) ||
         (!std::holds_alternative<Attention>(node.primitive) &&
          std::ranges::any_of(node.operands, [](Value from) { return from.node->uses_score; }));
}

}  // namespace

Shape Stage::strides(const Type& type) const {
  std::vector<int> order = sequence(type.shape.size());
  if (order.empty()) return {};
  std::ranges::stable_partition(order, [&](int other) { return other != axis; });
  Shape room = type.shape;
  const int unit = std::max(row_alignment / bytes_of(type.dtype), 1);
  room[axis] = ceil_div(room[axis], unit) * unit;
  return strides_in_order(room, order);
}

bool Fill::operator==(const Fill& other) const { return bits_of(number) == bits_of(other.number); }

bool Node::has_effect() const {
  const auto* map = std::get_if<Map>(&primitive);
  return results.empty() || as<LoopEnd>() != nullptr || (map != nullptr && map->op == Op::Assert);
}

void Graph::require(Expr condition, std::string message) {
  if (condition != 1) add(Require{condition, std::move(message)}, {}, {});
}

Value Graph::add(Primitive primitive, std::vector<Value> operands, std::vector<Type> results) {
  Node node{.primitive = std::move(primitive),
            .operands = std::move(operands),
            .results = std::move(results),
            .condition = condition,
            .origin = origin,
            .graph = this,
            .id = static_cast<int>(nodes_.size())};
  const uint64_t hash = hash_of(node);
  const Node* twin = by_hash_.find(hash, [&](const Node& known) {
    return known.primitive == node.primitive && known.operands == node.operands &&
           known.results == node.results && (known.condition == condition || known.condition == 1);
  });
  if (twin != nullptr) {
    repeats.emplace_back(twin, origin);
    return {twin};
  }
  verify(node);
  node.is_constant = is_constant(node);
  node.uses_score = uses_score(node);
  const Node& added = nodes_.emplace_back(std::move(node));
  if (!std::holds_alternative<Empty>(added.primitive)) by_hash_.add(hash, added);
  return {&added};
}

}  // namespace flyback::graph

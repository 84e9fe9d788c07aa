#include "base/text.h"
#include "base/util.h"
#include "graph/graph.h"

namespace flyback::graph {
namespace {

std::string describe(const IndexMap& map) {
  return text("[{}]{}", join(map.indices), map.guard == 1 ? "" : text(" where {}", map.guard));
}

}  // namespace

std::string Node::str(const std::string& in) const {
  using Text = std::string;
  return std::visit(
      Overloaded{
          [&](const Input& p) { return "input " + graph->signature.parameters[p.parameter].name; },
          [&](const Empty&) { return Text("empty"); },
          [&](const Fill& p) { return text("fill {}", as_real(p.number)); },
          [&](const Iota& p) { return text("iota {}", p.formula); },
          [&](const Map& p) { return text("{}({})", p.op, in); },
          [&](const Reindex& p) { return text("reindex({}) {}", in, describe(p.map)); },
          [&](const Scatter& p) {
            return text("scatter{}({}) {}", p.combiner ? text("<{}>", *p.combiner) : "", in,
                        describe(p.map));
          },
          [&](const Reduce& p) { return text("reduce<{}>({})", p.combiner, in); },
          [&](const Scan& p) { return text("scan<{}>({})", p.combiner, in); },
          [&](const Sort& p) { return text("sort{}({})", p.descending ? "<descending>" : "", in); },
          [&](const Rank& p) { return text("rank<{}>({})", p.rank, in); },
          [&](const Contraction& p) {
            return text("contraction{}({})",
                        p.is_banded                     ? "<banded>"
                        : p.packing == Packing::Nibbles ? "<nibbles>"
                                                        : "",
                        in);
          },
          [&](const Attention& p) {
            return text("attention{}({})", p.causal ? "<causal>" : "", in);
          },
          [&](const Stage&) { return text("stage({})", in); },
          [&](const Read& p) { return text("read {} from {}", p.size, in); },
          [&](const Require& p) { return text("require {}", p.condition); }},
      primitive);
}

std::string Type::str() const { return text("{}[{}]", traits(dtype).brief, join(shape)); }

std::string Value::str() const {
  return result == 0 ? text("%{}", node->id) : text("%{}.{}", node->id, result);
}

std::string Graph::str() const {
  std::string printed;
  for (const Node& node : nodes_) {
    if (!node.results.empty()) printed += text("%{}: {} = ", node.id, join(node.results));
    printed += node.str(join(node.operands)) +
               (node.condition == 1 ? "\n" : text(" if {}\n", node.condition));
  }
  for (const auto& [index, value] : writes) {
    printed += text("write {} = {}\n", signature.parameters[index].name, value);
  }
  for (const auto& [index, value] : outputs) printed += text("output_{} = {}\n", index, value);
  return printed;
}

}  // namespace flyback::graph

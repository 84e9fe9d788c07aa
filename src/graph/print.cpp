#include "base/text.h"
#include "base/util.h"
#include "graph/graph.h"

namespace flyback::graph {
namespace {

std::string describe(const IndexMap& map) {
  return text("[{}]{}", join(map.indices), map.guard == 1 ? "" : text(" where {}", map.guard));
}

/// In angle brackets, the words whose conditions hold.
std::string qualifiers(std::initializer_list<std::pair<bool, std::string>> words) {
  std::vector<std::string> held;
  for (const auto& [holds, word] : words) {
    if (holds) held.push_back(word);
  }
  return held.empty() ? "" : text("<{}>", join(held));
}

std::string describe(const Contraction& how) {
  const OperandFormat& format = how.b_format;
  const GemmOperands<int> has = how.named(std::vector(10, 1));
  static constexpr std::array kCodes = {"", "int8", "int4", "table codes", "e4m3", "e2m1"};
  return qualifiers(
      {{how.family == GemmFamily::Skinny, "skinny"},
       {how.family == GemmFamily::Streaming, "streaming"},
       {format.is_quantized(), text("{} in {}x{}", kCodes.at(static_cast<size_t>(format.codes)),
                                    format.block.n, format.block.k)},
       {has.zero_points, "zero points"},
       {has.scales, "scales"},
       {has.offsets, "offsets"},
       {has.a_scales, "scales of A"},
       {how.window.has_value(), "window"},
       {has.k_begin, "K ranges"},
       {has.group_ends, "groups"}});
}

std::string describe(const Attention& how) {
  const AttentionOperands<int> has = how.named(std::vector(8, 1));
  return qualifiers({{has.score_mod, "score_mod"},
                     {has.bias, "bias"},
                     {has.key_begin, "key_begin"},
                     {has.key_end, "key_end"},
                     {has.needs_bias, "needs_bias"}});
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
          [&](const Order&) { return text("order({})", in); },
          [&](const Search& p) { return text("search{}({})", p.right ? "<right>" : "", in); },
          [&](const SegmentReduce& p) { return text("segment_reduce<{}>({})", p.combiner, in); },
          [&](const Fourier&) { return text("fourier({})", in); },
          [&](const Contraction& p) { return text("contraction{}({})", describe(p), in); },
          [&](const Attention& p) { return text("attention{}({})", describe(p), in); },
          [&](const Score&) { return Text("score"); },
          [&](const Stage&) { return text("stage({})", in); },
          [&](const LoopBegin& p) {
            return text("loop<{} turns, {} carried>({})", p.turns, p.carried, in);
          },
          [&](const LoopEnd&) { return text("end_loop({})", in); },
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

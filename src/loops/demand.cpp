#include "loops/demand.h"

#include "base/util.h"

namespace flyback::loops {

using namespace graph;

namespace {

/// Marks the steps of a mask that are at least as large as one head's scores.
void mark_mostly_skipped(Value mask, Expr scores, std::vector<Demand>& demands) {
  bool& is_marked = demands[mask.node->id].is_mostly_skipped;
  if (is_marked || (mask.as<Map>() == nullptr && mask.as<Reindex>() == nullptr) ||
      mask.count().hint() < scores.hint())
    return;
  is_marked = true;
  for (const Value operand : mask.node->operands) mark_mostly_skipped(operand, scores, demands);
}

}  // namespace

std::vector<Demand> find_demands(const Graph& graph) {
  std::vector<Demand> demands(graph.nodes().size());
  const auto wanted_in = [&](Value value, const Shape& strides) {
    Demand& demand = demands[value.node->id];
    if (demand.strides.empty()) demand.strides = strides;
  };
  const auto deliver = [&](Value value, const TensorSpec& spec) {
    ++demands[value.node->id].readers;
    wanted_in(value, spec.strides);
  };
  for (const auto& [index, value] : graph.writes)
    deliver(value, graph.signature.parameters[index].spec);
  for (const auto& [index, value] : graph.outputs) deliver(value, graph.signature.outputs[index]);

  std::vector<bool> is_segmented(demands.size());
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    const Demand own = demands[node->id];
    if (own.readers == 0 && !node->has_effect()) continue;
    std::vector<Value> operands;
    for (const Value operand : node->operands) push_unique(operands, operand);
    for (const Value operand : operands) ++demands[operand.node->id].readers;
    if (operands.empty()) continue;

    const Value result{&*node}, first = operands[0];
    if (const auto* how = result.as<Attention>()) {
      const AttentionOperands<Value> in = how->named(node->operands);
      if (in.needs_bias) mark_mostly_skipped(in.bias, in.q.size(2) * in.k.size(2), demands);
    } else if (const auto* view = result.as<Reindex>()) {
      Demand& source = demands[first.node->id];
      const bool is_gather = !view->extents.empty();
      const int64_t quarters = view->map.guard == 1 ? 5 : 16;  // Padding shows nothing twice.
      if (!is_gather) source.readers += own.readers - 1;
      source.repeated = source.repeated || own.repeated ||
                        4 * result.count().hint() > quarters * first.count().hint();
    } else if (result.is(Op::Cast) && is_half(first.dtype()) && result.dtype() == DType::F32) {
      // If anything is stored for the readers of a widened value, it should be the narrow one.
      Demand& source = demands[first.node->id];
      source.readers += own.readers - 1;
      source.repeated = source.repeated || own.repeated;
    } else if (const auto* staged = result.as<Stage>()) {
      wanted_in(first, staged->strides(first.type()));
    } else if (result.as<Scatter>() != nullptr) {
      wanted_in(first, own.strides);
    } else if (result.as<LoopEnd>() != nullptr) {
      // A value that is both carried and stacked is stored twice.
      for (const Value operand : operands)
        demands[operand.node->id].readers +=
            static_cast<int>(std::ranges::count(node->operands, operand)) - 1;
    } else if (result.as<Search>() != nullptr) {
      demands[first.node->id].repeated = true;
    } else if (result.as<SegmentReduce>() != nullptr) {
      // Several of these share the items out between them.
      if (is_segmented[first.node->id]) --demands[first.node->id].readers;
      is_segmented[first.node->id] = true;
    }
  }
  return demands;
}

}  // namespace flyback::loops

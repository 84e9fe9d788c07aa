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

/// The length of a view's last axis if that is a short broadcast, else 1.
int64_t copies_along_last_axis(Value view) {
  constexpr int64_t kMostCopies = 4;
  const Reindex& how = *view.as<Reindex>();
  if (view.rank() == 0 || !how.extents.empty() || !view.size(-1).is_constant()) return 1;
  const auto varies = [&](Expr index) { return index.uses(symbolic::index_bit(view.rank() - 1)); };
  const int64_t length = view.size(-1)->value;
  const bool is_broadcast = !varies(how.map.guard) && std::ranges::none_of(how.map.indices, varies);
  return is_broadcast && length > 1 && length <= kMostCopies ? length : 1;
}

}  // namespace

std::vector<Demand> find_demands(const Graph& graph) {
  std::vector<Demand> demands(graph.nodes().size());
  const auto wanted_in = [&](Value value, const Shape& strides) {
    Demand& demand = demands[value.node->id];
    if (demand.strides.empty()) demand.strides = strides;
  };
  const auto deliver = [&](Value value, const TensorSpec& spec) {
    demands[value.node->id].add_readers(1, 1);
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
    for (const Value operand : operands) demands[operand.node->id].add_readers(1, 1);
    if (operands.empty()) continue;

    const Value result{&*node}, first = operands[0];
    if (const auto* how = result.as<Attention>()) {
      const AttentionOperands<Value> in = how->named(node->operands);
      if (in.needs_bias) mark_mostly_skipped(in.bias, in.q.size(2) * in.k.size(2), demands);
    } else if (const auto* view = result.as<Reindex>()) {
      Demand& source = demands[first.node->id];
      const double growth = static_cast<double>(result.count().hint()) /
                            static_cast<double>(std::max<int64_t>(first.count().hint(), 1));
      const int64_t copies = copies_along_last_axis(result);
      const double slack = view->map.guard == 1 ? 1.25 : 4;  // Padding shows nothing twice.
      if (view->extents.empty())
        source.add_readers(own.readers - 1, own.coverage * std::min(growth, 1.0) - 1);
      source.copies = std::max(source.copies, own.copies * copies);
      source.repeated =
          source.repeated || own.repeated || growth > slack * static_cast<double>(copies);
    } else if (result.is(Op::Cast) && is_half(first.dtype()) && result.dtype() == DType::F32) {
      // If anything is stored for the readers of a widened value, it should be the narrow one.
      Demand& source = demands[first.node->id];
      source.add_readers(own.readers - 1, own.coverage - 1);
      source.copies = std::max(source.copies, own.copies);
      source.repeated = source.repeated || own.repeated;
    } else if (result.is(Op::Select) && result.dtype() == DType::I64) {
      // `i < 0 ? i + n : i` is one expression, which reads its index once.
      for (const Value step : operands) {
        if (step.as<Map>() != nullptr && demands[step.node->id].readers == 1 &&
            contains(step.node->operands, node->operands[2]))
          demands[node->operands[2].node->id].add_readers(-1, -1);
      }
    } else if (const auto* staged = result.as<Stage>()) {
      wanted_in(first, staged->strides(first.type()));
    } else if (result.as<Scatter>() != nullptr) {
      wanted_in(first, own.strides);
    } else if (result.as<LoopEnd>() != nullptr) {
      // A value that is both carried and stacked is stored twice.
      for (const Value operand : operands) {
        const int more = static_cast<int>(std::ranges::count(node->operands, operand)) - 1;
        demands[operand.node->id].add_readers(more, more);
      }
    } else if (result.as<Search>() != nullptr) {
      demands[first.node->id].repeated = true;
    } else if (result.as<SegmentReduce>() != nullptr) {
      // Several of these share the items out between them.
      if (is_segmented[first.node->id]) demands[first.node->id].add_readers(-1, -1);
      is_segmented[first.node->id] = true;
    }
  }
  return demands;
}

}  // namespace flyback::loops

#include "base/util.h"
#include "graph/elementwise.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "select/operand_layout.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

/// Smaller attention has too few scores for their loads to matter.
constexpr int64_t kLeastGpuSide = 64, kLeastCpuSide = 16;
constexpr int64_t kMostBytes = 512 << 20;
/// A tensor this many times smaller than the bias is read from the cache, many scores to a load.
constexpr int64_t kLeastSpread = 4;
constexpr int kMostSteps = 8;

/// How many loads each element takes that its neighbours cannot share.
int64_t dense_loads(Value value, int steps = kMostSteps) {
  if (!varies_along(value, 2) || !varies_along(value, 3) || value.as<Iota>() != nullptr) return 0;
  const Value source = under_view(value);
  const auto* step = source.as<Map>();
  const bool is_gather = source.as<Reindex>() != nullptr;
  if (!is_gather && source.count().hint() * kLeastSpread <= unbroadcast(value).count().hint())
    return 0;
  if (steps == 0 || (step == nullptr && !is_gather)) return 1;
  int64_t loads = is_gather ? 1 : 0;
  for (const Value operand : std::span(source.node->operands).subspan(is_gather ? 1 : 0))
    loads += dense_loads(reindex(operand, {value.shape(), {indices_under_view(value)}}), steps - 1);
  return loads;
}

/// In memory, unless it is there already, or each element is read once and with a single load.
Value staged(Value bias) {
  if (bias.rank() != 4 || is_copyable(bias, 3)) return bias;
  const Value own = unbroadcast(bias);
  const int64_t elements = std::max<int64_t>(own.count().hint(), 1);
  if (bytes_of(bias.dtype()) > 4 || elements * bytes_of(bias.dtype()) > kMostBytes ||
      dense_loads(bias) * (bias.count().hint() / elements) < 2)
    return bias;
  return expand(stage(own, -1, kVectorBytes), bias.shape());
}

/// With each of its largest parts that do not depend on the score `staged`.
Value with_staged_parts(Value value, std::unordered_map<const Node*, Value>& done) {
  if (!value.node->uses_score) return staged(value);
  if (!done.contains(value.node)) {
    const auto operands =
        mapped(value.node->operands, [&](Value from) { return with_staged_parts(from, done); });
    done[value.node] = copy_node(*value.node, operands, value.graph())[0];
  }
  return done[value.node];
}

bool may_have_dense_bias(const Node& node, int64_t least_side) {
  if (node.as<Attention>() == nullptr) return false;
  const AttentionOperands<Value> in = node.as<Attention>()->named(node.operands);
  return (in.score_mod || in.bias) &&
         std::min(in.q.size(2).hint(), in.k.size(2).hint()) >= least_side;
}

}  // namespace

GraphPtr stage_biases(const Graph& graph, const Context& context) {
  const int64_t least_side = context.target.is_cuda() ? kLeastGpuSide : kLeastCpuSide;
  const auto matches = [&](const Node& node) { return may_have_dense_bias(node, least_side); };
  return replace(graph, matches, [](const Node& old, const std::vector<Value>& operands) {
    const Attention& how = *old.as<Attention>();
    AttentionOperands<Value> in = how.named(operands);
    std::unordered_map<const Node*, Value> done;
    if (in.score_mod) in.score_mod = with_staged_parts(in.score_mod, done);
    // A boolean mask is smaller than its bias.
    const bool is_mask = in.needs_bias || (in.bias && under_view(in.bias).is(Op::Select));
    if (in.bias && !is_mask) in.bias = staged(in.bias);
    const Attended result = attention(how, in);
    return std::vector{result.output, result.log_sum_exp};
  });
}

}  // namespace flyback::select

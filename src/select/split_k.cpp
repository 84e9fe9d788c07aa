#include <limits>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "select/families/gpu_model.h"
#include "select/families/streaming_gemm.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

/// With more rows, the partial results cost more than idle multiprocessors do.
constexpr int64_t kMostSplitRows = 256;
constexpr int64_t kMostSplits = 8, kSplitAlignment = 128;
/// The partial results are written to L2, and read by the few blocks of a kernel with only M rows.
constexpr double kPartialBytesPerSecond = 1.2e12;

double least_seconds(GemmProblem problem, const Target& target) {
  problem.a_fits_tma = problem.b_fits_tma = target.chip().has.tma;
  double least = std::numeric_limits<double>::infinity();
  for (const auto& offer : streaming_gemm(problem, target).offers)
    least = std::min(least, offer.seconds);
  return least;
}

int64_t best_splits(const Node& node, const Target& target) {
  const auto* how = node.as<Contraction>();
  if (how->family != GemmFamily::Streaming) return 1;
  const GemmProblem whole = GemmProblem::of(*how, how->named(node.operands), 0);
  if (whole.batches != 1 || whole.groups != 0 || whole.m->high > kMostSplitRows) return 1;
  const int64_t k = whole.k->value, block = how->b_format.block.k;
  int64_t best = 1;
  double least = least_seconds(whole, target);
  for (int64_t splits = 2; splits <= kMostSplits; ++splits) {
    if (k % (splits * kSplitAlignment) != 0 || (block != k && k / splits % block != 0)) continue;
    GemmProblem part = whole;
    part.batches = splits, part.k = k / splits;
    const double seconds = least_seconds(part, target) + target.chip().launch_seconds() +
                           real((splits * whole.m * whole.n).hint() * 4) / kPartialBytesPerSecond;
    if (seconds < least) least = seconds, best = splits;
  }
  return best;
}

/// Each part of K is a batch.
Value sum_of_parts(Contraction how, GemmOperands<Value> in, int64_t splits) {
  how.b_format.block.k = std::min(how.b_format.block.k, in.a.size(2)->value / splits);
  for (Value* operand : in.members()) {
    if (!*operand || operand == &in.table) continue;
    const bool is_shared = operand->size(2) == 1;
    const Expr length = operand->size(2) / (is_shared ? 1 : splits);
    *operand = reindex(*operand, {splits, operand->size(1), length}, [&](const Indices& at) {
      return Indices{0, at[1], at[2] + (is_shared ? 0 : at[0] * length)};
    });
  }
  const Value parts = gemm(how, in);
  Value total = slice(parts, 0, 0, 1);
  for (int64_t split = 1; split < splits; ++split) total = total + slice(parts, 0, split, 1);
  return total;
}

}  // namespace

GraphPtr split_k(const Graph& graph, const Context& context) {
  // GEMMs that share their A run side by side instead.
  std::unordered_map<const Node*, int> readers_of_a;
  for (const Node& node : graph.nodes()) {
    if (node.as<Contraction>() != nullptr) ++readers_of_a[node.operands[0].node];
  }
  std::unordered_map<const Node*, int64_t> splits;
  const auto gains = [&](const Node& node) {
    if (node.as<Contraction>() == nullptr || readers_of_a[node.operands[0].node] > 1) return false;
    return (splits[&node] = best_splits(node, context.target)) > 1;
  };
  return replace(graph, gains, [&](const Node& old, const std::vector<Value>& in) {
    const Contraction& how = *old.as<Contraction>();
    return std::vector{sum_of_parts(how, how.named(in), splits.at(&old))};
  });
}

}  // namespace flyback::select

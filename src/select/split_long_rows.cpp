#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

constexpr int64_t kLongestReduction = 32768, kLongestScan = 8192, kPiece = 2048;

/// [..., n] as [..., pieces, kPiece], filled up with what changes nothing.
Value in_pieces(Value rows, Combiner combiner) {
  Shape shape = with_size(rows.shape(), -1, ceil_div(rows.size(-1), kPiece));
  shape.push_back(kPiece);
  Indices at = axes_of(shape);
  const Expr inside = at.back();
  at.pop_back();
  return reindex_padded(rows, shape, with_size(at, -1, at.back() * kPiece + inside),
                        neutral(combiner, rows.dtype()));
}

Value without_unit_axis(Value value) { return graph::select(value, -1, 0); }

std::vector<Value> reduce_in_pieces(Value rows, Combiner combiner) {
  const Value pieces = in_pieces(rows, combiner);
  if (!finds_index(combiner)) {
    return {without_unit_axis(reduce(without_unit_axis(reduce(pieces, combiner)), combiner))};
  }
  const Found each = find_extreme(pieces, combiner);
  const Found best = find_extreme(without_unit_axis(each.values), combiner);
  const Value index =
      best.indices * kPiece + gather(without_unit_axis(each.indices), -1, best.indices);
  return {without_unit_axis(best.values), without_unit_axis(index)};
}

/// Each piece is read once, and has its own mean `m_i` and squared deviations `d_i`. With `n_i`
/// elements in it, the row's are `m = sum(n_i * m_i) / n` and `sum(d_i + n_i * (m_i - m)^2)`.
Moments moments_in_pieces(Value rows) {
  Graph& graph = rows.graph();
  const Value pieces = in_pieces(rows, Combiner::Sum);
  const Indices at = axes_of(pieces.shape());
  const Expr rest = rows.size(-1) - at.end()[-2] * kPiece;
  const Value counts =
      iota(graph, min(rest, kPiece), rows.dtype(), with_size(pieces.shape(), -1, 1));
  const Value sums = sum(pieces), means = sums / counts;
  const Value is_inside = iota(graph, less(at.back(), rest), DType::Bool, pieces.shape());
  const Value deviations = where(is_inside, pieces - means, 0);

  const Value mean = sum(without_unit_axis(sums)) / iota(graph, rows.size(-1), rows.dtype());
  const Value shifts = without_unit_axis(means) - mean;
  return {mean, sum(without_unit_axis(sum(deviations * deviations)) +
                    without_unit_axis(counts) * shifts * shifts)};
}

Value scan_in_pieces(Value rows, Combiner combiner) {
  const Value inside = scan(in_pieces(rows, combiner), combiner);
  const Value through = scan(graph::select(inside, -1, kPiece - 1), combiner);
  const Indices at = axes_of(rows.shape());
  Indices split = with_size(at, -1, at.back() / kPiece);
  const Value before = reindex_padded(through, rows.shape(), with_size(split, -1, split.back() - 1),
                                      neutral(combiner, rows.dtype()));
  split.push_back(at.back() % kPiece);
  return map(joining_op(combiner), {before, reindex(inside, {rows.shape(), {split}})});
}

bool finds_moments(const Node& node) {
  return node.as<Reduce>() != nullptr && node.as<Reduce>()->combiner == Combiner::Moments;
}

bool is_long(const Node& node) {
  const auto length = [&] { return node.operands[0].size(-1).hint(); };
  return (std::holds_alternative<Reduce>(node.primitive) && length() > kLongestReduction) ||
         (std::holds_alternative<Scan>(node.primitive) && length() > kLongestScan);
}

/// Whether float32 could lose more than eager does: in a row that is short only in the example, or
/// in a scan on the CPU, which adds one element at a time.
bool needs_doubles(const Node& node, const Target& target) {
  const auto* reduction = node.as<Reduce>();
  const auto* running = node.as<Scan>();
  if ((reduction == nullptr && running == nullptr) || node.results[0].dtype != DType::F32)
    return false;
  const int64_t longest = node.operands[0].size(-1)->high;
  if (reduction != nullptr)
    return reduction->combiner == Combiner::Sum && longest > kLongestReduction && !is_long(node);
  return (running->combiner == Combiner::Sum || running->combiner == Combiner::Product) &&
         (!target.is_cuda() || (longest > kLongestScan && !is_long(node)));
}

Value in_doubles(const Node& node, Value rows) {
  rows = cast(rows, DType::F64);
  if (const auto* reduction = node.as<Reduce>())
    return cast(without_unit_axis(reduce(rows, reduction->combiner)), DType::F32);
  const Combiner combiner = node.as<Scan>()->combiner;
  return cast(is_long(node) ? scan_in_pieces(rows, combiner) : scan(rows, combiner), DType::F32);
}

}  // namespace

GraphPtr spell_moments(const Graph& graph, const Context&) {
  return replace(graph, finds_moments, [](const Node& old, const std::vector<Value>& in) {
    const Moments found = is_long(old) ? moments_in_pieces(in[0]) : moments_in_two_passes(in[0]);
    return std::vector{without_unit_axis(found.mean), without_unit_axis(found.squared_deviations)};
  });
}

GraphPtr split_long_rows(const Graph& graph, const Context& context) {
  const auto changes = [&](const Node& node) {
    return is_long(node) || needs_doubles(node, context.target);
  };
  return replace(graph, changes, [&](const Node& old, const std::vector<Value>& in) {
    if (needs_doubles(old, context.target)) return std::vector{in_doubles(old, in[0])};
    if (const auto* reduction = old.as<Reduce>())
      return reduce_in_pieces(in[0], reduction->combiner);
    return std::vector{scan_in_pieces(in[0], old.as<Scan>()->combiner)};
  });
}

}  // namespace flyback::select

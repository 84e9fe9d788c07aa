#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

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

Value without_unit_axis(Value value) { return select(value, -1, 0); }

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

Value scan_in_pieces(Value rows, Combiner combiner) {
  const Value inside = scan(in_pieces(rows, combiner), combiner);
  const Value through = scan(select(inside, -1, kPiece - 1), combiner);
  const Indices at = axes_of(rows.shape());
  Indices split = with_size(at, -1, at.back() / kPiece);
  const Value before = reindex_padded(through, rows.shape(), with_size(split, -1, split.back() - 1),
                                      neutral(combiner, rows.dtype()));
  split.push_back(at.back() % kPiece);
  return map(joining_op(combiner), {before, reindex(inside, {rows.shape(), {split}})});
}

bool is_long(const Node& node) {
  const auto length = [&] { return node.operands[0].size(-1).hint(); };
  return (std::holds_alternative<Reduce>(node.primitive) && length() > kLongestReduction) ||
         (std::holds_alternative<Scan>(node.primitive) && length() > kLongestScan);
}

/// Whether float32 could lose more than eager does: in a row that is short only in the example, or
/// in a scan on the CPU, which adds one element at a time.
bool needs_doubles(const Node& node, const Target& target) {
  const auto* reduction = std::get_if<Reduce>(&node.primitive);
  const auto* running = std::get_if<Scan>(&node.primitive);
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
  if (const auto* reduction = std::get_if<Reduce>(&node.primitive))
    return cast(without_unit_axis(reduce(rows, reduction->combiner)), DType::F32);
  const Combiner combiner = std::get<Scan>(node.primitive).combiner;
  return cast(is_long(node) ? scan_in_pieces(rows, combiner) : scan(rows, combiner), DType::F32);
}

}  // namespace

GraphPtr split_long_rows(const Graph& graph, const Context& context) {
  const auto changes = [&](const Node& node) {
    return is_long(node) || needs_doubles(node, context.target);
  };
  if (!needs_any(graph, changes)) return nullptr;
  return rebuild(graph, [&](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
    if (needs_doubles(old, context.target)) return {in_doubles(old, in[0])};
    if (!is_long(old)) return {};
    if (const auto* reduction = std::get_if<Reduce>(&old.primitive))
      return reduce_in_pieces(in[0], reduction->combiner);
    return {scan_in_pieces(in[0], std::get<Scan>(old.primitive).combiner)};
  });
}

}  // namespace flyback::rewrite

#include "graph/reducing.h"

#include <cmath>

#include "base/error.h"
#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"

namespace flyback::graph {
namespace {

constexpr int kWord = 32;

Shape leading(const Shape& shape, int dropped) { return {shape.begin(), shape.end() - dropped}; }

}  // namespace

Value merge_last(Value value, const std::vector<int>& axes) {
  if (value.rank() == 0) return reshape(value, {1});
  if (std::ssize(axes) > value.rank())
    fail("a {}-d tensor does not have the dimensions {}", value.rank(), join(axes));
  std::vector<int> order = sequence(value.rank());
  std::ranges::stable_partition(order, [&](int axis) { return !contains(axes, axis); });
  value = permute(value, order);
  Shape shape = leading(value.shape(), static_cast<int>(axes.size()));
  shape.push_back(element_count(std::span(value.shape()).last(axes.size())));
  return reshape(value, shape);
}

Value reduce(Value value, Combiner combiner) {
  const bool is_exact = combiner == Combiner::Min || combiner == Combiner::Max;
  if (!is_exact) value = widen(value);
  const Shape kept = with_size(value.shape(), -1, 1);
  Graph& graph = value.graph();
  if (value.count() == 0) return fill(graph, neutral(combiner, value.dtype()), value.dtype(), kept);
  if (value.size(-1) == 1) return value;
  return reshape(graph.add(Reduce{combiner}, {value}, {{value.dtype(), leading(kept, 1)}}), kept);
}

Value mean(Value value) {
  const Value total = sum(value);
  return total / iota(value.graph(), value.size(-1), total.dtype());
}

Moments moments(Value value) {
  value = widen(value);
  if (value.count() == 0 || value.size(-1) == 1) return moments_in_two_passes(value);
  const Shape kept = with_size(value.shape(), -1, 1);
  const Type each{value.dtype(), leading(kept, 1)};
  const Value found = value.graph().add(Reduce{Combiner::Moments}, {value}, {each, each});
  return {reshape(found, kept), reshape({found.node, 1}, kept)};
}

Moments moments_in_two_passes(Value value) {
  const Value centre = mean(value), deviation = widen(value) - centre;
  return {centre, sum(deviation * deviation)};
}

Value softmax(Value value) {
  value = widen(value);
  const Value weights = exp(value - reduce(value, Combiner::Max));
  return weights * (1 / sum(weights));
}

Value norm(Value x, double p) {
  x = abs(widen(x));
  if (std::isinf(p))
    return x.count() == 0 ? sum(x) : reduce(x, p > 0 ? Combiner::Max : Combiner::Min);
  if (p == 0) return sum(cast(~equals(x, 0), x.dtype()));
  if (p == 1 || p == 2) return p == 1 ? sum(x) : sqrt(sum(x * x));
  return map(Op::Pow, {sum(map(Op::Pow, {x, p})), 1 / p});
}

Value scan(Value value, Combiner combiner) {
  value = widen(value);
  if (value.count() == 0 || value.size(-1) == 1) return value;
  return value.graph().add(Scan{combiner}, {value}, {value.type()});
}

Found find_extreme(Value value, Combiner combiner) {
  const Shape kept = with_size(value.shape(), -1, 1), rows = leading(kept, 1);
  Graph& graph = value.graph();
  if (value.count() == 0 || value.size(-1) == 1) {
    return {reduce(value, Combiner::Max), fill(graph, 0, DType::I64, kept)};
  }
  const Value found =
      graph.add(Reduce{combiner}, {value}, {{value.dtype(), rows}, {DType::I64, rows}});
  return {reshape(found, kept), reshape({found.node, 1}, kept)};
}

Found top(Value value, Expr count, bool descending) {
  const Shape shape = with_size(value.shape(), -1, count);
  const Expr n = value.size(-1), rows = element_count(leading(shape, 1));
  Graph& graph = value.graph();
  if (rows * count == 0 || n == 1)
    return {slice(value, -1, 0, count), fill(graph, 0, DType::I64, shape)};
  const Value sorted = graph.add(Sort{descending}, {reshape(value, {rows, n})},
                                 {{value.dtype(), {rows, count}}, {DType::I64, {rows, count}}});
  return {reshape(sorted, shape), reshape({sorted.node, 1}, shape)};
}

Ranks rank_true(Value mask) {
  // Counts are kept for each word of the mask's bits, which is 32 times less to scan and store.
  Graph& graph = mask.graph();
  const Shape bits = {ceil_div(mask.count(), kWord), kWord};
  const Indices at = axes_of(bits);
  const Value set = cast(reindex_padded(mask, bits, {at[0] * kWord + at[1]}), DType::I32);
  const Value words = reshape(sum(set << iota(graph, at[1], DType::I32, bits)), {bits[0]});

  const Shape& shape = mask.shape();
  const Expr position = axes_of(shape)[0], word = position / kWord;
  const Value own = reindex(words, {shape, {{word}}}),
              bit = iota(graph, position % kWord, DType::I32, shape);
  return {bits_through(words, shape, word) -
              map(Op::Popcount, {own & (fill(graph, -1, DType::I32) << bit)}),
          bits_through(words, {}, bits[0] - 1), cast((own >> bit) & 1, DType::Bool)};
}

Value counted_words(const Node& node) {
  if (!std::holds_alternative<Scan>(node.primitive) || !node.operands[0].is(Op::Popcount))
    return {};
  const Value pieces = node.operands[0].operand(0);
  return pieces.as<Reindex>() != nullptr && pieces.operand(0).rank() == 1 ? pieces.operand(0)
                                                                          : Value();
}

Value bits_through(Value words, const Shape& shape, Expr last) {
  // They are summed within pieces, and only each piece's total needs a wide type.
  constexpr int kPiece = 1024;
  const Expr count = words.count(), length = count->high < kPiece ? count : Expr(kPiece);
  const DType dtype = count->high < (int64_t{1} << 31) / kWord ? DType::I32 : DType::I64;
  const Shape pieces = {count->high < kPiece ? 1 : ceil_div(count, kPiece), length};
  const Indices in = axes_of(pieces);
  const Value inside = scan(
      map(Op::Popcount, {reindex_padded(words, pieces, {in[0] * length + in[1]})}), Combiner::Sum);
  const Value through =
      scan(cast(reindex_padded(inside, {pieces[0]}, {in[0], length - 1}), dtype), Combiner::Sum);
  const Expr exists = non_negative(last);
  return reindex(through, {shape, {{last / kPiece - 1}, non_negative(last - kPiece)}}) +
         cast(reindex(inside, {shape, {{last / kPiece, last % kPiece}, exists}}), dtype);
}

}  // namespace flyback::graph

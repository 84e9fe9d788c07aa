#include <bit>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "select/operand_layout.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

constexpr int64_t kLongestReduction = 32768, kLongestScan = 8192, kPiece = 2048;
constexpr int64_t kFewRows = 4;

/// A channels-last image is read in about this many pieces of a channel, which fill a GPU.
constexpr int64_t kChannelPieces = 1 << 17, kShortestChannelPiece = 64, kLongestChannelPiece = 1024;
/// With fewer elements than this, more launches would cost more than scattered loads do.
constexpr int64_t kLeastSplitImage = 1 << 16;

/// [..., n] as [..., pieces, length], filled up with what changes nothing.
Value in_pieces(Value rows, Combiner combiner, int64_t length = kPiece) {
  Shape shape = with_size(rows.shape(), -1, ceil_div(rows.size(-1), length));
  shape.push_back(length);
  Indices at = axes_of(shape);
  const Expr inside = at.back();
  at.pop_back();
  return reindex_padded(rows, shape, with_size(at, -1, at.back() * length + inside),
                        neutral(combiner, rows.dtype()));
}

Value without_unit_axis(Value value) { return graph::select(value, -1, 0); }

std::vector<Value> reduce_in_pieces(Value rows, Combiner combiner, int64_t length) {
  const Value pieces = in_pieces(rows, combiner, length);
  if (!finds_index(combiner)) {
    return {without_unit_axis(reduce(without_unit_axis(reduce(pieces, combiner)), combiner))};
  }
  const Found each = find_extreme(pieces, combiner);
  const Found best = find_extreme(without_unit_axis(each.values), combiner);
  const Value index =
      best.indices * length + gather(without_unit_axis(each.indices), -1, best.indices);
  return {without_unit_axis(best.values), without_unit_axis(index)};
}

/// Rows [..., n] in pieces of `length`, the last of which may be shorter.
struct Pieces {
  Pieces(Value rows, int64_t length) : values(in_pieces(rows, Combiner::Sum, length)) {
    const Indices at = axes_of(values.shape());
    const Expr rest = rows.size(-1) - at.end()[-2] * length;
    counts = iota(rows.graph(), min(rest, length), rows.dtype(), with_size(values.shape(), -1, 1));
    is_inside = iota(rows.graph(), less(at.back(), rest), DType::Bool, values.shape());
  }

  Value values, counts, is_inside;
};

/// Of a row of `n` elements, from each of its pieces' count `n_i`, mean `m_i` and squared
/// deviations `d_i`. The row's are `m = sum(n_i * m_i) / n` and `sum(d_i + n_i * (m_i - m)^2)`.
Moments combined(const Moments& each, Value counts, Expr n) {
  // Staged, or each element of the row would repeat the division.
  const Value mean = stage(sum(counts * each.mean) / iota(counts.graph(), n, counts.dtype()));
  const Value shifts = each.mean - mean;
  return {mean, sum(each.squared_deviations + counts * shifts * shifts)};
}

/// Each piece is read once, and stays in registers for its two passes.
Moments moments_in_pieces(Value rows) {
  const Pieces pieces(rows, kPiece);
  const Value means = sum(pieces.values) / pieces.counts;
  const Value deviations = where(pieces.is_inside, pieces.values - means, 0);
  return combined({without_unit_axis(means), without_unit_axis(sum(deviations * deviations))},
                  without_unit_axis(pieces.counts), rows.size(-1));
}

/// Rows that are groups of channels in a channels-last image, as [..., channels, pixels]. Null for
/// other rows.
Value as_channels_last(Value rows) {
  const Value narrow = rows.is(Op::Cast) ? rows.operand(0) : rows;
  const Expr column = axes_of(rows.shape()).back(), n = rows.size(-1);
  Shape lengths;
  for (const Expr index : viewed(narrow).map.indices) {
    walk(index, [&](Expr part) {
      if (part->kind == symbolic::Kind::Div && part->operands[0] == column)
        push_unique(lengths, part->operands[1]);
    });
  }
  if (n.hint() >= kPiece) lengths.push_back(n);
  for (const Expr pixels : lengths) {
    const std::optional<Expr> channels = exact_quotient(n, pixels);
    if (!channels || pixels.hint() < kShortestChannelPiece / 2) continue;
    Shape shape = with_size(rows.shape(), -1, *channels);
    shape.push_back(pixels);
    const Value image = reshape(narrow, shape);
    const std::optional<int> axis = contiguous_axis(image);
    if (axis && (*channels == 1 ? *axis < rows.rank() : *axis == rows.rank() - 1))
      return cast(image, rows.dtype());
  }
  return {};
}

/// Pieces of neighbouring channels are read together, in one pass. That sums the distances from the
/// middle of each piece's first two elements, and their squares, which cancel little however large
/// the mean is.
Moments moments_by_channel(Value image) {
  const int64_t length = std::clamp<int64_t>(
      static_cast<int64_t>(std::bit_floor<uint64_t>(image.count().hint() / kChannelPieces)),
      kShortestChannelPiece, kLongestChannelPiece);
  const Pieces pieces(image, length);
  const Value x = pieces.values, first = slice(x, -1, 0, 1), second = slice(x, -1, 1, 1);
  // Twice the distances, and then with the other sign: what two reductions share would be stored.
  const Value sums = sum(where(pieces.is_inside, (x - first) + (x - second), 0)) * 0.5;
  const Value distances = where(pieces.is_inside, (first - x) + (second - x), 0);
  const Value squares = sum(distances * distances) * 0.25, shifts = sums / pieces.counts;
  const auto in_rows = [&](Value each) {
    return merge_last(transpose(without_unit_axis(each)), {image.rank() - 2, image.rank() - 1});
  };
  return combined(
      {in_rows((first + second) * 0.5 + shifts), in_rows(maximum(squares - sums * shifts, 0))},
      in_rows(pieces.counts), image.size(-2) * image.size(-1));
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

/// Such a row has one element for each piece of a far longer one, whose kernels take the time.
bool counts_pieces(Expr length) {
  return length->kind == symbolic::Kind::Div && length->operands[1]->low >= 16 * kPiece;
}

bool is_long(const Node& node, const Target& target) {
  const bool scans = node.as<Scan>() != nullptr;
  if (!scans && node.as<Reduce>() == nullptr) return false;
  const Shape& shape = node.operands[0].shape();
  const int64_t longest = scans ? kLongestScan : kLongestReduction;
  // A few rows that grow far beyond the example would leave most processors idle.
  const bool may_grow = shape.back()->high > kLargestDeclared && (target.is_cuda() || !scans) &&
                        !counts_pieces(shape.back()) &&
                        element_count(std::span(shape).first(shape.size() - 1))->high <= kFewRows;
  return shape.back().hint() > longest || may_grow;
}

/// A GPU's thread takes a vector of neighbouring rows, as the channels of an NHWC image are. So few
/// such rows leave most of it idle, even where they are not long.
bool has_few_strided_rows(const Node& node, const Target& target) {
  constexpr int64_t kLeastLength = 4096, kMostRows = 4096;
  if (!target.is_cuda() || node.as<Reduce>() == nullptr) return false;
  const Value rows = node.operands[0];
  return rows.size(-1).hint() >= kLeastLength && Value{&node}.count().hint() <= kMostRows &&
         rows.count().hint() >= 16 * kLeastSplitImage &&
         contiguous_axis(rows).value_or(rows.rank()) < rows.rank() - 1;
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
    return reduction->combiner == Combiner::Sum && longest > kLongestReduction &&
           !is_long(node, target);
  return (running->combiner != Combiner::Min && running->combiner != Combiner::Max) &&
         (!target.is_cuda() || (longest > kLongestScan && !is_long(node, target)));
}

Value in_doubles(const Node& node, Value rows, const Target& target) {
  rows = cast(rows, DType::F64);
  if (const auto* reduction = node.as<Reduce>())
    return cast(without_unit_axis(reduce(rows, reduction->combiner)), DType::F32);
  const Combiner combiner = node.as<Scan>()->combiner;
  return cast(is_long(node, target) ? scan_in_pieces(rows, combiner) : scan(rows, combiner),
              DType::F32);
}

}  // namespace

GraphPtr spell_moments(const Graph& graph, const Context& context) {
  return replace(graph, finds_moments, [&](const Node& old, const std::vector<Value>& in) {
    const bool may_split = in[0].count().hint() >= kLeastSplitImage;
    const Value image = may_split ? as_channels_last(in[0]) : Value();
    const Moments found = image                          ? moments_by_channel(image)
                          : is_long(old, context.target) ? moments_in_pieces(in[0])
                                                         : moments_in_two_passes(in[0]);
    return std::vector{without_unit_axis(found.mean), without_unit_axis(found.squared_deviations)};
  });
}

GraphPtr split_long_rows(const Graph& graph, const Context& context) {
  const auto changes = [&](const Node& node) {
    return is_long(node, context.target) || needs_doubles(node, context.target) ||
           has_few_strided_rows(node, context.target);
  };
  return replace(graph, changes, [&](const Node& old, const std::vector<Value>& in) {
    if (needs_doubles(old, context.target))
      return std::vector{in_doubles(old, in[0], context.target)};
    if (const auto* reduction = old.as<Reduce>())
      return reduce_in_pieces(in[0], reduction->combiner,
                              is_long(old, context.target) ? kPiece : kPiece / 8);
    return std::vector{scan_in_pieces(in[0], old.as<Scan>()->combiner)};
  });
}

}  // namespace flyback::select

#include <cmath>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// A shorter product has too little to skip.
constexpr int64_t kFewestSteps = 4;
/// Up to this many bands of the right operand's rows are looked at one by one.
constexpr int64_t kMostUnrolled = 8;

/// A value is zero wherever the word `word` of a mask's bits is.
struct Bits {
  Value words;
  Expr word;
};

/// Follows the element of `value` at `at` to a counted word without which it is zero.
std::optional<Bits> find_bits(Value value, const Indices& at, const std::vector<Value>& counted) {
  if (contains(counted, value)) return Bits{value, at[0]};
  if (const auto* view = value.as<Reindex>(); view != nullptr && view->extents.empty()) {
    const auto moved = [&](Expr index) { return at_indices(index, at); };
    return find_bits(value.operand(0), mapped(view->map.indices, moved), counted);
  }
  const bool selects_zero =
      value.is(Op::Select) && as_real(uniform_number(value.operand(2)).value_or(1)) == 0;
  const bool keeps_zero = selects_zero || value.is(Op::Cast) || value.is(Op::And) ||
                          value.is(Op::ShiftRight) || value.as<Stage>() != nullptr;
  return keeps_zero ? find_bits(value.operand(0), at, counted) : std::nullopt;
}

Value unstaged(Value operand) {
  if (operand.as<Stage>() != nullptr) return operand.operand(0);
  const auto* view = operand.as<Reindex>();
  if (view == nullptr || !view->extents.empty() || operand.operand(0).as<Stage>() == nullptr)
    return operand;
  return reindex(operand.operand(0).operand(0), {operand.shape(), view->map});
}

/// Its space is [batch, band, row of the band, step], where a step is `kBand` of the depth.
class Banding {
 public:
  Banding(Value left, Value right)
      : left_(left),
        right_(right),
        rows_(left.size(1)),
        depth_(left.size(2)),
        steps_(ceil_div(depth_, kBand)),
        space_{left.size(0), ceil_div(rows_, kBand), kBand, steps_},
        at_(axes_of(space_)) {}

  /// The operands of the banded product, or none.
  std::vector<Value> operands(const Bits& bits) {
    const Value has_bits = where_bits_are_set(bits);
    if (!has_bits) return {};
    // Zero times infinity is not zero, so such steps stay.
    const Value needed = has_bits | where_right_is_not_finite();
    const auto greatest = [&](Expr number) {
      const Value all = where(needed, formula(number, space_), 0);
      return reduce(reshape(all, {space_[0], space_[1], steps_ * kBand}), Combiner::Max);
    };
    // No span is empty.
    const Value steps = formula(steps_, {});
    const Value first = steps - clamp(greatest(steps_ - at_[3]), 1, steps),
                end = clamp(greatest(at_[3] + 1), first + 1, steps);
    const auto by_row = [&](Value by_band) {
      return reindex(by_band, {space_[0], rows_, 1},
                     [](const Indices& at) { return Indices{at[0], at[1] / kBand, 0}; });
    };
    return {left_between(by_row(first), by_row(end)), right_, by_row(first), by_row(end)};
  }

 private:
  Value formula(Expr number, const Shape& shape) const {
    return iota(left_.graph(), number, DType::I32, shape);
  }

  /// Two counts tell whether any bit is set among the words that a row's step reads.
  Value where_bits_are_set(const Bits& bits) const {
    const Expr depth = Expr::index(kFirstLookup - 1, depth_), start = at_[3] * kBand;
    const Expr word =
        at_indices(bits.word, {at_[0], min(at_[1] * kBand + at_[2], rows_ - 1), depth});
    const auto low = limit_over(word, false, depth, start, start + kBand - 1),
               high = limit_over(word, true, depth, start, start + kBand - 1);
    if (!low || !high) return {};
    const auto through = [&](Expr last) {
      return bits_through(bits.words, space_, min(last, bits.words.count() - 1));
    };
    return through(*low - 1) < through(*high);
  }

  /// Each row of a band answers for some of the right operand's.
  Value where_right_is_not_finite() {
    const Shape whole = with_size(right_.shape(), 2, steps_ * kBand);
    Value padded = reindex_padded(unstaged(right_), whole, axes_of(whole));
    if (unstaged(right_) != right_ && !right_.is_constant()) {  // One kernel then does both.
      padded = stage(padded);
      right_ = slice(padded, 2, 0, depth_);
    }
    const Value pieces = reshape(padded, {whole[0], whole[1], steps_, kBand});
    Value bad = reduce(~(abs(pieces) < INFINITY), Combiner::Max);
    if (bad.size(1)->high > kMostUnrolled * kBand)
      bad = move_axis(reduce(move_axis(bad, 1, -1), Combiner::Max), -1, 1);
    Value any;
    for (int64_t first = 0; first < bad.size(1)->high; first += kBand) {
      const Value own =
          reindex(bad, {space_, {{at_[0], min(first + at_[2], bad.size(1) - 1), at_[3], 0}}});
      any = any ? any | own : own;
    }
    return any;
  }

  /// The left operand in memory, where only the steps from `first` to `end` are written.
  Value left_between(Value first, Value end) const {
    const Shape lines = with_size(left_.shape(), 2, ceil_div(depth_, 32) * 32);
    const Indices at = axes_of(lines);
    const Value values =
        reindex(unstaged(left_), {lines, {with_size(at, 2, min(at[2], depth_ - 1))}});
    const Expr step = at[2] / kBand, extent = steps_ + 1;
    const Expr inside = non_negative(step - lookup(0, extent)) * less(step, lookup(1, extent));
    const Value empty = left_.graph().add(Empty{}, {}, {values.type()});
    const Scatter how{.map = {at, inside}, .extents = {extent, extent}, .distinct = true};
    return slice(scatter(empty, values, how, {first, end}), 2, 0, depth_);
  }

  Value left_, right_;
  Expr rows_, depth_, steps_;
  Shape space_;
  Indices at_;
};

}  // namespace

GraphPtr skip_zeros(const Graph& graph, const Context& context) {
  const auto counts = [](const Node& node) { return counted_words(node) != Value(); };
  if (!context.target.is_cuda() || !needs_any(graph, counts)) return nullptr;
  std::vector<Value> counted;
  return rebuild(graph, [&](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
    if (counts(old)) counted.push_back(counted_words(*copy_node(old, in, in[0].graph())[0].node));
    const auto* how = std::get_if<Contraction>(&old.primitive);
    if (how == nullptr || how->packing != Packing::None || !is_float(in[0].dtype()) ||
        is_float8(in[0].dtype()) || in[0].size(1).hint() < kBand ||
        in[0].size(2).hint() < kFewestSteps * kBand)
      return {};
    const Indices at = axes_of(in[0].shape());
    const std::optional<Bits> bits = find_bits(in[0], at, counted);
    if (!bits || slope(bits->word, at[2]) >= slope(bits->word, at[1])) return {};
    const std::vector<Value> operands = Banding(in[0], in[1]).operands(*bits);
    if (operands.empty()) return {};
    Contraction banded = *how;
    banded.is_banded = true;
    return {in[0].graph().add(banded, operands, old.results)};
  });
}

}  // namespace flyback::rewrite

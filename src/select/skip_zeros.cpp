#include <cmath>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/formula.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

/// A band is this many rows of A, which share their range. Ranges count steps of this much of K.
constexpr int kBand = 128;
/// A shorter GEMM has too little to skip.
constexpr int64_t kFewestSteps = 4;
/// B's columns are checked by the rows of a band, each of which takes up to this many in turn.
constexpr int64_t kMostUnrolled = 8;

/// A value is zero wherever the word `word` of a mask's bits is.
struct Bits {
  Value words;
  Expr word;
};

/// Whether it is `where(condition, x, 0)`.
bool selects_zero(Value value) {
  return value.is(Op::Select) && as_real(uniform_number(value.operand(2)).value_or(1)) == 0;
}

/// Follows the element of `value` at `at` to a counted word without which it is zero.
std::optional<Bits> find_bits(Value value, const Indices& at, const std::vector<Value>& counted) {
  if (contains(counted, value)) return Bits{value, at[0]};
  if (const auto* view = value.as<Reindex>(); view != nullptr && view->extents.empty()) {
    const auto moved = [&](Expr index) { return at_indices(index, at); };
    return find_bits(value.operand(0), mapped(view->map.indices, moved), counted);
  }
  const bool keeps_zero = selects_zero(value) || value.is(Op::Cast) || value.is(Op::And) ||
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

/// Finds the ranges of an A that is zeros with a masked write, from the mask's counted bits. It
/// works in the space [batch, band, row of the band, step].
class Banding {
 public:
  Banding(Value a, Value b)
      : a_(a),
        b_(b),
        m_(a.size(1)),
        k_(a.size(2)),
        steps_(ceil_div(k_, kBand)),
        space_{a.size(0), ceil_div(m_, kBand), kBand, steps_},
        at_(axes_of(space_)) {}

  std::optional<GemmOperands<Value>> operands(const Bits& bits) {
    const Value has_bits = where_bits_are_set(bits);
    if (!has_bits) return {};
    // Zero times infinity is not zero, so such steps stay.
    const Value needed = has_bits | where_b_is_not_finite();
    const auto greatest = [&](Expr number) {
      // By rows first, since the bands alone would leave most of a GPU idle.
      const Value by_row = reduce(where(needed, formula(number, space_), 0), Combiner::Max);
      return reduce(reshape(by_row, {space_[0], space_[1], kBand}), Combiner::Max);
    };
    // No range is empty.
    const Value steps = formula(steps_, {});
    const Value first = steps - clamp(greatest(steps_ - at_[3]), 1, steps),
                end = clamp(greatest(at_[3] + 1), first + 1, steps);
    const auto by_row = [&](Value by_band) {
      return reindex(by_band, {space_[0], m_, 1},
                     [](const Indices& at) { return Indices{at[0], at[1] / kBand, 0}; });
    };
    return {{.a = a_between(by_row(first), by_row(end)),
             .b = b_,
             .k_begin = by_row(first),
             .k_end = by_row(end)}};
  }

 private:
  Value formula(Expr number, const Shape& shape) const {
    return iota(a_.graph(), number, DType::I32, shape);
  }

  /// Two counts tell whether any bit is set among the words that a row's step reads.
  Value where_bits_are_set(const Bits& bits) const {
    const Expr k = Expr::index(kFirstLookup - 1, k_), start = at_[3] * kBand;
    const Expr word = at_indices(bits.word, {at_[0], min(at_[1] * kBand + at_[2], m_ - 1), k});
    const auto low = limit_over(word, false, k, start, start + kBand - 1),
               high = limit_over(word, true, k, start, start + kBand - 1);
    if (!low || !high) return {};
    const auto through = [&](Expr last) {
      return bits_through(bits.words, space_, min(last, bits.words.count() - 1));
    };
    return through(*low - 1) < through(*high);
  }

  /// Row i of each band checks columns i, i + `kBand`, ... of B.
  Value where_b_is_not_finite() {
    const Shape whole = with_size(b_.shape(), 2, steps_ * kBand);
    Value padded = reindex_padded(unstaged(b_), whole, axes_of(whole));
    if (unstaged(b_) != b_ && !b_.is_constant()) {  // One kernel then does both.
      padded = stage(padded);
      b_ = slice(padded, 2, 0, k_);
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

  /// A in memory, where only the steps from `first` to `end` are written.
  Value a_between(Value first, Value end) const {
    const Shape lines = with_size(a_.shape(), 2, ceil_div(k_, 32) * 32);
    const Indices at = axes_of(lines);
    const Value values = reindex(unstaged(a_), {lines, {with_size(at, 2, min(at[2], k_ - 1))}});
    const Expr step = at[2] / kBand, extent = steps_ + 1;
    const Expr inside = non_negative(step - lookup(0, extent)) * less(step, lookup(1, extent));
    const Value empty = a_.graph().add(Empty{}, {}, {values.type()});
    const Scatter how{.map = {at, inside}, .extents = {extent, extent}, .distinct = true};
    return slice(scatter(empty, values, how, {first, end}), 2, 0, k_);
  }

  Value a_, b_;
  Expr m_, k_, steps_;
  Shape space_;
  Indices at_;
};

/// A formula of its axes that holds wherever the value is not zero.
Expr nonzero_where(Value value) {
  if (const auto* view = value.as<Reindex>(); view != nullptr && view->extents.empty())
    return view->map.guard * at_indices(nonzero_where(value.operand(0)), view->map.indices);
  if (value.is(Op::Cast) || value.as<Stage>() != nullptr) return nonzero_where(value.operand(0));
  return selects_zero(value) ? as_formula(value.operand(0)).value_or(1) : 1;
}

/// The ranges of an A whose zeros follow from positions alone, as a triangular matrix's do.
std::optional<GemmOperands<Value>> with_formula_ranges(Value a, Value b) {
  const Expr m = a.size(1), steps = ceil_div(a.size(2), kBand);
  const Indices at = axes_of(a.shape());
  const auto never_decreases = [&](Expr bound) {
    return proves_non_negative(replaced(bound, at[1], at[1] + 1) - bound);
  };
  const Interval nonzero = interval_of(nonzero_where(a), at[2], never_decreases);
  const Expr first_row = at[1] / kBand * kBand, last_row = min(first_row + kBand, m) - 1;
  const Expr begin =
      min(max(replaced(nonzero.begin.value_or(0), at[1], first_row) / kBand, 0), steps - 1);
  const Expr end = min(
      max(ceil_div(replaced(nonzero.end.value_or(a.size(2)), at[1], last_row), kBand), begin + 1),
      steps);
  // Ranges limit the choice of tiles, so a middle row must skip at least a quarter.
  if (4 * replaced(end - begin, at[1], (m - 1) / 2).hint() > 3 * steps.hint()) return std::nullopt;
  const auto by_row = [&](Expr bound) {
    return iota(a.graph(), bound, DType::I64, with_size(a.shape(), 2, 1));
  };
  return {{.a = a, .b = b, .k_begin = by_row(begin), .k_end = by_row(end)}};
}

std::optional<GemmOperands<Value>> with_ranges(Value a, Value b,
                                               const std::vector<Value>& counted) {
  const Indices at = axes_of(a.shape());
  const std::optional<Bits> bits = find_bits(a, at, counted);
  if (!bits) return with_formula_ranges(a, b);
  if (slope(bits->word, at[2]) >= slope(bits->word, at[1])) return std::nullopt;
  return Banding(a, b).operands(*bits);
}

bool has_enough_to_skip(const Node& node) {
  const auto* how = node.as<Contraction>();
  if (how == nullptr || how->family != GemmFamily::Tiled || node.is_constant) return false;
  const Value a = node.operands[0];
  return is_float(a.dtype()) && !is_float8(a.dtype()) && a.size(1).hint() >= kBand &&
         a.size(2).hint() >= kFewestSteps * kBand;
}

}  // namespace

GraphPtr skip_zeros(const Graph& graph, const Context& context) {
  const auto counts = [](const Node& node) { return counted_words(node) != Value(); };
  const auto matches = [&](const Node& node) { return counts(node) || has_enough_to_skip(node); };
  if (!context.target.is_cuda()) return nullptr;
  std::vector<Value> counted;
  return replace(graph, matches, [&](const Node& old, const std::vector<Value>& in) {
    if (counts(old)) {
      counted.push_back(counted_words(*copy_node(old, in, in[0].graph())[0].node));
      return std::vector<Value>();
    }
    Contraction how = *old.as<Contraction>();
    how.k_ranges = {.rows = kBand, .step = kBand};
    const GemmOperands<Value> whole = how.named(in);
    const std::optional<GemmOperands<Value>> ranged = with_ranges(whole.a, whole.b, counted);
    return ranged ? std::vector{gemm(how, *ranged)} : std::vector<Value>();
  });
}

}  // namespace flyback::select

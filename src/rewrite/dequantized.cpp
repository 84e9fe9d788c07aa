#include "rewrite/dequantized.h"

#include <array>
#include <cmath>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/elementwise.h"
#include "graph/indexing.h"
#include "rewrite/lookups.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// The first element of each block of `length` along `axis`, if the value is a view that repeats it
/// throughout the block.
Value repeated(Value value, int axis, int64_t length) {
  const Runs blocks(axes_of(value.shape())[axis], length);
  const auto* view = value.as<Reindex>();
  const auto* counted = value.as<Iota>();
  const bool is_uniform =
      value.as<Fill>() != nullptr || (counted != nullptr && blocks.is_uniform(counted->formula)) ||
      (view != nullptr && view->extents.empty() && view->map.guard == 1 &&
       std::ranges::all_of(view->map.indices,
                           [&](Expr index) { return blocks.is_uniform(index); }));
  return is_uniform ? slice(value, axis, 0, value.size(axis) / length, length) : Value();
}

/// The value's one element for each block of `length` along `axis`, if it has only one.
Value per_block(Value value, int axis, int64_t length) {
  const auto own = [&](Value operand) { return per_block(operand, axis, length); };
  return last_step(value) ? redone(value, own) : repeated(value, axis, length);
}

/// Unlike `per_block`, it takes a number that the graph already has, and does not compute it again.
Value per_row(Value value) {
  const Value own = repeated(value, value.rank() - 1, value.size(-1)->value);
  return own ? own : redone(value, per_row);
}

/// Shrinks the tensors, some of which may be absent, by the longest block along `axis` in which
/// each is uniform. Returns its length.
int64_t shrink_to_blocks(std::span<Value* const> tensors, int axis, int64_t extent) {
  const auto shrink_by = [&](int64_t factor) {
    const auto shrunk =
        mapped(tensors, [&](Value* t) { return *t ? per_block(*t, axis, factor) : *t; });
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (*tensors[i] && !shrunk[i]) return false;
    }
    for (size_t i = 0; i < tensors.size(); ++i) *tensors[i] = shrunk[i];
    return true;
  };
  if (extent == 1 || shrink_by(extent)) return extent;
  // What is uniform in blocks of some length is so for each of its divisors too.
  int64_t length = 1;
  for (int64_t prime = 2; extent > 1; ++prime) {
    for (bool grows = true; extent % prime == 0; extent /= prime) {
      grows = grows && shrink_by(prime);
      if (grows) length *= prime;
    }
  }
  return length;
}

/// Its range if no step wraps.
std::optional<ValueRange> unclamped(Value value, const Context& context, int budget) {
  std::array<std::optional<ValueRange>, 3> of_operands;
  const auto at = [&](size_t i) {
    if (!of_operands.at(i)) of_operands.at(i) = range_of(value.operand(i), context, budget);
    return of_operands.at(i).value();
  };
  const auto around = [](ValueRange a, ValueRange b) {
    return ValueRange{std::min(a.low, b.low), std::max(a.high, b.high), a.whole && b.whole};
  };
  if (const std::optional<Number> number = uniform_number(value)) {
    const double real = as_real(*number);
    return ValueRange{real, real, real == std::floor(real)};
  }
  if (const auto* input = value.as<Input>();
      input != nullptr && value.is_constant() && context.range_of && !is_float8(value.dtype())) {
    return context.range_of(value.graph().signature.parameters[input->parameter]);
  }
  if (const auto* counted = value.as<Iota>())
    return ValueRange{static_cast<double>(counted->formula->low),
                      static_cast<double>(counted->formula->high), true};
  if (const auto* view = value.as<Reindex>())
    return view->map.guard == 1 ? at(0) : around(at(0), {0, 0, true});
  if (value.as<Sort>() != nullptr) {
    const auto last = static_cast<double>(value.operand(0).size(1)->high) - 1;
    return value.result == 0 ? at(0) : ValueRange{0, last, true};
  }
  if (const auto* write = value.as<Scatter>(); write != nullptr && !write->combiner)
    return value.operand(0).as<Empty>() != nullptr ? at(1) : around(at(0), at(1));
  if (value.is(Op::Select)) {
    const ValueRange holds = at(0);
    return holds.high == 0 ? at(2) : holds.low == 1 ? at(1) : around(at(1), at(2));
  }
  if ((value.is(Op::Less) || value.is(Op::LessEqual)) && !is_float(value.operand(0).dtype())) {
    // Beyond 2^53, equal doubles may stand for different integers.
    const auto is_below = [](double a, double b, bool or_equal) {
      return a < b || (or_equal && a == b && std::abs(a) < 0x1p53);
    };
    const bool always = is_below(at(0).high, at(1).low, value.is(Op::LessEqual)),
               never = is_below(at(1).high, at(0).low, value.is(Op::Less));
    return ValueRange{always ? 1.0 : 0.0, never ? 0.0 : 1.0, true};
  }
  if (value.is(Op::And) && value.dtype() == DType::Bool)
    return ValueRange{std::min(at(0).low, at(1).low), std::min(at(0).high, at(1).high), true};
  if (value.is(Op::Cast) && at(0).whole) return at(0);
  if (is_float(value.dtype()) && !value.is(Op::Neg)) return std::nullopt;
  if (value.is(Op::Neg)) return ValueRange{-at(0).high, -at(0).low, at(0).whole};
  if (value.is(Op::Add)) return ValueRange{at(0).low + at(1).low, at(0).high + at(1).high, true};
  if (value.is(Op::Sub)) return ValueRange{at(0).low - at(1).high, at(0).high - at(1).low, true};
  if (value.is(Op::Min))
    return ValueRange{std::min(at(0).low, at(1).low), std::min(at(0).high, at(1).high), true};
  if (value.is(Op::FloorDiv) && at(0).low >= 0 && at(1).low >= 1)
    return ValueRange{0, at(0).high, true};
  if (value.is(Op::And) && at(1).low >= 0) return ValueRange{0, at(1).high, true};
  if (value.is(Op::ShiftRight) && at(1).low == at(1).high && at(1).low >= 0) {
    const double divisor = std::exp2(at(1).low);
    return ValueRange{std::floor(at(0).low / divisor), std::floor(at(0).high / divisor), true};
  }
  return std::nullopt;
}

/// Takes steps off a tensor, from the last to the first.
class Peeler {
 public:
  /// `number_of` gives a step's other operand as one number for each block, if it is that.
  Peeler(Value whole, const Context& context, Value (*number_of)(Value))
      : rest_(whole), dtype_(whole.dtype()), context_(context), number_of_(number_of) {}

  std::optional<Dequantized> match_rows(DType codes) {
    const Value scale = peel(Op::Mul), zero = peel_zero();
    if (!scale || (rest_.dtype() == DType::U8 ? DType::I8 : rest_.dtype()) != codes ||
        (zero && is_float(codes)))
      return std::nullopt;
    Dequantized found{rest_, zero ? cast(zero, DType::F32) : zero, cast(scale, DType::F32), {}};
    if (rest_.dtype() == codes) return found;
    // Unsigned codes become signed: `code - zero = (code - 128) - (zero - 128)`.
    found.codes = reindex(cast(cast(under_view(rest_), DType::I32) - 128, DType::I8),
                          {rest_.shape(), {indices_under_view(rest_)}});
    const std::optional<Number> known = zero ? uniform_number(zero) : Number(0.0);
    found.zero_points = known
                            ? fill(rest_.graph(), as_real(*known) - 128, DType::F32, scale.shape())
                            : found.zero_points - 128;
    return found;
  }

  std::optional<Dequantized> match_blocks() {
    const Value whole = rest_;
    Value offset = peel(Op::Add);
    const Value scale = peel_scales();
    if (!scale) std::tie(rest_, offset) = std::pair(whole, Value());
    const Value zero = peel_zero();
    const bool is_wide = !is_exact(scale);
    if (!is_exact(offset) || !is_exact(zero) ||
        (is_wide && (offset || scale.dtype() == DType::F64)))
      return std::nullopt;
    const auto unless = [](Value given, double neutral) {
      const std::optional<Number> number = given ? uniform_number(given) : std::nullopt;
      return number && as_real(*number) == neutral ? Value() : given;
    };
    Dequantized found{rest_, unless(zero, 0),
                      unless(scale ? cast(scale, is_wide ? DType::F32 : dtype_) : scale, 1),
                      unless(offset, 0)};
    const bool is_integer = !is_float(rest_.dtype());
    if (is_integer && !rest_.is_constant()) return found;
    if (is_integer) {
      const ValueRange range = range_of(rest_, context_);
      if (range.high - range.low < 16) return found;
    }
    if (const std::optional<Tabulated> tabulated = as_tabulated(rest_, context_)) {
      found.codes = tabulated->codes, found.table = cast(tabulated->table, dtype_);
      return found;
    }
    return is_integer || rest_.dtype() == DType::E4M3 ? std::optional(found) : std::nullopt;
  }

 private:
  /// Passes the casts that only round as the GEMM's own dtype does, or keep the value.
  void skip_casts() {
    for (auto step = last_step(rest_); step && step->op == Op::Cast; step = last_step(rest_)) {
      const Value from = step->operands[0];
      const bool keeps = is_float(rest_.dtype())
                             ? bytes_of(rest_.dtype()) >= 4 || rest_.dtype() == dtype_
                             : promote(rest_.dtype(), from.dtype()) == rest_.dtype();
      if (!keeps) return;
      rest_ = from;
    }
  }

  /// Takes off one step with a number for each block, and returns that number.
  Value peel(Op op) {
    skip_casts();
    const std::optional<Step> step = last_step(rest_);
    if (!step || step->op != op) return {};
    for (size_t i = op == Op::Sub || op == Op::Div ? 1 : 0; i < 2; ++i) {
      const Value number = number_of_(step->operands[i]), other = step->operands[1 - i];
      if (!number ||
          (!is_float(rest_.dtype()) && (op == Op::Mul || op == Op::Div || may_wrap(other, number))))
        continue;
      rest_ = other;
      return number;
    }
    return {};
  }

  /// Several levels of scale become one, in float32.
  Value peel_scales() {
    for (Value all;;) {
      Value scale = peel(Op::Mul);
      if (const Value divisor = scale ? Value() : peel(Op::Div)) scale = 1 / widen(divisor);
      if (!scale) return all;
      all = all ? widen(all) * scale : scale;
    }
  }

  Value peel_zero() {
    Value zero = peel(Op::Sub);
    if (const Value added = zero ? Value() : peel(Op::Add)) zero = -cast(added, DType::F32);
    skip_casts();
    return zero;
  }

  bool may_wrap(Value codes, Value number) const {
    const ValueRange a = range_of(codes, context_), b = range_of(number, context_);
    const double reach = std::max(-b.low, b.high);
    return a.low - reach < as_real(lowest(codes.dtype())) ||
           a.high + reach > as_real(highest(codes.dtype()), codes.dtype());
  }

  /// Whether the GEMM's dtype holds it without rounding.
  bool is_exact(Value number) const {
    if (!number || number.dtype() == dtype_ || bytes_of(number.dtype()) == 1) return true;
    if (number.is(Op::Neg) ||
        (number.is(Op::Cast) && bytes_of(number.dtype()) >= 4 && is_float(number.dtype()))) {
      return is_exact(number.operand(0));
    }
    const ValueRange range = range_of(number, context_);
    if (range.low == range.high) return as_real(convert(range.low, dtype_)) == range.low;
    return range.whole && range.low >= -256 && range.high <= 256;
  }

  Value rest_;
  DType dtype_;
  const Context& context_;
  Value (*number_of_)(Value);
};

}  // namespace

std::optional<Step> last_step(Value value) {
  if (const auto* step = value.as<Map>()) return Step{step->op, value.node->operands};
  const auto* view = value.as<Reindex>();
  if (view == nullptr || !view->extents.empty() || view->map.guard != 1) return std::nullopt;
  std::optional<Step> step = last_step(value.operand(0));
  if (step)
    step->operands =
        mapped(step->operands, [&](Value v) { return reindex(v, {value.shape(), view->map}); });
  return step;
}

Value redone(Value value, const std::function<Value(Value)>& change) {
  const std::optional<Step> step = last_step(value);
  if (!step) return {};
  std::vector<Value> operands;
  for (const Value operand : step->operands) {
    if (!operands.emplace_back(change(operand))) return {};
  }
  return value.graph().add(Map{step->op}, operands, {{value.dtype(), operands[0].shape()}});
}

std::optional<Dequantized> dequantized_in_blocks(Value weight, const Context& context) {
  const auto per_least_block = [](Value value) { return per_block(value, 2, kLeastBlockK); };
  std::optional<Dequantized> found = Peeler(weight, context, per_least_block).match_blocks();
  if (!found) return found;
  const std::array parameters = {&found->zero_points, &found->scales, &found->offsets};
  found->block.k =
      kLeastBlockK * shrink_to_blocks(parameters, 2, weight.size(2)->value / kLeastBlockK);
  found->block.n = shrink_to_blocks(parameters, 1, weight.size(1)->value);
  return found;
}

std::optional<Dequantized> dequantized_in_rows(Value rows, const Context& context, DType codes) {
  return Peeler(rows, context, per_row).match_rows(codes);
}

std::optional<Dequantized> dequantized_in_float8_blocks(Value rows, const Context& context) {
  const auto of_block = [](Value value) { return repeated(value, value.rank() - 1, kFloat8Block); };
  return Peeler(rows, context, of_block).match_rows(DType::E4M3);
}

ValueRange range_of(Value value, const Context& context, int budget) {
  const ValueRange all{as_real(lowest(value.dtype())),
                       as_real(highest(value.dtype()), value.dtype()), !is_float(value.dtype())};
  const ValueRange found = budget > 0 ? unclamped(value, context, budget - 1).value_or(all) : all;
  // Anything that does not fit may have wrapped.
  return found.low >= all.low && found.high <= all.high
             ? ValueRange{found.low, found.high, found.whole || all.whole}
             : all;
}

}  // namespace flyback::rewrite

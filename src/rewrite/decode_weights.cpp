#include <array>
#include <cmath>

#include "base/text.h"
#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// One elementwise step, seen through any view that was taken of its result.
struct Step {
  Op op;
  std::vector<Value> operands;
};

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

/// What an element is at the start of each run of codes, if it stays that throughout the run.
Value per_run(Value value, int length = kCodeRun) {
  const Shape shape = with_size(value.shape(), -1, value.size(-1) / length);
  if (const std::optional<Step> step = last_step(value)) {
    const std::vector<Value> operands =
        mapped(step->operands, [&](Value operand) { return per_run(operand, length); });
    return contains(operands, Value())
               ? Value()
               : value.graph().add(Map{step->op}, operands, {{value.dtype(), shape}});
  }
  const Runs runs(axes_of(value.shape()).back(), length);
  const auto* view = value.as<Reindex>();
  const bool is_uniform =
      value.as<Fill>() != nullptr ||
      (view != nullptr && view->extents.empty() && view->map.guard == 1 &&
       std::ranges::all_of(view->map.indices, [&](Expr index) { return runs.is_uniform(index); }));
  return is_uniform ? slice(value, -1, 0, shape.back(), length) : Value();
}

class Ranges {
 public:
  explicit Ranges(const Context& context) : context_(context) {}

  ValueRange of(Value value, int budget = 12) const {
    const ValueRange all{as_real(lowest(value.dtype())), as_real(highest(value.dtype())),
                         !is_float(value.dtype())};
    const ValueRange found = budget > 0 ? unclamped(value, budget - 1).value_or(all) : all;
    // Anything that does not fit may have wrapped.
    return found.low >= all.low && found.high <= all.high
               ? ValueRange{found.low, found.high, found.whole || all.whole}
               : all;
  }

 private:
  std::optional<ValueRange> unclamped(Value value, int budget) const {
    const auto at = [&](size_t i) { return of(value.operand(i), budget); };
    const auto around = [](ValueRange a, ValueRange b) {
      return ValueRange{std::min(a.low, b.low), std::max(a.high, b.high), a.whole && b.whole};
    };
    if (const std::optional<Number> number = uniform_number(value)) {
      const double real = as_real(*number);
      return ValueRange{real, real, real == std::floor(real)};
    }
    if (const auto* input = value.as<Input>();
        input != nullptr && value.is_constant() && context_.range_of && !is_float8(value.dtype())) {
      return context_.range_of(value.graph().signature.parameters[input->parameter]);
    }
    if (const auto* view = value.as<Reindex>())
      return view->map.guard == 1 ? at(0) : around(at(0), {0, 0, true});
    if (value.is(Op::Select)) return around(at(1), at(2));
    if (value.is(Op::Cast) && at(0).whole) return at(0);
    if (is_float(value.dtype()) && !value.is(Op::Neg)) return std::nullopt;
    if (value.is(Op::Neg)) return ValueRange{-at(0).high, -at(0).low, at(0).whole};
    if (value.is(Op::Add)) return ValueRange{at(0).low + at(1).low, at(0).high + at(1).high, true};
    if (value.is(Op::Sub)) return ValueRange{at(0).low - at(1).high, at(0).high - at(1).low, true};
    if (value.is(Op::And) && at(1).low >= 0) return ValueRange{0, at(1).high, true};
    if (value.is(Op::ShiftRight) && at(1).low == at(1).high && at(1).low >= 0) {
      const double divisor = std::exp2(at(1).low);
      return ValueRange{std::floor(at(0).low / divisor), std::floor(at(0).high / divisor), true};
    }
    return std::nullopt;
  }

  const Context& context_;
};

/// `(codes - zero) * scale + offset`. All but the codes have one element for each run.
struct Dequantized {
  Value codes, zero, scale, offset;
};

/// Takes steps off a weight, from the last to the first.
class Peeler {
 public:
  Peeler(Value weight, const Ranges& ranges)
      : rest_(weight), dtype_(weight.dtype()), ranges_(ranges) {}

  std::optional<Dequantized> match() {
    const Value whole = rest_;
    Value offset = peel(Op::Add);
    const Value scale = peel(Op::Mul);
    if (!scale) std::tie(rest_, offset) = std::pair(whole, Value());
    Value zero = peel(Op::Sub);
    if (const Value added = zero ? Value() : peel(Op::Add)) zero = -cast(added, DType::F32);
    skip_casts();
    const bool is_wide = !is_exact(scale);
    if (is_float(rest_.dtype()) || !is_exact(offset) ||
        (is_wide && (offset || scale.dtype() != DType::F32)))
      return std::nullopt;
    const Shape runs = with_size(rest_.shape(), -1, rest_.size(-1) / kCodeRun);
    const auto or_else = [&](Value given, int otherwise) {
      return given ? given : fill(rest_.graph(), otherwise, dtype_, runs);
    };
    const Dequantized found{rest_, or_else(zero, 0),
                            is_wide ? scale : cast(or_else(scale, 1), dtype_), or_else(offset, 0)};
    return is_exact(zero) ? std::optional(found) : std::nullopt;
  }

 private:
  /// Passes the casts that only round as the product's own dtype does, or keep the value.
  void skip_casts() {
    for (auto step = last_step(rest_); step && step->op == Op::Cast; step = last_step(rest_)) {
      const Value from = step->operands[0];
      const bool keeps = is_float(rest_.dtype())
                             ? !is_half(rest_.dtype()) || rest_.dtype() == dtype_
                             : promote(rest_.dtype(), from.dtype()) == rest_.dtype();
      if (!keeps) return;
      rest_ = from;
    }
  }

  /// Takes off one step with a number for each run, and returns that number.
  Value peel(Op op) {
    skip_casts();
    const std::optional<Step> step = last_step(rest_);
    if (!step || step->op != op) return {};
    for (size_t i = op == Op::Sub ? 1 : 0; i < 2; ++i) {
      const Value number = per_run(step->operands[i]), other = step->operands[1 - i];
      if (!number || (!is_float(rest_.dtype()) && (op == Op::Mul || may_wrap(other, number))))
        continue;
      rest_ = other;
      return number;
    }
    return {};
  }

  bool may_wrap(Value codes, Value number) const {
    const ValueRange a = ranges_.of(codes), b = ranges_.of(number);
    const double reach = std::max(-b.low, b.high);
    return a.low - reach < as_real(lowest(codes.dtype())) ||
           a.high + reach > as_real(highest(codes.dtype()));
  }

  /// Whether the product's dtype holds it without rounding.
  bool is_exact(Value number) const {
    if (!number || number.dtype() == dtype_ || bytes_of(number.dtype()) == 1) return true;
    if (number.is(Op::Neg) ||
        (number.is(Op::Cast) && bytes_of(number.dtype()) >= 4 && is_float(number.dtype()))) {
      return is_exact(number.operand(0));
    }
    const ValueRange range = ranges_.of(number);
    if (range.low == range.high) return as_real(convert(range.low, dtype_)) == range.low;
    return range.whole && range.low >= -256 && range.high <= 256;
  }

  Value rest_;
  DType dtype_;
  const Ranges& ranges_;
};

/// The place in a word of its `code`-th code, in bits.
Expr nibble_shift(Expr code) { return (code / 2 + code % 2 * 4) * 4; }

Value pack_nibbles(Value codes, int base) {
  Value words;
  for (int code = 0; code < 8; ++code) {
    const Value nibbles = cast(slice(codes, -1, code, codes.size(-1) / 8, 8), DType::I32) - base;
    const Value placed = nibbles << nibble_shift(code).hint();
    words = words ? words | placed : placed;
  }
  return stage(words);
}

/// The weight again, from its packed codes, for products that have no decoding kernel.
Value unpacked(const Dequantized& weight, Value words, int base, DType dtype) {
  const Shape& shape = weight.codes.shape();
  const Indices at = axes_of(shape);
  const auto spread = [&](Value value, int run) {
    return reindex(value, {shape, {with_size(at, -1, at.back() / run)}});
  };
  const Value codes =
      ((spread(words, 8) >> iota(words.graph(), nibble_shift(at.back() % 8), DType::I32, shape)) &
       15) +
      base;
  const Value steps = pin(cast(codes, dtype) - spread(cast(weight.zero, dtype), kCodeRun));
  const Value scale = spread(weight.scale, kCodeRun);
  if (uniform_number(weight.offset) == Number(0.0)) return cast(steps * scale, dtype);
  return map(Op::Fma, {steps, scale, spread(cast(weight.offset, dtype), kCodeRun)});
}

/// Whether a GPU's block has room for one tile's factors, beside its left operand and its weights.
bool factors_fit(const Dequantized& weight, Value left, const Target& target) {
  constexpr int64_t kGroupBytes = 16 * 8, kMostLeftBytes = 66 << 10, kStreamedLeftBytes = 35 << 10,
                    kOtherBytes = 13 << 10;
  const int64_t whole_left = left.size(1)->high * (left.size(2)->value * 2 + 128),
                room = target.shared_bytes - kOtherBytes -
                       (whole_left <= kMostLeftBytes ? whole_left : kStreamedLeftBytes),
                runs = weight.scale.size(-1)->value;
  const auto fits_with = [&](int length) {
    const auto is_uniform = [&](Value factor) { return length == 1 || per_run(factor, length); };
    return runs % length == 0 && runs / length * kGroupBytes <= room &&
           std::ranges::all_of(std::array{weight.zero, weight.scale, weight.offset}, is_uniform);
  };
  return !target.is_cuda() || std::ranges::any_of(std::array{1, 2, 4, 8, 16}, fits_with);
}

/// Whether each element comes from one of a matrix of integers that the model holds or is given.
bool has_codes(Value weight, int budget = 12) {
  if (weight.as<Input>() != nullptr)
    return !is_float(weight.dtype()) && weight.dtype() != DType::Bool && weight.rank() > 1;
  if (budget == 0 || (weight.as<Map>() == nullptr && weight.as<Reindex>() == nullptr)) return false;
  return std::ranges::any_of(weight.node->operands, [&](Value from) {
    return from.count().hint() * 8 >= weight.count().hint() && has_codes(from, budget - 1);
  });
}

}  // namespace

GraphPtr decode_weights(const Graph& graph, const Context& context) {
  const Ranges ranges(context);
  return rebuild(graph, [&](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
    if (!std::holds_alternative<Contraction>(old.primitive) || !is_float(in[1].dtype())) return {};
    const auto unrecognised = [&](std::string_view why) {
      if (context.remarks != nullptr && has_codes(in[1]))
        context.remarks->push_back(
            {old.origin, text("a quantized product was not recognised: {}", why)});
      return std::vector<Value>();
    };
    if (!is_half(in[1].dtype()) && (context.target.is_cuda() || in[1].dtype() != DType::F32))
      return unrecognised(text("it is in {}", in[1].dtype()));
    if (!is_static(in[1].shape()) || !symbolic::divides(kCodeRun, in[1].size(2)))
      return unrecognised("its depth is not a fixed multiple of 32");
    const std::optional<Dequantized> weight = Peeler(in[1], ranges).match();
    if (!weight)
      return unrecognised(
          "its weights are not (code - zero) * scale + offset, in groups of 32n and in its own "
          "dtype");

    Graph& into = in[0].graph();
    const DType dtype = in[0].dtype();
    const ValueRange codes = ranges.of(weight->codes), zeros = ranges.of(weight->zero);
    if (codes.low < -128 || codes.high > 127) return unrecognised("its codes do not fit int8");
    const bool packs = weight->codes.is_constant() && codes.high - codes.low <= 15;
    // The usual bases come first, so that weights of one scheme share their kernels.
    const int base = !packs                               ? 0
                     : codes.low >= -8 && codes.high <= 7 ? -8
                     : codes.low >= 0 && codes.high <= 15 ? 0
                                                          : static_cast<int>(codes.low);
    const Value stored = packs ? pack_nibbles(weight->codes, base) : cast(weight->codes, DType::I8);
    if (in[0].size(1)->high > kSkinnyRows || in[0].size(0) != 1 ||
        !factors_fit(*weight, in[0], context.target)) {
      if (!packs) return {};
      return {
          into.add(old.primitive, {in[0], unpacked(*weight, stored, base, dtype)}, old.results)};
    }
    const Contraction how{
        .packing = packs ? Packing::Nibbles : Packing::Bytes,
        .base = base,
        .small_whole_zeros = zeros.whole && zeros.low >= base - 100 && zeros.high <= base + 100};
    return {into.add(
        how, {in[0], stored, cast(weight->zero, dtype), weight->scale, cast(weight->offset, dtype)},
        old.results)};
  });
}

}  // namespace flyback::rewrite

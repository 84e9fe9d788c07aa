#include <cmath>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/elementwise.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "rewrite/key_ranges.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// How many elementwise steps of a bias are searched for the number that masks.
constexpr int kMostMaskSteps = 6;

double number_of(Value value) { return as_real(uniform_number(value).value_or(NAN)); }
Value plus(Value a, Value b) { return a && b ? widen(a) + b : a ? a : b; }
Value times(Value value, double factor) { return factor == 1 ? value : widen(value) * factor; }

bool holds_masking_number(Value value, int steps = kMostMaskSteps) {
  value = under_view(value);
  if (!is_float(value.dtype())) return false;
  if (value.as<Map>() == nullptr || steps == 0) return number_of(value) < kMaskingBias;
  return std::ranges::any_of(value.node->operands, [&](Value operand) {
    return holds_masking_number(operand, steps - 1);
  });
}

/// An argument that all heads share is more likely a mask than a bias.
bool may_be_mask(Value term) {
  Value source = under_view(term);
  while (source.is(Op::Cast)) source = under_view(source.operand(0));
  return holds_masking_number(term) || (source.as<Input>() != nullptr && !varies_along(term, 1));
}

struct Scaled {
  Value value;
  double factor;
};

/// The value as a positive number times another.
std::optional<Scaled> as_scaled(Value value) {
  Scaled scaled{{}, NAN};
  if (const auto in = operands_of(value, Op::Div); !in.empty())
    scaled = {in[0], 1 / number_of(in[1])};
  if (const auto in = operands_of(value, Op::Mul); !in.empty())
    scaled =
        uniform_number(in[1]) ? Scaled{in[0], number_of(in[1])} : Scaled{in[1], number_of(in[0])};
  const bool is_moderate = scaled.factor > 0x1p-24 && scaled.factor < 0x1p24;
  return is_moderate && scaled.value.dtype() == value.dtype() ? std::optional(scaled)
                                                              : std::nullopt;
}

/// The same for a float32 function of the score.
std::optional<Scaled> as_scaled_score(Value value) {
  return value.node->uses_score && value.dtype() == DType::F32 ? as_scaled(value) : std::nullopt;
}

/// Gathers the constant factors within a function of the score. Those next to the score itself go
/// into the attention's scale, where they cost nothing.
class FactorFolder {
 public:
  Value folded(Value value, double factor = 1) {
    if (!value.node->uses_score) return value;
    if (const std::optional<Scaled> scaled = as_scaled_score(value))
      return folded(scaled->value, factor * scaled->factor);
    if (value.as<Score>() != nullptr) {
      scale = scale.value_or(factor);
      return times(value, factor / *scale);
    }
    if (!done_.contains(value.node)) {
      const auto operands = mapped(value.node->operands, [&](Value from) { return folded(from); });
      done_[value.node] = copy_node(*value.node, operands, value.graph())[0];
    }
    return times(done_[value.node], factor);
  }

  std::optional<double> scale;

 private:
  std::unordered_map<const Node*, Value> done_;
};

/// Scores as `modified + bias` under masks. Any of the three may be absent.
struct Parts {
  Value modified = {}, bias = {};
  Masks masks = {};
  bool masks_replace = false;  ///< They hide something that could be NaN.

  Parts operator+(Parts other) const {
    other.modified = plus(modified, other.modified);
    other.bias = plus(bias, other.bias);
    other.masks.additive = plus(masks.additive, other.masks.additive);
    std::ranges::copy(masks.conditions, std::back_inserter(other.masks.conditions));
    other.masks_replace = masks_replace || other.masks_replace;
    return other;
  }

  /// These parts where `visible`, and the number `hidden` elsewhere.
  Parts masked(Value visible, double hidden) const {
    Parts result = *this;
    result.masks_replace = modified || bias;
    if (hidden == -INFINITY) {
      result.masks.conditions.push_back(visible);
    } else {
      const Value inner = masks.as_bias(), zero = fill(visible.graph(), 0, DType::F32);
      result.masks = {.additive = where(visible, inner ? widen(inner) : zero, hidden)};
    }
    return result;
  }
};

/// The parts of `value * factor`.
Parts parts_of(Value value, double factor = 1) {
  const bool uses_score = value.node->uses_score;
  if (uses_score ? value.dtype() == DType::F32 : holds_masking_number(value)) {
    if (const std::optional<Scaled> scaled = as_scaled_score(value))
      return parts_of(scaled->value, factor * scaled->factor);
    if (const auto in = operands_of(value, Op::Add); !in.empty())
      return parts_of(in[0], factor) + parts_of(in[1], factor);
    if (const auto in = operands_of(value, Op::Cast); !uses_score && !in.empty()) {
      if (widened(in[0].dtype()) == value.dtype()) return parts_of(in[0], factor);
      if (const auto chosen = operands_of(unbroadcast(in[0]), Op::Select); !chosen.empty()) {
        const DType dtype = value.dtype();
        return parts_of(where(chosen[0], cast(chosen[1], dtype), cast(chosen[2], dtype)), factor);
      }
    }
    const std::vector<Value> in = operands_of(value, Op::Select);
    for (size_t side = 1; side < in.size() && !in[0].node->uses_score; ++side) {
      const double hidden = number_of(in[side]) * factor;
      const Value condition = unbroadcast(in[0]);
      if (hidden < kMaskingBias)
        return parts_of(in[3 - side], factor).masked(side == 2 ? condition : ~condition, hidden);
    }
  }
  if (uses_score) return {.modified = times(value, factor)};
  if (is_filled_with(value, 0)) return {};
  const Value term = times(unbroadcast(value), factor);
  return may_be_mask(value) ? Parts{.masks = {.additive = term}} : Parts{.bias = term};
}

std::vector<Value> with_split_scores(const Node& old, const std::vector<Value>& operands) {
  Attention how = *old.as<Attention>();
  AttentionOperands<Value> in = how.named(operands);
  const Value score = score_leaf(in.q, in.k);
  if (score.dtype() != DType::F32) return {};
  Parts parts = parts_of(in.score_mod ? in.score_mod : score);
  if (in.bias) parts = parts + parts_of(in.bias);
  if (!parts.modified) return {};

  FactorFolder folder;
  in.score_mod = folder.folded(widen(parts.modified));
  how.scale *= folder.scale.value_or(1);
  for (Value* operand : {&in.q, &in.k}) {
    if (const std::optional<Scaled> scaled = as_scaled(*operand))
      *operand = scaled->value, how.scale *= scaled->factor;
  }
  find_key_ranges(parts.masks, in);
  how.bias_replaces = in.bias && (how.bias_replaces || parts.masks_replace);
  // A mask stays apart from a bias, since it is smaller, and mostly need not be read.
  if (parts.bias && in.bias) in.score_mod = in.score_mod + parts.bias;
  if (parts.bias && !in.bias) in.bias = expand(parts.bias, score.shape());
  if (in.score_mod == score) in.score_mod = {};
  const Attended result = attention(how, in);
  return {result.output, result.log_sum_exp};
}

}  // namespace

GraphPtr split_scores(const Graph& graph, const Context&) {
  const auto is_attention = [](const Node& node) { return node.as<Attention>() != nullptr; };
  return replace(graph, is_attention, with_split_scores);
}

}  // namespace flyback::rewrite

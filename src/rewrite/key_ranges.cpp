#include "rewrite/key_ranges.h"

#include <cmath>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/elementwise.h"
#include "graph/formula.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/reducing.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// With fewer, there are too few tiles to skip for a pass over the mask to pay.
constexpr int64_t kFewestScannedKeys = 257, kFewestScannedScores = 1 << 14, kTileQueries = 64;

Value all_of(const std::vector<Value>& conditions) {
  Value all;
  for (const Value condition : conditions) all = all ? all & condition : condition;
  return all;
}

/// Conditions as `formula & data`.
struct Conjunction {
  Expr formula = 1;
  std::vector<Value> data = {};

  /// Adds that the condition has this value.
  void add(Value condition, bool holds = true) {
    if (const auto in = operands_of(condition, Op::Not); !in.empty()) return add(in[0], !holds);
    if (const auto in = operands_of(condition, holds ? Op::And : Op::Or); !in.empty())
      return add(in[0], holds), add(in[1], holds);
    if (!holds) condition = expand(~unbroadcast(condition), condition.shape());
    if (const std::optional<Expr> own = as_formula(condition)) {
      formula = formula * *own;
    } else {
      data.push_back(unbroadcast(condition));
    }
  }
};

class RangeFinder {
 public:
  explicit RangeFinder(AttentionOperands<Value>& operands)
      : in_(operands),
        graph_(operands.q.graph()),
        scores_(with_size(operands.q.shape(), 3, operands.k.size(2))),
        rows_(with_size(scores_, 3, 1)) {}

  void find(Masks masks) {
    if (const Value condition = as_condition(masks)) masks = {.conditions = {condition}};
    Conjunction sees;
    for (const Value condition : masks.conditions) sees.add(expand(condition, scores_));
    const Interval keys = interval_of(sees.formula, axes_of(scores_)[3], [](Expr) { return true; });
    if (keys.begin) tighten(in_.key_begin, key_bound(in_.q, *keys.begin), Op::Max);
    if (keys.end) tighten(in_.key_end, key_bound(in_.q, *keys.end), Op::Min);
    masks.conditions = sees.data;
    std::erase_if(masks.conditions, [&](Value condition) { return take_bound(condition); });
    if (keys.rest != 1)
      masks.conditions.push_back(unbroadcast(iota(graph_, keys.rest, DType::Bool, scores_)));

    const Value bias = masks.as_bias();
    in_.bias = bias ? expand(bias, scores_) : bias;
    if (!bias || !is_worth_scanning(bias)) return;
    masks.additive ? scan_bias(bias) : scan_condition(all_of(masks.conditions));
  }

 private:
  struct Span {
    Value begin, end;
  };

  /// In decoding, the kernel itself finds the end of a mask that all queries share.
  bool is_worth_scanning(Value bias) const {
    const int64_t queries = scores_[2]->high, keys = scores_[3]->high;
    return bias.size(3) != 1 && keys >= kFewestScannedKeys &&
           (queries >= kTileQueries ||
            (bias.size(2) != 1 && queries >= kFewestScannedScores / keys));
  }

  void tighten(Value& known, Value found, Op tighter) const {
    known = expand(known ? map(tighter, {unbroadcast(known), unbroadcast(found)}) : found, rows_);
  }

  /// Takes a comparison of the key's position with a number that each query has, as its range.
  bool take_bound(Value condition) {
    if (!is_worth_scanning(condition) || condition.size(2) == 1) return false;
    condition = expand(condition, scores_);
    const std::vector<Value> negated = operands_of(condition, Op::Not);
    if (!negated.empty()) condition = negated[0];
    bool is_strict = under_view(condition).is(Op::Less);
    std::vector<Value> in = operands_of(condition, is_strict ? Op::Less : Op::LessEqual);
    if (in.empty() || is_float(in[0].dtype()) || in[0].dtype() == DType::U64) return false;
    if (!negated.empty()) std::swap(in[0], in[1]), is_strict = !is_strict;
    const bool is_end = varies_along(in[0], 3);
    const Value limit = in[is_end ? 1 : 0];
    if (as_formula(in[is_end ? 0 : 1]) != axes_of(scores_)[3] || varies_along(limit, 3))
      return false;
    const Value inside =
        clamp(cast(unbroadcast(limit), DType::I64), -1, iota(graph_, scores_[3], DType::I64));
    const Value bound = is_end == is_strict ? inside : inside + 1;
    is_end ? tighten(in_.key_end, bound, Op::Min) : tighten(in_.key_begin, bound, Op::Max);
    return true;
  }

  /// The condition of a lone `where(condition, 0, finfo.min)`, if it leaves each query a key.
  Value as_condition(const Masks& masks) const {
    if (!masks.additive || !masks.conditions.empty() || in_.key_begin || in_.key_end) return {};
    const std::vector<Value> in = operands_of(masks.additive, Op::Select);
    if (in.empty() || !is_filled_with(in[1], 0) ||
        !(as_real(uniform_number(in[2]).value_or(0)) < kMaskingBias))
      return {};
    const std::optional<Expr> formula = as_formula(expand(in[0], scores_));
    if (!formula) return {};
    // The keys at which the usual masks hold: the diagonal from either corner, and the first.
    const Indices at = axes_of(scores_);
    const auto holds_at = [&](Expr key) {
      return proves_non_negative(key) && proves_non_negative(scores_[3] - 1 - key) &&
             replaced(*formula, at[3], key) == 1;
    };
    const bool has_a_key =
        at[3].is_constant()
            ? *formula == 1
            : holds_at(at[2]) || holds_at(at[2] + scores_[3] - scores_[2]) || holds_at(0);
    return has_a_key ? in[0] : Value();
  }

  Value number(Expr formula) const { return iota(graph_, formula, DType::I32); }
  Value keys_like(Value mask) const {
    const Shape shape = with_size(mask.shape(), 3, scores_[3]);
    return iota(graph_, axes_of(shape)[3], DType::I32, shape);
  }

  /// From each row's first true element to its last.
  Span span_of(Value visible) const {
    const Value key = keys_like(visible);
    return {reduce(where(visible, key, number(scores_[3])), Combiner::Min),
            reduce(where(visible, key + 1, 0), Combiner::Max)};
  }

  /// Layers that share a mask make the same nodes here, so it is scanned once.
  void take(const Span& span, Value is_zero) {
    in_.needs_bias = expand(sum(cast(is_zero, DType::I32)) < span.end - span.begin, rows_);
    tighten(in_.key_begin, span.begin, Op::Max);
    tighten(in_.key_end, span.end, Op::Min);
  }

  void scan_condition(Value visible) { take(span_of(visible), visible); }

  /// A finite bias hides a key only if the query sees another. If it does not, all keys count.
  void scan_bias(Value bias) {
    Value visible = ~(bias < kMaskingBias), is_zero = equals(bias, 0);
    for (const auto& [bound, is_end] : {std::pair(in_.key_begin, false), {in_.key_end, true}}) {
      if (!bound) continue;
      const Value is_before = keys_like(bias) < unbroadcast(bound);
      const Value is_inside = is_end ? is_before : ~is_before;
      visible = visible & is_inside, is_zero = is_zero & is_inside;
    }
    const Span span = span_of(visible);
    const Value sees_any = span.end > 0;
    take({where(sees_any, span.begin, 0), where(sees_any, span.end, number(scores_[3]))}, is_zero);
  }

  AttentionOperands<Value>& in_;
  Graph& graph_;
  Shape scores_, rows_;
};

}  // namespace

Value Masks::as_bias() const {
  const Value visible = all_of(conditions);
  if (!visible) return additive;
  return where(visible, additive ? additive : fill(visible.graph(), 0, DType::F32), -INFINITY);
}

void find_key_ranges(Masks masks, AttentionOperands<Value>& operands) {
  RangeFinder(operands).find(std::move(masks));
}

}  // namespace flyback::rewrite

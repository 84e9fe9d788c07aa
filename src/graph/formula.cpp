#include "graph/formula.h"

#include "base/util.h"
#include "graph/arithmetic.h"
#include "symbolic/terms.h"

namespace flyback::graph {
namespace {

using symbolic::Kind;

/// A larger formula would take long to simplify, and no mask needs one.
constexpr int kMostFormulaSteps = 48;
/// Larger numbers could make an int64 wrap.
constexpr int64_t kLargestNumber = int64_t{1} << 31;

Expr negated(Expr condition) {
  return condition->kind == Kind::NonNegative ? non_negative(-condition->operands[0] - 1)
                                              : 1 - condition;
}

std::optional<Expr> apply(Op op, bool on_bools, const std::vector<Expr>& in) {
  if (on_bools) {
    if (op == Op::And) return in[0] * in[1];
    if (op == Op::Or) return max(in[0], in[1]);
    return op == Op::Not ? std::optional(negated(in[0])) : std::nullopt;
  }
  switch (op) {
    case Op::Add: return in[0] + in[1];
    case Op::Sub: return in[0] - in[1];
    case Op::Mul:
      return in[0].is_constant() || in[1].is_constant() ? std::optional(in[0] * in[1])
                                                        : std::nullopt;
    case Op::FloorDiv:
      return in[1].is_constant() && in[1]->value > 0 ? std::optional(in[0] / in[1]) : std::nullopt;
    case Op::Neg: return -in[0];
    case Op::Abs: return max(in[0], -in[0]);
    case Op::Min: return min(in[0], in[1]);
    case Op::Max: return max(in[0], in[1]);
    case Op::Less: return less(in[0], in[1]);
    case Op::LessEqual: return non_negative(in[1] - in[0]);
    case Op::Equal: return equal(in[0], in[1]);
    default: return std::nullopt;
  }
}

std::optional<Expr> formula_of(Value value, int& budget);

/// Its formula if no step wraps.
std::optional<Expr> unwrapped(Value value, int& budget) {
  if (is_float(value.dtype()) || --budget < 0) return std::nullopt;
  if (const auto* counted = value.as<Iota>()) return counted->formula;
  if (const std::optional<Number> number = uniform_number(value)) {
    if (std::abs(as_real(*number)) > kLargestNumber) return std::nullopt;
    return Expr(static_cast<int64_t>(as_real(*number)));
  }
  const auto* view = value.as<Reindex>();
  if (value.as<Map>() == nullptr && (view == nullptr || !view->extents.empty()))
    return std::nullopt;
  std::vector<Expr> in;
  for (const Value operand : value.node->operands) {
    const std::optional<Expr> own = formula_of(operand, budget);
    if (!own) return std::nullopt;
    in.push_back(*own);
  }
  if (view != nullptr) return at_indices(in[0], view->map.indices) * view->map.guard;
  if (value.is(Op::Cast)) return in[0];
  if (value.is(Op::Select)) return in[0] * in[1] + negated(in[0]) * in[2];
  return apply(value.as<Map>()->op, value.operand(0).dtype() == DType::Bool, in);
}

std::optional<Expr> formula_of(Value value, int& budget) {
  const std::optional<Expr> formula = unwrapped(value, budget);
  if (!formula || value.dtype() == DType::I64) return formula;
  const bool fits = static_cast<double>((*formula)->low) >= as_real(lowest(value.dtype())) &&
                    static_cast<double>((*formula)->high) <= as_real(highest(value.dtype()));
  return fits ? formula : std::nullopt;
}

/// Formulas that are all at least 0 exactly where `bound` is: `c - max(a, b)` gives two.
std::vector<Expr> split_extremes(Expr bound, Expr index) {
  for (const symbolic::Term& term : terms_of(bound)) {
    const Expr atom = term.product;
    if (!atom.uses(index->indices) || atom->kind != (term.weight < 0 ? Kind::Max : Kind::Min))
      continue;
    std::vector<Expr> parts;
    for (const Expr each : atom->operands) {
      for (const Expr part : split_extremes(bound + (each - atom) * term.weight, index))
        parts.push_back(part);
    }
    return parts;
  }
  return {bound};
}

}  // namespace

std::optional<Expr> as_formula(Value value) {
  int budget = kMostFormulaSteps;
  return formula_of(value, budget);
}

Interval interval_of(Expr condition, Expr index, const std::function<bool(Expr)>& accepts) {
  Interval found;
  const auto take = [&](Expr inequality) {
    // weight * index + others >= 0
    const Expr others = replaced(inequality, index, 0);
    const Expr weight = exact_quotient(inequality - others, index).value_or(0);
    if (!weight.is_constant() || weight == 0) return false;
    const bool is_lower = weight->value > 0;
    const Expr bound = is_lower ? ceil_div(-others, weight) : others / -weight + 1;
    if (!accepts(bound)) return false;
    std::optional<Expr>& end = is_lower ? found.begin : found.end;
    end = !end ? bound : is_lower ? max(*end, bound) : min(*end, bound);
    return true;
  };
  const bool is_conjunction = condition->kind == Kind::Product;
  for (const Expr factor : is_conjunction ? condition->operands : std::vector{condition}) {
    if (factor->kind != Kind::NonNegative || index.is_constant()) {
      found.rest = found.rest * factor;
      continue;
    }
    for (const Expr inequality : split_extremes(factor->operands[0], index)) {
      if (!take(inequality)) found.rest = found.rest * non_negative(inequality);
    }
  }
  return found;
}

}  // namespace flyback::graph

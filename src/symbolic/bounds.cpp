// What values an expression can take: numeric intervals, and proofs that use symbolic extents.
#include <array>

#include "base/util.h"
#include "symbolic/calls.h"

namespace flyback::symbolic {
namespace {

Interval interval(Expr expr) { return {expr->low, expr->high}; }
bool is_unbounded(int64_t bound) { return bound == kUnbounded || bound <= -kUnbounded; }

int64_t saturate(__int128 value) {
  return static_cast<int64_t>(std::clamp<__int128>(value, -kUnbounded, kUnbounded));
}

Interval operator+(Interval a, Interval b) {
  const auto add = [](int64_t x, int64_t y, int64_t unbounded) {
    return x == unbounded || y == unbounded ? unbounded : saturate(__int128{x} + y);
  };
  return {add(a.low, b.low, -kUnbounded), add(a.high, b.high, kUnbounded)};
}

template <class Function>
Interval over_corners(Interval a, Interval b, Function function) {
  const auto [low, high] = std::minmax({function(a.low, b.low), function(a.low, b.high),
                                        function(a.high, b.low), function(a.high, b.high)});
  return {low, high};
}

Interval operator*(Interval a, Interval b) {
  return over_corners(a, b, [](int64_t x, int64_t y) { return saturate(__int128{x} * y); });
}

/// The divisor has one sign. A missing bound of the dividend stays missing.
Interval quotients(Interval a, Interval b) {
  if (b.high < 0) return quotients(a * Interval{-1, -1}, b * Interval{-1, -1});
  return {a.low <= -kUnbounded ? -kUnbounded : floor_div(a.low, a.low < 0 ? b.low : b.high),
          a.high == kUnbounded ? kUnbounded : floor_div(a.high, a.high < 0 ? b.high : b.low)};
}

Interval hull(Interval a, Interval b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }

Interval operator/(Interval a, Interval b) {
  if (b.low > 0 || b.high < 0) return quotients(a, b);
  Interval total{0, 0};
  if (b.high > 0) total = hull(total, quotients(a, {1, b.high}));
  if (b.low < 0) total = hull(total, quotients(a, {b.low, -1}));
  return total;
}

/// A remainder has its divisor's sign, and is no further from 0 than a dividend of that sign.
Interval operator%(Interval a, Interval b) {
  Interval total = hull({0, 0}, b + Interval{1, -1});
  if (a.low >= 0) total.high = std::min(total.high, a.high);
  if (a.high <= 0) total.low = std::max(total.low, a.low);
  return total;
}

Interval interval_of(const Node& node) {
  const auto at = [&](size_t i) { return interval(node.operands[i]); };
  Interval total{node.value, node.value};
  switch (node.kind) {
    case Kind::Constant: break;
    case Kind::Size: return {node.low, node.high};
    case Kind::Index:
      return {0, at(0).high == kUnbounded ? kUnbounded : std::max<int64_t>(at(0).high - 1, 1)};
    case Kind::Sum:
      for (size_t i = 0; i < node.operands.size(); ++i) {
        total = total + at(i) * Interval{node.weights[i], node.weights[i]};
      }
      break;
    case Kind::Product:
      total = {1, 1};
      for (const Expr factor : node.operands) total = total * interval(factor);
      break;
    case Kind::Div: return at(0) / at(1);
    case Kind::Mod: return at(0) % at(1);
    case Kind::Min: return {std::min(at(0).low, at(1).low), std::min(at(0).high, at(1).high)};
    case Kind::Max: return {std::max(at(0).low, at(1).low), std::max(at(0).high, at(1).high)};
    case Kind::NonNegative: return {0, 1};
    case Kind::Call: return interval_of_call(node);
  }
  return total;
}

bool is_shifted(Expr atom) { return atom->low > 0 && atom->low < (1 << 12); }

/// Counts every atom from its lower bound, so that `a * b - a` shows its sign when `b >= 1`.
Expr counted_from_zero(const std::vector<Term>& terms) {
  std::vector<Expr> atoms;
  Expr total = 0;
  for (const Term& term : terms) {
    Expr product = term.weight;
    for (const Expr atom : factors_of(term.product)) {
      push_unique(atoms, atom);
      const auto id = std::ranges::find(atoms, atom) - atoms.begin();
      const bool shifts = is_shifted(atom);
      const int64_t room =
          atom->high == kUnbounded ? kUnbounded : atom->high - (shifts ? atom->low : 0);
      product = product * (shifts ? Expr::size(std::to_string(id), 0, room, 0) + atom->low : atom);
    }
    total = total + product;
  }
  return total;
}

/// A product such as `(h - 2) * (w - 2)` is stored expanded, where intervals lose its sign.
int64_t low_of_polynomial(const Node& sum) {
  std::vector<Term> terms = {{sum.value, 1}};
  bool has_shifted_product = false;
  for (size_t i = 0; i < sum.operands.size(); ++i) {
    const Expr product = sum.operands[i];
    if (product->indices != 0) return -kUnbounded;
    terms.push_back({sum.weights[i], product});
    has_shifted_product |= product->kind == Kind::Product && sum.weights[i] > 0 &&
                           std::ranges::any_of(product->operands, is_shifted);
  }
  try {
    return has_shifted_product ? counted_from_zero(terms)->low : -kUnbounded;
  } catch (const Overflow&) {
    return -kUnbounded;
  }
}

/// Expressions without one of the sum's opaque atoms, none of which exceeds the sum.
std::vector<Expr> weakenings(Expr sum) {
  for (const auto [weight, atom] : terms_of(sum)) {
    const Expr rest = sum - atom * weight;
    if (atom->kind == (weight < 0 ? Kind::Min : Kind::Max)) {
      return mapped(atom->operands, [&, w = weight](Expr choice) { return rest + choice * w; });
    }
    if (atom->kind == Kind::Div && atom->operands[1].is_constant() && atom->operands[1]->low > 0) {
      // Scaled by the divisor, which keeps the sign. The slack is there since the sum is whole.
      const Expr divisor = atom->operands[1];
      const Expr dividend = atom->operands[0] - (weight > 0 ? divisor - 1 : 0);
      return {rest * divisor + dividend * weight + (divisor - 1)};
    }
  }
  return {};
}

}  // namespace

std::optional<Expr> limit(Expr expr, bool upper) {
  if (expr->indices == 0) return expr;
  const std::vector<Expr>& operands = expr->operands;
  const bool size_divisor =
      operands.size() == 2 && operands[1]->indices == 0 && operands[1]->low >= 0;
  switch (expr->kind) {
    case Kind::Index: return upper ? operands[0] - 1 : 0;
    case Kind::Sum: {
      Expr total = 0;
      for (const Term& term : terms_of(expr)) {
        const std::optional<Expr> part = limit(term.product, upper == (term.weight > 0));
        if (!part) return std::nullopt;
        total = total + *part * term.weight;
      }
      return total;
    }
    case Kind::Product: {
      if (!upper || std::ranges::any_of(operands, [](Expr e) { return e->low < 0; })) break;
      Expr total = 1;
      for (const Expr factor : operands) {
        const std::optional<Expr> part = limit(factor, upper);
        if (!part) return std::nullopt;
        total = total * *part;
      }
      return total;
    }
    case Kind::Div:
      if (const auto part = size_divisor ? limit(operands[0], upper) : std::nullopt) {
        return *part / operands[1];
      }
      break;
    case Kind::Mod:
      if (size_divisor && !operands[1].is_constant()) return upper ? operands[1] - 1 : 0;
      break;
    case Kind::Min:
    case Kind::Max:
      if (upper != (expr->kind == Kind::Min)) break;
      for (const Expr operand : operands) {
        if (operand->indices == 0) return operand;
      }
      break;
    default: break;
  }
  const int64_t numeric = upper ? expr->high : expr->low;
  return is_unbounded(numeric) ? std::nullopt : std::optional<Expr>(numeric);
}

std::optional<Expr> limit_over(Expr expr, bool upper, Expr index, Expr first, Expr last) {
  const auto moves = [&](Expr part) { return part.uses(index->indices); };
  if (!moves(expr)) return expr;
  if (expr == index) return upper ? last : first;
  const std::vector<Expr>& operands = expr->operands;
  if (expr->kind == Kind::Div || expr->kind == Kind::Mod) {
    if (moves(operands[1]) || operands[1]->low <= 0) return std::nullopt;
    if (expr->kind == Kind::Mod) return upper ? operands[1] - 1 : 0;
    const std::optional<Expr> dividend = limit_over(operands[0], upper, index, first, last);
    return dividend ? std::optional(*dividend / operands[1]) : std::nullopt;
  }
  if (expr->kind != Kind::Sum && expr->kind != Kind::Product) return std::nullopt;
  Expr total = 0;
  for (const Term& term : terms_of(expr)) {
    const std::vector<Expr> factors = factors_of(term.product);
    const bool is_plain =
        factors.size() == 1 || !moves(term.product) ||
        (std::ranges::count_if(factors, moves) == 1 &&
         std::ranges::all_of(factors, [&](Expr e) { return moves(e) || e->low >= 0; }));
    Expr product = term.weight;
    for (const Expr factor : factors) {
      const auto part = limit_over(factor, upper == (term.weight > 0), index, first, last);
      if (!part || !is_plain) return std::nullopt;
      product = product * *part;
    }
    total = total + product;
  }
  return total;
}

void bound(Node& node) {
  const Interval range = interval_of(node);
  node.low = range.low;
  node.high = range.high;
  if (node.kind == Kind::Sum && node.low < 0)
    node.low = std::max(node.low, low_of_polynomial(node));
}

bool proves_non_negative(Expr a) {
  if (a->low >= 0) return true;
  try {
    if (a->high < 0 || a.hint() < 0) return false;
    const std::optional<Expr> lowest = limit(a, false);
    if (!lowest || lowest->hint() < 0) return false;
    return counted_from_zero(terms_of(*lowest))->low >= 0 ||
           std::ranges::any_of(weakenings(*lowest), proves_non_negative);
  } catch (const Overflow&) {
    return false;  // The steps of a proof can be far larger than the formula.
  }
}

}  // namespace flyback::symbolic

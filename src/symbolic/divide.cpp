// Division, remainder and comparison: the rules that turn views back into plain strides.
//
// The rules take a divisor that cannot be negative as positive: see `expr.h`.
#include "base/util.h"
#include "symbolic/terms.h"

namespace flyback::symbolic {
namespace {

/// `stride * variable`, where the stride mentions only sizes. The variable is 1 for the rest.
struct Strided {
  Expr stride, variable;
};

std::vector<Strided> strided_parts(Expr sum) {
  std::vector<Strided> parts;
  for (const Term& term : terms_of(sum)) {
    std::vector<Expr> sizes, indices;
    for (const Expr factor : factors_of(term.product)) {
      (factor->indices == 0 ? sizes : indices).push_back(factor);
    }
    const Expr variable = product_of(indices);
    auto part = std::ranges::find(parts, variable, &Strided::variable);
    if (part == parts.end()) part = parts.insert(part, {0, variable});
    part->stride = part->stride + product_of(sizes) * term.weight;
  }
  return parts;
}

std::optional<Expr> term_quotient(const Term& a, const Term& b) {
  if (floor_mod(a.weight, b.weight) != 0) return std::nullopt;
  std::vector<Expr> factors = factors_of(a.product);
  for (const Expr factor : factors_of(b.product)) {
    const auto found = std::ranges::find(factors, factor);
    if (found == factors.end()) return std::nullopt;
    factors.erase(found);
  }
  return product_of(factors) * floor_div(a.weight, b.weight);
}

/// The first term in an order that multiplication keeps: by degree, then by factors.
Term leading_term(Expr sum) {
  return std::ranges::max(terms_of(sum), {}, [](const Term& term) {
    const auto hashes = mapped(factors_of(term.product), [](Expr factor) { return factor->hash; });
    return std::pair(hashes.size(), hashes);
  });
}

/// `dividend == divisor * quotient + rest`.
struct Split {
  Expr quotient, rest;
};

Split split(Expr dividend, Expr divisor) {
  Expr quotient = 0;
  for (const auto [stride, variable] : strided_parts(dividend)) {
    if (const std::optional<Expr> whole = exact_quotient(stride, divisor)) {
      quotient = quotient + *whole * variable;
    } else if (variable == 1) {
      for (const Term& term : terms_of(stride)) {
        const bool numbers = term.product == 1 && divisor.is_constant();
        quotient = quotient + (numbers ? Expr(floor_div(term.weight, divisor->value))
                                       : exact_quotient(term.expr(), divisor).value_or(0));
      }
    }
  }
  return {quotient, dividend - quotient * divisor};
}

/// `a / b`, if it is the same for all values.
std::optional<Expr> fixed_quotient(Expr a, Expr b) {
  if (b.is_constant() && a->low > -kUnbounded && a->high < kUnbounded &&
      floor_div(a->low, b->value) == floor_div(a->high, b->value)) {
    return floor_div(a->low, b->value);
  }
  for (const int quotient : {0, -1}) {
    const Expr rest = a - b * quotient;
    if (proves_non_negative(rest) && proves_non_negative(b - 1 - rest)) return quotient;
  }
  return std::nullopt;
}

/// `value == radix * high + low` with `0 <= low < radix`.
struct Digits {
  Expr radix, high, low;
};

std::optional<Digits> digits(Expr value, Expr radix) {
  if (radix == 1 || radix->low < 0 || radix == 0) return std::nullopt;
  const auto [high, rest] = split(value, radix);
  if (high.is_constant()) return std::nullopt;
  const std::optional<Expr> carry = fixed_quotient(rest, radix);
  if (!carry) return std::nullopt;
  return Digits{radix, high + *carry, rest - *carry * radix};
}

int64_t content(Expr sum) {
  int64_t common = 0;
  for (const Term& term : terms_of(sum))
    common = std::gcd(common, checked_mul(term.weight, term.weight < 0 ? -1 : 1));
  return common;
}

/// Splits `value` at a radix that divides `divisor`.
std::optional<Digits> digits_below(Expr value, Expr divisor) {
  for (const auto [stride, variable] : strided_parts(value)) {
    const Expr numeric =
        variable == 1 && stride->kind == Kind::Sum ? stride - stride->value : stride;
    for (const Expr radix : {stride, Expr(std::gcd(content(numeric), content(divisor)))}) {
      if (radix == 0 || radix == divisor || !divides(radix, divisor)) continue;
      if (const std::optional<Digits> found = digits(value, radix)) return found;
    }
  }
  return std::nullopt;
}

bool holds_all_terms(Expr sum, Expr part) {
  const std::vector<Term> present = terms_of(sum);
  return std::ranges::all_of(terms_of(part), [&](const Term& term) {
    return term.product == 1 || std::ranges::count(present, term.product, &Term::product) > 0;
  });
}

Expr opaque(Kind kind, Expr a, Expr b) { return Expr::intern({.kind = kind, .operands = {a, b}}); }
bool is_extent(Expr divisor) { return divisor->indices == 0 && divisor->low >= 0; }

Expr divide(Expr a, Expr b) {
  if (b->high < 0) return -a / -b;
  if (!is_extent(b)) return opaque(Kind::Div, a, b);
  const auto [whole, rest] = split(a, b);
  if (const std::optional<Expr> fixed = fixed_quotient(rest, b)) return whole + *fixed;
  if (const std::optional<Digits> d = digits_below(rest, b)) {
    return whole + d->high / exact_quotient(b, d->radix).value();
  }
  for (const auto [weight, atom] : terms_of(rest)) {
    // (x / c + y) / b == (x + y * c) / (c * b)
    if (weight != 1 || atom->kind != Kind::Div || !is_extent(atom->operands[1])) continue;
    const Expr x = atom->operands[0], c = atom->operands[1], y = rest - atom;
    if (y.is_constant()) return whole + (x + y * c) / (c * b);
  }
  if (rest->kind == Kind::Mod && is_extent(rest->operands[1])) {
    // x % (b * c) / b == x / b % c
    if (const std::optional<Expr> c = exact_quotient(rest->operands[1], b); c && is_extent(*c)) {
      return whole + rest->operands[0] / b % *c;
    }
  }
  return whole + opaque(Kind::Div, rest, b);
}

Expr remainder(Expr a, Expr b) {
  if (b->high < 0) return -(-a % -b);
  if (!is_extent(b)) return opaque(Kind::Mod, a, b);
  const Expr rest = split(a, b).rest;
  if (const std::optional<Expr> fixed = fixed_quotient(rest, b)) return rest - *fixed * b;
  if (const std::optional<Digits> d = digits_below(rest, b)) {
    return d->high % exact_quotient(b, d->radix).value() * d->radix + d->low;
  }
  for (const auto [stride, atom] : strided_parts(rest)) {
    // (x % c * s + y) % b == (x * s + y) % b, if b divides c * s
    if (atom->kind == Kind::Mod && divides(b, atom->operands[1] * stride)) {
      return (rest + (atom->operands[0] - atom) * stride) % b;
    }
  }
  return opaque(Kind::Mod, rest, b);
}

}  // namespace

int64_t floor_div(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return checked_mul(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

int64_t floor_mod(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return 0;
  const int64_t rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

std::optional<Expr> exact_quotient(Expr a, Expr b) {
  if (b == 0) return std::nullopt;
  if (b == 1 || a == 0) return a;
  const Term divisor = leading_term(b);
  Expr quotient = 0;
  for (int steps = 0; a != 0; ++steps) {
    const std::optional<Expr> step = term_quotient(leading_term(a), divisor);
    if (!step || steps == 64) return std::nullopt;  // Conditions are idempotent, and could cycle.
    quotient = quotient + *step;
    a = a - *step * b;
  }
  return quotient;
}

Expr operator/(Expr a, Expr b) {
  if (b == 1 || b == 0) return b == 1 ? a : 0;
  if (a.is_constant() && b.is_constant()) return floor_div(a->value, b->value);
  return remembered<divide>(a, b);
}

Expr operator%(Expr a, Expr b) {
  if (b == 1 || b == 0) return 0;
  if (a.is_constant() && b.is_constant()) return floor_mod(a->value, b->value);
  return remembered<remainder>(a, b);
}

Expr non_negative(Expr a) {
  if (a->high < 0) return 0;
  if (proves_non_negative(a)) return 1;
  if (proves_non_negative(-a - 1)) return 0;
  for (const auto [stride, variable] : strided_parts(a)) {
    if (variable == 1) continue;
    // The low digit never decides the sign.
    if (const auto d = digits(a, stride->high < 0 ? -stride : stride)) return non_negative(d->high);
  }
  return Expr::intern({.kind = Kind::NonNegative, .operands = {a}});
}

Expr recombine(Expr sum) {
  if (sum->divisions < 2 || sum->kind != Kind::Sum) return sum;
  const std::vector<Strided> parts = strided_parts(sum);
  for (const auto [stride, low] : parts) {
    if (low->kind != Kind::Mod || !is_extent(low->operands[1])) continue;
    const Expr x = low->operands[0], b = low->operands[1], quotient = x / b;
    std::vector<std::pair<Expr, Expr>> joins = {{quotient, x}};  // The high part, and the whole.
    for (const Strided& other : parts) {
      const Expr high = other.variable;
      if (high->kind != Kind::Mod || high == low || other.stride != stride * b) continue;
      const Expr c = high->operands[1];
      if (is_extent(c) && quotient % c == high) joins.emplace_back(high, x % (b * c));
    }
    for (const auto& [high, whole] : joins) {
      if (!holds_all_terms(sum, high * b * stride)) continue;
      const Expr joined = sum + (whole - high * b - low) * stride;
      if (joined->divisions < sum->divisions) return recombine(joined);
    }
  }
  return sum;
}

}  // namespace flyback::symbolic

// An expression taken apart into weighted products, for the simplifier's own use.
#pragma once

#include "base/error.h"
#include "base/util.h"
#include "symbolic/expr.h"

namespace flyback::symbolic {

struct Term {
  int64_t weight;
  Expr product;  ///< An atom, a `Product` of atoms, or 1 for the constant term.

  Expr expr() const { return product * weight; }
};

std::vector<Term> terms_of(Expr expr);
Expr sum_of(std::vector<Term> terms);
std::vector<Expr> factors_of(Expr product);
Expr product_of(std::vector<Expr> factors);

/// Counts steps against the `Budget`.
void spend(int64_t steps);

/// `work(a, b)`, unless this thread has done that lately. A model's layers ask the same again and
/// again.
template <Expr (*work)(Expr, Expr)>
Expr remembered(Expr a, Expr b) {
  struct Answer {
    Expr a, b, result;
  };
  constexpr size_t kAnswers = 1024;
  thread_local std::vector<std::optional<Answer>> recent(kAnswers);
  std::optional<Answer>& slot = recent[hash_combine(a->hash * 3, b->hash) % kAnswers];
  spend(1);
  if (!slot || slot->a != a || slot->b != b) slot = Answer{a, b, work(a, b)};
  return slot->result;
}

/// A formula's value, or one of its weights, does not fit in 64 bits.
struct Overflow : Error {
  Overflow() : Error("a size or an index does not fit in 64 bits") {}
};
int64_t checked_add(int64_t a, int64_t b);
int64_t checked_mul(int64_t a, int64_t b);
/// Both give 0 for a divisor of 0.
int64_t floor_div(int64_t a, int64_t b);
int64_t floor_mod(int64_t a, int64_t b);

struct Interval {
  int64_t low, high;
};
/// Fills in `low` and `high` from the node's operands.
void bound(Node& node);

/// While it lives, the simplifier throws rather than take more than this many steps on this thread.
/// Its rules can take exponential time, which formulas from a file must not be able to cause.
struct Budget {
  explicit Budget(int64_t steps);
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
};

}  // namespace flyback::symbolic

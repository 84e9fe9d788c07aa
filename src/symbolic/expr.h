// Integer expressions for sizes and indices.
//
// Expressions are immutable, interned and always in normal form (a sum of weighted products of
// atoms), so `==` is a pointer comparison that says "provably equal". Division rounds down.
//
// A division by 0 has no meaning: the rules assume that it does not happen, so `n / n` is 1. Where
// it does, evaluation gives some value within the expression's bounds, and never traps. Whoever
// divides by a size that may be 0 either checks it, or divides inside a loop over that size.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

namespace flyback::symbolic {

/// A bound that stands for "none".
inline constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();

enum class Kind : uint8_t {
  Constant,
  Size,   ///< Fixed for one call of a program.
  Index,  ///< Runs from 0 to below `operands[0]`.
  Sum,    ///< `value` plus each operand times its weight.
  Product,
  Div,
  Mod,
  Min,
  Max,
  NonNegative,  ///< 1 or 0.
  Call,         ///< The function `name` of `calls.h`. Its operands mention only sizes.
};

struct Node;

class Expr {
 public:
  Expr() : Expr(0) {}
  Expr(int64_t value);  // NOLINT(google-explicit-constructor): a static size is just a constant.
  Expr(int value) : Expr(int64_t{value}) {}  // NOLINT(google-explicit-constructor)

  /// `hint` is a typical value, which steers choices but is never relied on.
  static Expr size(std::string name, int64_t low, int64_t high, int64_t hint);
  /// The loop variable `id`, in [0, extent). It is 0 if the extent is 1.
  static Expr index(int64_t id, Expr extent);
  /// Interns a node that is already in normal form. For the simplifier's own use.
  static Expr intern(Node node);

  const Node* operator->() const { return node_; }
  bool operator==(const Expr&) const = default;

  bool is_constant() const;
  /// The value, with each size at its hint and each index at 0.
  int64_t hint() const;
  /// Whether it mentions an index whose `index_bit` is in `mask`.
  bool uses(uint64_t mask) const;
  std::string str() const;

 private:
  explicit Expr(const Node& node) : node_(&node) {}
  const Node* node_;
};

struct Node {
  Kind kind = Kind::Constant;
  int64_t value = 0;  ///< A constant, a sum's constant term, an index's id or a size's hint.
  std::vector<Expr> operands = {};
  std::vector<int64_t> weights = {};
  std::string name = {};
  int64_t low = 0, high = 0;  ///< Inclusive bounds.
  uint64_t hash = 0;          ///< Of the structure, so that it orders terms alike in every run.
  uint64_t indices = 0;       ///< The `index_bit` of each index that it mentions.
  int divisions = 0;          ///< How many `Div` and `Mod` nodes it holds.
};

/// Ids from 63 up share one bit.
constexpr uint64_t index_bit(int64_t id) { return uint64_t{1} << (id < 63 ? id : 63); }

inline bool Expr::is_constant() const { return node_->kind == Kind::Constant; }
inline bool Expr::uses(uint64_t mask) const { return (node_->indices & mask) != 0; }

Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator-(Expr a);
Expr operator*(Expr a, Expr b);
Expr operator/(Expr a, Expr b);
Expr operator%(Expr a, Expr b);
Expr min(Expr a, Expr b);
Expr max(Expr a, Expr b);
inline Expr ceil_div(Expr a, Expr b) { return (a + b - 1) / b; }

// Conditions are 1 or 0. Their product is their conjunction.
Expr non_negative(Expr a);
inline Expr less(Expr a, Expr b) { return non_negative(b - a - 1); }
inline Expr equal(Expr a, Expr b) { return non_negative(a - b) * non_negative(b - a); }
inline Expr within(Expr a, Expr extent) { return non_negative(a) * less(a, extent); }

/// Whether `a >= 0` for all values of its variables. False may mean "could not tell".
bool proves_non_negative(Expr a);
/// `a / b`, if it can be shown to leave no remainder.
std::optional<Expr> exact_quotient(Expr a, Expr b);
inline bool divides(Expr b, Expr a) { return exact_quotient(a, b).has_value(); }
/// Joins quotients and remainders that add up to their dividend, as in `x / 4 * 4 + x % 4`.
Expr recombine(Expr sum);

/// Replaces every size and index by what `replace` returns for it, and simplifies.
Expr substitute(Expr expr, const std::function<Expr(Expr)>& replace);
int64_t evaluate(Expr expr, const std::function<int64_t(Expr)>& value_of);
/// Calls `visit` on the expression and all that it holds, but not on the extents of indices.
void walk(Expr expr, const std::function<void(Expr)>& visit);
std::vector<Expr> sizes_in(Expr expr);
/// A lower or upper bound that mentions only sizes.
std::optional<Expr> limit(Expr expr, bool upper);
/// A lower or upper bound for while `index` runs from `first` to `last`. Other indices stay.
std::optional<Expr> limit_over(Expr expr, bool upper, Expr index, Expr first, Expr last);

}  // namespace flyback::symbolic

template <>
struct std::hash<flyback::symbolic::Expr> {
  size_t operator()(flyback::symbolic::Expr expr) const { return expr->hash; }
};

namespace flyback {
using symbolic::Expr;
}

// Interning, and the normal form of sums and products.
#include "symbolic/expr.h"

#include <array>
#include <mutex>
#include <unordered_set>

#include "base/error.h"
#include "base/util.h"
#include "symbolic/calls.h"

namespace flyback::symbolic {
namespace {

thread_local int64_t steps_left = kUnbounded;

struct NodeHash {
  size_t operator()(const Node& node) const { return node.hash; }
};

struct SameNode {
  bool operator()(const Node& a, const Node& b) const {
    return a.kind == b.kind && a.value == b.value && a.operands == b.operands &&
           a.weights == b.weights && a.name == b.name && a.low == b.low && a.high == b.high;
  }
};

uint64_t hash_of(const Node& node) {
  uint64_t hash = hash_combine(static_cast<uint64_t>(node.kind) + 1, node.value);
  for (const Expr operand : node.operands) hash = hash_combine(hash, operand->hash);
  for (const int64_t weight : node.weights) hash = hash_combine(hash, weight);
  for (const char letter : node.name) hash = hash_combine(hash, letter);
  return hash_combine(hash_combine(hash, node.low), node.high);
}

bool precedes(Expr a, Expr b) { return a->hash < b->hash; }

Expr extremum(Kind kind, Expr a, Expr b) {
  // The bounds come first, since a difference with a huge constant can overflow.
  if (a->high <= b->low) return kind == Kind::Min ? a : b;
  if (b->high <= a->low) return kind == Kind::Min ? b : a;
  if (proves_non_negative(b - a)) return kind == Kind::Min ? a : b;
  if (proves_non_negative(a - b)) return kind == Kind::Min ? b : a;
  if (a->kind == kind && contains(a->operands, b)) return a;
  if (b->kind == kind && contains(b->operands, a)) return b;
  if (precedes(b, a)) std::swap(a, b);
  return Expr::intern({.kind = kind, .operands = {a, b}});
}

Expr add(Expr a, Expr b) {
  std::vector<Term> terms = terms_of(a);
  for (const Term& term : terms_of(b)) terms.push_back(term);
  return sum_of(std::move(terms));
}

Expr multiply(Expr a, Expr b) {
  std::vector<Term> terms;
  for (const Term& left : terms_of(a)) {
    for (const Term& right : terms_of(b)) {
      std::vector<Expr> factors = factors_of(left.product);
      for (const Expr factor : factors_of(right.product)) factors.push_back(factor);
      terms.push_back({checked_mul(left.weight, right.weight), product_of(std::move(factors))});
    }
  }
  return sum_of(std::move(terms));
}

Expr make_index(Expr id, Expr extent) {
  return Expr::intern({.kind = Kind::Index, .value = id->value, .operands = {extent}});
}

}  // namespace

int64_t checked_add(int64_t a, int64_t b) {
  if (__builtin_add_overflow(a, b, &a)) throw Overflow();
  return a;
}

int64_t checked_mul(int64_t a, int64_t b) {
  if (__builtin_mul_overflow(a, b, &a)) throw Overflow();
  return a;
}

Budget::Budget(int64_t steps) { steps_left = steps; }
Budget::~Budget() { steps_left = kUnbounded; }

void spend(int64_t steps) {
  if ((steps_left -= steps) < 0)
    fail("a size formula takes more than the limit of steps to simplify");
}

Expr Expr::intern(Node node) {
  spend(1 + std::ssize(node.operands));
  static std::mutex mutex;
  static auto& nodes = *new std::unordered_set<Node, NodeHash, SameNode>;  // Outlives all users.
  bound(node);
  node.hash = hash_of(node);
  if (node.kind == Kind::Index) {
    node.indices = index_bit(node.value);
  } else {
    node.divisions = node.kind == Kind::Div || node.kind == Kind::Mod ? 1 : 0;
    for (const Expr operand : node.operands) {
      node.indices |= operand->indices;
      node.divisions += operand->divisions;
    }
  }
  const std::scoped_lock lock(mutex);
  return Expr(*nodes.insert(std::move(node)).first);
}

Expr::Expr(int64_t value) {
  // Most expressions are constants, and most of those were made a moment ago.
  thread_local std::array<const Node*, 1021> recent = {};
  const Node*& slot = recent[static_cast<uint64_t>(value) % recent.size()];
  if (slot == nullptr || slot->value != value) slot = intern({.value = value}).node_;
  node_ = slot;
}

Expr Expr::size(std::string name, int64_t low, int64_t high, int64_t hint) {
  if (low > high) fail("the size {} has the empty range [{}, {}]", name, low, high);
  return intern({.kind = Kind::Size,
                 .value = std::clamp(hint, low, high),
                 .name = std::move(name),
                 .low = low,
                 .high = high});
}

Expr Expr::index(int64_t id, Expr extent) {
  // An extent that may be 0 or 1 keeps its index, or its loop would always run once.
  if (extent == 1 || extent->high <= 0) return 0;
  return remembered<make_index>(id, extent);
}

int64_t Expr::hint() const {
  if (is_constant()) return node_->value;
  return evaluate(*this, [](Expr leaf) { return leaf->kind == Kind::Size ? leaf->value : 0; });
}

std::vector<Term> terms_of(Expr expr) {
  if (expr->kind != Kind::Sum && !expr.is_constant()) return {{1, expr}};
  std::vector<Term> terms;
  terms.reserve(expr->operands.size() + 1);
  for (size_t i = 0; i < expr->operands.size(); ++i) {
    terms.push_back({expr->weights[i], expr->operands[i]});
  }
  if (expr->value != 0) terms.push_back({expr->value, 1});
  return terms;
}

Expr sum_of(std::vector<Term> terms) {
  std::ranges::sort(terms, precedes, &Term::product);
  Node sum{.kind = Kind::Sum};
  for (auto term = terms.begin(); term != terms.end();) {
    const Expr product = term->product;
    int64_t weight = 0;
    for (; term != terms.end() && term->product == product; ++term) {
      weight = checked_add(weight, term->weight);
    }
    if (product == 1) {
      sum.value = weight;
    } else if (weight != 0) {
      sum.operands.push_back(product);
      sum.weights.push_back(weight);
    }
  }
  if (sum.operands.empty()) return sum.value;
  if (sum.operands.size() == 1 && sum.value == 0 && sum.weights[0] == 1) return sum.operands[0];
  return Expr::intern(std::move(sum));
}

std::vector<Expr> factors_of(Expr product) {
  if (product == 1) return {};
  return product->kind == Kind::Product ? product->operands : std::vector{product};
}

Expr product_of(std::vector<Expr> factors) {
  std::ranges::sort(factors, precedes);
  const auto same_condition = [](Expr a, Expr b) { return a == b && a->kind == Kind::NonNegative; };
  factors.erase(std::unique(factors.begin(), factors.end(), same_condition), factors.end());
  if (factors.size() <= 1) return factors.empty() ? 1 : factors[0];
  return Expr::intern({.kind = Kind::Product, .operands = std::move(factors)});
}

Expr operator+(Expr a, Expr b) {
  if (a.is_constant() && b.is_constant()) return checked_add(a->value, b->value);
  if (a == 0 || b == 0) return a == 0 ? b : a;
  return remembered<add>(a, b);
}

Expr operator-(Expr a) { return a * -1; }
Expr operator-(Expr a, Expr b) { return a + -b; }

Expr operator*(Expr a, Expr b) {
  if (a.is_constant() && b.is_constant()) return checked_mul(a->value, b->value);
  if (a == 1 || b == 1) return a == 1 ? b : a;
  return remembered<multiply>(a, b);
}

Expr min(Expr a, Expr b) { return extremum(Kind::Min, a, b); }
Expr max(Expr a, Expr b) { return extremum(Kind::Max, a, b); }

Expr substitute(Expr expr, const std::function<Expr(Expr)>& replace) {
  if (expr.is_constant()) return expr;
  if (expr->kind == Kind::Size || expr->kind == Kind::Index) return replace(expr);
  const auto operands = mapped(expr->operands, [&](Expr e) { return substitute(e, replace); });
  if (operands == expr->operands) return expr;
  switch (expr->kind) {
    case Kind::Sum: {
      Expr sum = expr->value;
      for (size_t i = 0; i < operands.size(); ++i) sum = sum + operands[i] * expr->weights[i];
      return recombine(sum);
    }
    case Kind::Product:
      return std::accumulate(operands.begin(), operands.end(), Expr(1), std::multiplies());
    case Kind::Div: return operands[0] / operands[1];
    case Kind::Mod: return operands[0] % operands[1];
    case Kind::NonNegative: return non_negative(operands[0]);
    case Kind::Call: return call(expr->name, operands);
    default: return extremum(expr->kind, operands[0], operands[1]);
  }
}

int64_t evaluate(Expr expr, const std::function<int64_t(Expr)>& value_of) {
  const auto at = [&](size_t i) { return evaluate(expr->operands[i], value_of); };
  int64_t total = expr->kind == Kind::Product ? 1 : expr->value;
  switch (expr->kind) {
    case Kind::Constant: break;
    case Kind::Size:
    case Kind::Index: return value_of(expr);
    case Kind::Sum:
      for (size_t i = 0; i < expr->operands.size(); ++i) {
        total = checked_add(total, checked_mul(at(i), expr->weights[i]));
      }
      break;
    case Kind::Product:
      for (size_t i = 0; i < expr->operands.size(); ++i) total = checked_mul(total, at(i));
      break;
    case Kind::Div: return floor_div(at(0), at(1));
    case Kind::Mod: return floor_mod(at(0), at(1));
    case Kind::Min: return std::min(at(0), at(1));
    case Kind::Max: return std::max(at(0), at(1));
    case Kind::NonNegative: return at(0) >= 0 ? 1 : 0;
    case Kind::Call: return evaluate_call(expr->name, at(0), expr->operands.size() > 1 ? at(1) : 0);
  }
  return total;
}

std::vector<Expr> sizes_in(Expr expr) {
  std::vector<Expr> sizes;
  walk(expr, [&](Expr part) {
    if (part->kind == Kind::Size) push_unique(sizes, part);
  });
  return sizes;
}

void walk(Expr expr, const std::function<void(Expr)>& visit) {
  visit(expr);
  if (expr->kind == Kind::Index) return;
  for (const Expr operand : expr->operands) walk(operand, visit);
}

}  // namespace flyback::symbolic

#include "symbolic/syntax.h"

#include <array>
#include <bit>
#include <cctype>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/limits.h"
#include "base/util.h"
#include "symbolic/terms.h"

namespace flyback::symbolic {
namespace {

class Parser {
 public:
  Parser(std::string_view source, const std::function<Expr(const std::string&)>& size_named)
      : source_(source), rest_(source), size_named_(size_named) {}

  Expr whole() {
    const Budget budget(limits::kFormulaSteps);
    const Expr result = bounded(either());
    if (!rest_.empty()) malformed();
    return result;
  }

 private:
  [[noreturn]] void malformed() const { fail("cannot read the size formula '{:.200}'", source_); }

  /// A formula can share its parts, and so be far larger than its text.
  Expr bounded(Expr formula) const {
    int parts = 0;
    walk(formula, [&](Expr) {
      if (++parts > limits::kFormulaParts)
        fail("the size formula '{:.200}' has more parts than the limit of {}", source_,
             limits::kFormulaParts);
    });
    return formula;
  }

  bool take(std::string_view token) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  char take_one_of(std::string_view letters) {
    const auto* found = std::ranges::find_if(letters, [&](char c) { return take({&c, 1}); });
    return found == letters.end() ? '\0' : *found;
  }

  void skip_arguments() {
    rest_.remove_prefix(std::min(rest_.find(')'), rest_.size()));
    expect(")");
  }

  void expect(std::string_view token) {
    if (!take(token)) malformed();
  }

  std::string word() {
    take("");
    const auto is_letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
    std::string found(rest_.begin(), std::ranges::find_if_not(rest_, is_letter));
    if (found.empty()) malformed();
    rest_.remove_prefix(found.size());
    return found;
  }

  Expr either() {
    Expr holds = both();
    while (take("or ")) holds = max(holds, both());
    return holds;
  }

  Expr both() {
    Expr holds = comparison();
    while (take("and ")) holds = holds * comparison();
    return holds;
  }

  Expr comparison() {
    const bool is_denied = take("not ");
    Expr a = sum();
    for (const std::string relation : {"==", "!=", "<=", ">=", "<", ">"}) {
      if (take(relation)) a = call(relation, {a, sum()});
    }
    return is_denied ? 1 - a : a;
  }

  /// A float formula whose arithmetic is exact, so that integers can stand for it.
  struct Fraction {
    Expr above, below = 1;
  };

  [[noreturn]] void inexact() const {
    unsupported("the size formula '{:.200}' uses floating point that rounds", source_);
  }

  Fraction decimal() {
    constexpr int kFinest = 1 << 16;
    double value = 0;
    const auto [stop, error] = std::from_chars(rest_.begin(), rest_.end(), value);
    if (error != std::errc()) malformed();
    rest_.remove_prefix(stop - rest_.begin());
    int below = 1;
    while (value * below != std::floor(value * below) && below <= kFinest) below *= 2;
    if (below > kFinest || !(std::abs(value) < 0x1p40)) inexact();
    return {static_cast<int64_t>(value * below), below};
  }

  /// Any quotient may come last, since its rounding cannot carry it past an integer.
  static bool is_exact(const Fraction& x) {
    return x.below.is_constant() && std::has_single_bit(static_cast<uint64_t>(x.below->value));
  }

  Fraction combined(char op, const Fraction& a, const Fraction& b) const {
    if (!is_exact(a) || !is_exact(b)) inexact();
    if (op == '*') return {a.above * b.above, a.below * b.below};
    if (op == '/') return {a.above * b.below, a.below * b.above};
    return {a.above * b.below + b.above * a.below * (op == '+' ? 1 : -1), a.below * b.below};
  }

  Fraction real_sum() {
    Fraction total = real_product();
    for (char op = 0; (op = take_one_of("+-")) != 0;) total = combined(op, total, real_product());
    return total;
  }

  Fraction real_product() {
    Fraction total = real_factor();
    for (char op = 0; (op = take_one_of("*/%")) != 0;) {
      const bool is_whole = op == '%' || (op == '/' && take("/"));
      const Fraction other = real_factor();
      if (is_whole && total.below * other.below != 1) inexact();
      total = !is_whole   ? combined(op, total, other)
              : op == '%' ? Fraction{total.above % other.above}
                          : Fraction{total.above / other.above};
    }
    return total;
  }

  Fraction real_factor() {
    if (++nesting_ > limits::kFormulaDepth) malformed();
    const char op = take("Mul(")                                   ? '*'
                    : take("Add(")                                 ? '+'
                    : take("FloatTrueDiv(") || take("IntTrueDiv(") ? '/'
                                                                   : 0;
    Fraction result;
    if (op != 0 || take("ToFloat(") || take("float(") || take("torch.sym_float(") || take("(")) {
      result = real_sum();
      while (op != 0 && take(",")) result = combined(op, result, real_sum());
      expect(")");
    } else if (take("Float('")) {
      result = decimal();
      skip_arguments();
    } else {
      result = rest_.find_first_of("0123456789") == 0 ? decimal() : Fraction{factor()};
    }
    --nesting_;
    return result;
  }

  /// To the nearest integer, and the even one of two.
  Expr nearest() {
    const auto [above, below] = real_sum();
    expect(")");
    const Expr twice = 2 * above + below, up = twice / (2 * below);
    return up - equal(twice % (2 * below), 0) * (up % 2);
  }

  std::optional<Expr> rounded() {
    if (take("RoundToInt(") || take("round(")) return nearest();
    const bool is_down = take("FloorToInt(") || take("math.floor(");
    const bool is_up = !is_down && (take("CeilToInt(") || take("math.ceil("));
    if (!is_down && !is_up && !take("TruncToInt(") && !take("math.trunc(")) return std::nullopt;
    const auto [above, below] = real_sum();
    expect(")");
    const Expr down = above / below, up = -(-above / below);
    return is_down ? down : is_up ? up : down + less(down, 0) * (up - down);
  }

  /// The rest of `Piecewise(ExprCondPair(value, condition), ...)`.
  Expr piecewise() {
    Expr total = 0, is_open = 1;
    for (bool more = true; more; more = take(",")) {
      expect("ExprCondPair(");
      const Expr value = sum();
      expect(",");
      const Expr holds = sum();
      expect(")");
      total = total + is_open * holds * value;
      is_open = is_open * (1 - holds);
    }
    expect(")");
    return total;
  }

  Expr sum() {
    Expr total = product();
    while (true) {
      if (take("+")) {
        total = total + product();
      } else if (take("-")) {
        total = total - product();
      } else {
        return total;
      }
    }
  }

  Expr product() {
    Expr total = factor();
    while (true) {
      if (take("*")) {
        total = total * factor();
      } else if (take("//")) {
        total = bounded(total / factor());
      } else if (take("%")) {
        total = bounded(total % factor());
      } else {
        return total;
      }
    }
  }

  Expr factor() {
    if (++nesting_ > limits::kFormulaDepth)
      fail("a size formula nests deeper than the limit of {} levels", limits::kFormulaDepth);
    if (++factors_ > limits::kFormulaParts)
      fail("a size formula has more parts than the limit of {}", limits::kFormulaParts);
    Expr result = take("-") ? -factor() : primary();
    if (take("**")) result = power(result, factor());
    --nesting_;
    return bounded(result);
  }

  Expr primary() {
    if (take("(")) {
      const Expr inner = either();
      expect(")");
      return inner;
    }
    if (const std::optional<Expr> whole = rounded()) return *whole;
    take("torch.sym_");  // Later releases print `max` and `min` with it.
    const std::string name = word();
    if (std::isdigit(static_cast<unsigned char>(name[0])) != 0) {
      int64_t value = 0;
      const char* end = name.data() + name.size();
      const auto [stop, error] = std::from_chars(name.data(), end, value);
      if (error != std::errc() || stop != end) malformed();
      return value;
    }
    if (name == "true" || name == "True") return 1;
    if (name == "false" || name == "False") return 0;
    if (!take("(")) return size_named_(name);
    if (name == "Symbol") return symbol();
    if (name == "Piecewise") return piecewise();
    if (name.find("Float") != std::string::npos || name == "IntTrueDiv") {
      unsupported("the size formula '{:.200}' uses floating point", source_);
    }
    std::vector<Expr> arguments = {sum()};
    while (take(",")) arguments.push_back(sum());
    expect(")");
    return call(name, arguments);
  }

  /// The rest of `Symbol('s0', positive=True)`.
  Expr symbol() {
    expect("'");
    const std::string name = word();
    // Printed plainly, such a name would read back as a constant.
    if (std::isdigit(static_cast<unsigned char>(name[0])) != 0 ||
        contains(std::array{"true", "True", "false", "False"}, name))
      malformed();
    skip_arguments();
    return size_named_(name);
  }

  Expr power(Expr base, Expr exponent) const {
    if (!exponent.is_constant() || exponent->value < 0 || exponent->value > 62) {
      unsupported("the size formula '{:.200}' has an unsupported power", source_);
    }
    Expr result = 1;
    for (int64_t i = 0; i < exponent->value; ++i) result = result * base;
    return result;
  }

  Expr call(const std::string& name, const std::vector<Expr>& arguments) const {
    const Expr a = arguments.front(), b = arguments.back();
    const auto fold = [&](auto combine) {
      return std::accumulate(arguments.begin() + 1, arguments.end(), a, combine);
    };
    if (name == "Integer" || name == "Identity") return a;
    if (name == "Add") return fold(std::plus());
    if (name == "Mul" || name == "And") return fold(std::multiplies());
    if (name == "Min" || name == "min") return fold(min);
    if (name == "Max" || name == "max" || name == "Or") return fold(max);
    if (name == "Abs" || name == "abs") return max(a, -a);
    if (name == "Not") return 1 - a;
    if (name == "NonNegative") return non_negative(a);
    if (arguments.size() == 3 && name == "ModularIndexing") return a / arguments[1] % b;
    if (arguments.size() == 3 && name == "Where") return a * arguments[1] + (1 - a) * b;
    if (arguments.size() == 2) {
      if (name == "FloorDiv" || name == "CleanDiv") return a / b;
      if (name == "CeilDiv") return -(-a / b);
      if (name == "Mod" || name == "PythonMod") return a % b;
      if (name == "Pow" || name == "PowByNatural") return power(a, b);
      if (name == "LShift") return a * power(2, b);
      if (name == "RShift") return a / power(2, b);
      if (name == "Equality" || name == "Eq" || name == "==") return equal(a, b);
      if (name == "Unequality" || name == "Ne" || name == "!=") return 1 - equal(a, b);
      if (name == "StrictLessThan" || name == "<") return less(a, b);
      if (name == "StrictGreaterThan" || name == ">") return less(b, a);
      if (name == "LessThan" || name == "<=") return non_negative(b - a);
      if (name == "GreaterThan" || name == ">=") return non_negative(a - b);
    }
    unsupported("the size formula '{:.200}' uses the unsupported function {}", source_, name);
  }

  std::string_view source_, rest_;
  const std::function<Expr(const std::string&)>& size_named_;
  int nesting_ = 0, factors_ = 0;
};

std::string python_atom(Expr atom) {
  const std::vector<Expr>& operands = atom->operands;
  const auto tight = [](Expr e) {
    return e->kind == Kind::Sum || e->kind == Kind::Product ? text("({})", e) : e.str();
  };
  switch (atom->kind) {
    case Kind::Size: return atom->name;
    case Kind::Index: return text("i{}", atom->value);
    case Kind::Div: return text("({} // {})", tight(operands[0]), tight(operands[1]));
    case Kind::Mod: return text("({} % {})", tight(operands[0]), tight(operands[1]));
    case Kind::Min: return text("Min({})", join(operands));
    case Kind::Max: return text("Max({})", join(operands));
    default: return text("NonNegative({})", operands[0]);
  }
}

}  // namespace

Expr parse(std::string_view source, const std::function<Expr(const std::string&)>& size_named) {
  return Parser(source, size_named).whole();
}

std::string print_infix(Expr expr, const std::function<std::string(Expr)>& atom) {
  std::vector<std::tuple<bool, bool, std::string>> terms;  // Constant, negative, text.
  for (const auto [weight, product] : terms_of(expr)) {
    std::vector<std::string> factors = mapped(factors_of(product), atom);
    std::ranges::sort(factors);
    const std::string magnitude = std::to_string(weight).substr(weight < 0 ? 1 : 0);
    if (magnitude != "1" || factors.empty()) factors.push_back(magnitude);
    terms.emplace_back(product == 1, weight < 0, join(factors, " * "));
  }
  std::ranges::sort(terms);
  std::string printed;
  for (const auto& [constant, negative, term] : terms) {
    if (!printed.empty()) printed += negative ? " - " : " + ";
    printed += printed.empty() && negative ? "-" + term : term;
  }
  return printed.empty() ? "0" : printed;
}

std::string Expr::str() const { return print_infix(*this, python_atom); }

}  // namespace flyback::symbolic

#include "symbolic/syntax.h"

#include <array>
#include <cctype>
#include <charconv>
#include <map>

#include "base/error.h"
#include "base/limits.h"
#include "base/util.h"
#include "symbolic/calls.h"
#include "symbolic/numbers.h"

namespace flyback::symbolic {
namespace {

/// Python's infix operators that group from the left, from the loosest to the tightest.
struct Infix {
  int level;
  std::string_view token, function;
};
constexpr int kComparisons = 2, kFactors = 9;
constexpr auto kInfixes = std::to_array<Infix>({{0, "or ", "or_"},
                                                {1, "and ", "and_"},
                                                {2, "==", "eq"},
                                                {2, "!=", "ne"},
                                                {2, "<=", "le"},
                                                {2, ">=", "ge"},
                                                {2, "<", "lt"},
                                                {2, ">", "gt"},
                                                {3, "|", "or_"},
                                                {4, "^", "xor"},
                                                {5, "&", "and_"},
                                                {6, "<<", "lshift"},
                                                {6, ">>", "rshift"},
                                                {7, "+", "add"},
                                                {7, "-", "sub"},
                                                {8, "*", "mul"},
                                                {8, "//", "floordiv"},
                                                {8, "/", "truediv"},
                                                {8, "%", "mod"}});

/// Python's name for a function that SymPy or PyTorch prints otherwise.
std::string_view python_name(std::string_view name) {
  static const std::map<std::string_view, std::string_view> names = {{"Integer", "pos"},
                                                                     {"Identity", "pos"},
                                                                     {"Add", "add"},
                                                                     {"Mul", "mul"},
                                                                     {"And", "and_"},
                                                                     {"Or", "or_"},
                                                                     {"Not", "not_"},
                                                                     {"Min", "min"},
                                                                     {"Max", "max"},
                                                                     {"Abs", "abs"},
                                                                     {"FloorDiv", "floordiv"},
                                                                     {"CleanDiv", "floordiv"},
                                                                     {"Mod", "mod"},
                                                                     {"PythonMod", "mod"},
                                                                     {"Pow", "pow"},
                                                                     {"PowByNatural", "pow"},
                                                                     {"FloatPow", "pow"},
                                                                     {"LShift", "lshift"},
                                                                     {"RShift", "rshift"},
                                                                     {"bitwise_and", "and_"},
                                                                     {"bitwise_or", "or_"},
                                                                     {"bitwise_xor", "xor"},
                                                                     {"Equality", "eq"},
                                                                     {"Eq", "eq"},
                                                                     {"Unequality", "ne"},
                                                                     {"Ne", "ne"},
                                                                     {"StrictLessThan", "lt"},
                                                                     {"StrictGreaterThan", "gt"},
                                                                     {"LessThan", "le"},
                                                                     {"GreaterThan", "ge"},
                                                                     {"ToFloat", "float"},
                                                                     {"IntTrueDiv", "truediv"},
                                                                     {"FloatTrueDiv", "truediv"},
                                                                     {"Rational", "truediv"},
                                                                     {"FloorToInt", "floor"},
                                                                     {"CeilToInt", "ceil"},
                                                                     {"ceiling", "ceil"},
                                                                     {"TruncToInt", "trunc"},
                                                                     {"int", "trunc"},
                                                                     {"RoundToInt", "round"}};
  for (const std::string_view prefix : {"BitwiseFn_", "OpaqueUnaryFn_"}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  return names.contains(name) ? names.at(name) : name;
}

class Parser {
 public:
  Parser(std::string_view source, const std::function<Expr(const std::string&)>& size_named)
      : source_(source), rest_(source), size_named_(size_named) {}

  Expr whole() {
    const Budget budget(limits::kFormulaSteps);
    const Expr result = bounded(integer(expression()));
    if (!rest_.empty()) malformed();
    return result;
  }

 private:
  [[noreturn]] void malformed() const { fail("cannot read the size formula '{:.200}'", source_); }

  Expr integer(const PyNumber& number) const {
    if (number.is_float) unsupported("the size formula '{:.200}' gives a float", source_);
    return number.value;
  }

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

  PyNumber apply(std::string_view function, const std::vector<PyNumber>& arguments) const {
    const std::optional<PyNumber> result = apply_python(function, arguments);
    if (!result)
      unsupported("the size formula '{:.200}' uses the unsupported function {}", source_, function);
    if (function != "add" && function != "sub" && function != "mul") bounded(result->value);
    return *result;
  }

  Expr chosen(const PyNumber& test, const PyNumber& then, const PyNumber& otherwise) const {
    return integer(test) * integer(then) + (1 - integer(test)) * integer(otherwise);
  }

  PyNumber expression() {
    const PyNumber value = infix(0);
    if (!take("if ")) return value;
    const PyNumber test = infix(0);
    expect("else ");
    return chosen(test, value, infix(0));
  }

  PyNumber infix(int level) {
    if (level == kFactors) return factor();
    const bool is_denied = level == kComparisons && take("not ");
    PyNumber total = infix(level + 1);
    const auto is_next = [&](const Infix& op) { return op.level == level && take(op.token); };
    for (const Infix* op = nullptr;
         (op = std::ranges::find_if(kInfixes, is_next)) != kInfixes.end();) {
      total = apply(op->function, {total, infix(level + 1)});
      if (level == kComparisons) break;  // Python would read another as a chain.
    }
    return is_denied ? apply("not_", {total}) : total;
  }

  PyNumber factor() {
    if (++nesting_ > limits::kFormulaDepth)
      fail("a size formula nests deeper than the limit of {} levels", limits::kFormulaDepth);
    if (++factors_ > limits::kFormulaParts)
      fail("a size formula has more parts than the limit of {}", limits::kFormulaParts);
    PyNumber result = take("-9223372036854775808") ? Expr(-kUnbounded - 1)
                      : take("-")                  ? apply("neg", {factor()})
                                                   : primary();
    if (take("**")) result = apply("pow", {result, factor()});
    --nesting_;
    bounded(result.value);
    return result;
  }

  template <class Number>
  Number literal() {
    Number value = 0;
    const auto [stop, error] = std::from_chars(rest_.begin(), rest_.end(), value);
    if (error != std::errc()) malformed();
    rest_.remove_prefix(stop - rest_.begin());
    return value;
  }

  PyNumber primary() {
    if (take("(")) {
      const PyNumber inner = expression();
      expect(")");
      return inner;
    }
    if (const size_t digits = std::min(rest_.find_first_not_of("0123456789"), rest_.size())) {
      const bool is_float = rest_.substr(digits).starts_with('.');
      return is_float ? PyNumber::real(literal<double>()) : Expr(literal<int64_t>());
    }
    if (take("Float('")) {
      const auto value = literal<double>();
      skip_arguments();
      return PyNumber::real(value);
    }
    for (const char* module : {"math.", "torch.sym_", "torch._sym_"}) take(module);
    const std::string name = word();
    if (std::isdigit(static_cast<unsigned char>(name[0])) != 0) malformed();
    if (name == "true" || name == "True") return Expr(1);
    if (name == "false" || name == "False") return Expr(0);
    if (!take("(")) return size_named_(name);
    if (name == "Symbol") return symbol();
    if (name == "Piecewise") return piecewise();
    std::vector<PyNumber> arguments = {expression()};
    while (take(",")) arguments.push_back(expression());
    expect(")");
    return function(name, arguments);
  }

  /// The rest of `Piecewise(ExprCondPair(value, condition), ...)`.
  Expr piecewise() {
    Expr total = 0, is_open = 1;
    for (bool more = true; more; more = take(",")) {
      expect("ExprCondPair(");
      const Expr value = integer(expression());
      expect(",");
      const Expr holds = integer(expression());
      expect(")");
      total = total + is_open * holds * value;
      is_open = is_open * (1 - holds);
    }
    expect(")");
    return total;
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

  PyNumber function(const std::string& name, const std::vector<PyNumber>& arguments) const {
    const size_t count = arguments.size();
    const auto at = [&](size_t i) { return integer(arguments[i]); };
    if (has_call(name, count))
      return call(name, mapped(arguments, [&](const PyNumber& x) { return integer(x); }));
    if (count == 1 && name == "NonNegative") return non_negative(at(0));
    if (count == 1 && name == "TruncToFloat") return apply("float", {apply("trunc", arguments)});
    if (count == 2 && name == "CeilDiv") return -(-at(0) / at(1));
    if (count == 3 && name == "ModularIndexing") return at(0) / at(1) % at(2);
    if (count == 3 && name == "Where") return chosen(at(0), at(1), at(2));
    if (count == 1) return apply(python_name(name), arguments);
    PyNumber total = arguments[0];
    for (size_t i = 1; i < count; ++i) total = apply(python_name(name), {total, arguments[i]});
    return total;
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
    case Kind::Call: return text("{}({})", atom->name, join(operands));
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

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cmath>
#include <map>

#include "base/error.h"
#include "base/util.h"
#include "symbolic/shape.h"
#include "symbolic/syntax.h"

namespace flyback {
namespace {

using symbolic::kUnbounded;

/// An expression, beside the value that plain arithmetic gives it. A division by 0 leaves it none.
struct Known {
  Expr expr;
  int64_t value;
  bool is_defined = true;
};

int64_t pick(int64_t low, int64_t high) {
  return *rc::gen::resize(100, rc::gen::inRange(low, high + 1));
}

template <class Item>
Item one_of(const std::vector<Item>& items) {
  return items[pick(0, std::ssize(items) - 1)];
}

int64_t floored(int64_t a, int64_t b) { return b == 0 ? 0 : (a - ((a % b) + b) % b) / b; }

/// Random expressions over four sizes and three indices, at one random point.
class Sampler {
 public:
  Sampler() {
    const Known s = size("s", pick(0, 1), 40), t = size("t", pick(0, 2), kUnbounded);
    for (const char* name : {"u", "v"}) {
      const auto low = one_of<int64_t>({-kUnbounded, -20, -3, -1, 0, 1});
      size(name, low, std::max(low, one_of<int64_t>({-2, -1, 0, 1, 7, kUnbounded, kUnbounded})));
    }
    extents_ = {{2, 2},
                {4, 4},
                {6, 6},
                {8, 8},
                {24, 24},
                s,
                t,
                {s.expr * t.expr, s.value * t.value},
                {t.expr + 3, t.value + 3},
                {t.expr - 1, t.value - 1},
                {s.expr * 4, s.value * 4}};
    for (const int id : sequence(3)) {
      Known extent = one_of(extents_);
      if (extent.value <= 0) extent = extents_[0];  // Its loop would not run.
      leaves_.push_back({Expr::index(id, extent.expr), pick(0, extent.value - 1)});
    }
  }

  /// Checks each step with `check`.
  Known expression(int depth, const std::function<void(const Known&)>& check) {
    if (depth == 0) {
      const int64_t number = pick(-9, 30);
      return pick(0, 3) == 0 ? Known{number, number} : one_of(leaves_);
    }
    const Known a = expression(depth - 1, check),
                b = expression(static_cast<int>(pick(0, depth - 1)), check),
                n = pick(0, 2) == 0 ? expression(depth > 1 ? 1 : 0, check) : one_of(extents_);
    Known result = combined(a, b, n);
    result.is_defined = result.is_defined && a.is_defined && b.is_defined && n.is_defined;
    check(result);
    return result;
  }

  /// Checks what the simplifier claims of an expression against its value.
  void check(const Known& known) const {
    const auto [expr, value, is_defined] = known;
    const int64_t found = at_the_point(expr);
    const auto holds = [&](bool is_true, const char* claim) {
      if (!is_true) RC_FAIL(text("wrong {}: {} is {} at {}", claim, expr, value, point()));
    };
    holds(expr->low <= found && found <= expr->high, "bounds");
    if (!is_defined) return;
    holds(found == value, "value");
    holds(!proves_non_negative(expr - value - 1) && !proves_non_negative(value - 1 - expr),
          "proof");
    for (const Known& leaf : leaves_) {
      holds(value >= leaf.value || !proves_non_negative(expr - leaf.expr), "proof");
      holds(value < leaf.value || !proves_non_negative(leaf.expr - 1 - expr), "proof");
    }
    const Known& index = leaves_.back();
    for (const bool upper : {false, true}) {
      const auto encloses = [&](std::optional<Expr> bound) {
        return !bound || (upper ? at_the_point(*bound) >= value : at_the_point(*bound) <= value);
      };
      holds(encloses(limit(expr, upper)), "limit");
      holds(encloses(limit_over(expr, upper, index.expr, index.value / 2, index.value + 2)),
            "limit over an index");
    }
  }

  int64_t at_the_point(Expr expr) const {
    return evaluate(expr, [&](Expr variable) {
      return std::ranges::find(leaves_, variable, &Known::expr)->value;
    });
  }

  Expr named(const std::string& name) const {
    return std::ranges::find(leaves_, name, [](const Known& known) { return known.expr.str(); })
        ->expr;
  }

 private:
  static Known combined(const Known& a, const Known& b, const Known& n) {
    const int64_t quotient = floored(a.value, n.value);
    switch (pick(0, 11)) {
      case 0: return {a.expr - b.expr, a.value - b.value};
      case 1: return {min(a.expr, b.expr), std::min(a.value, b.value)};
      case 2: return {max(a.expr, b.expr), std::max(a.value, b.value)};
      case 3: return {less(a.expr, b.expr), a.value < b.value ? 1 : 0};
      case 4: return {equal(a.expr, b.expr), a.value == b.value ? 1 : 0};
      case 5:
      case 6:
      case 7: return {a.expr / n.expr, quotient, n.value != 0};
      case 8:
      case 9: return {a.expr % n.expr, a.value - quotient * n.value, n.value != 0};
      default: return {recombine(a.expr * n.expr + b.expr), a.value * n.value + b.value};
    }
  }

  /// Its value is often at an end of its range, and its hint is anywhere.
  Known size(const char* name, int64_t low, int64_t high) {
    const int64_t first = std::max<int64_t>(low, -40), last = std::min<int64_t>(high, 40);
    const auto value = one_of<int64_t>({first, std::min(first + 1, last), last, pick(first, last)});
    return leaves_.emplace_back(Known{Expr::size(name, low, high, pick(first, last)), value});
  }

  std::string point() const {
    return join(mapped(leaves_, [](const Known& leaf) {
      return text("{} = {} in [{}, {}]", leaf.expr, leaf.value, leaf.expr->low, leaf.expr->high);
    }));
  }

  std::vector<Known> leaves_, extents_;
};

TEST(Symbolic, RandomExpressionsKeepTheirValuesBoundsAndProofs) {
  setenv("RC_PARAMS", "seed=1 max_success=3000 noshrink=1", 0);
  EXPECT_TRUE(rc::check([] {
    Sampler sampler;
    const auto [expr, value, is_defined] =
        sampler.expression(3, [&](const Known& step) { sampler.check(step); });
    const Expr read_back =
        symbolic::parse(expr.str(), [&](const std::string& name) { return sampler.named(name); });
    const Expr folded = substitute(expr, [&](Expr leaf) { return sampler.at_the_point(leaf); });
    RC_ASSERT(!is_defined || (sampler.at_the_point(read_back) == value && folded == value));
  }));
}

TEST(Symbolic, HugeConstantsAreNumbers) {
  const Expr n = Expr::size("n", 1, kUnbounded, 4), top = kUnbounded;
  const auto at_four = [](Expr formula) { return formula.hint(); };
  EXPECT_LE((top / n)->low, kUnbounded / 4);
  EXPECT_EQ(at_four(min(top / n, int64_t{1} << 62)), kUnbounded / 4);
  EXPECT_EQ(min(n - 5, top), n - 5);
  EXPECT_EQ(at_four(less(n * n * n, int64_t{1} << 62)), 1);
  EXPECT_FALSE(proves_non_negative(n * (int64_t{1} << 62) - 1 - (int64_t{1} << 62)));
  EXPECT_THROW(at_four(n * (int64_t{1} << 62)), Error);
}

TEST(Symbolic, ViewsCancel) {
  const Expr h = Expr::size("h", 1, 999, 9), w = Expr::size("w", 1, symbolic::kUnbounded, 11);
  for (const Shape& shape :
       {Shape{3, 197, 64}, Shape{h, w + 14, 8}, Shape{2, h, 5, w}, Shape{3, 4, h - 1, w + 1}}) {
    const Expr flat = Expr::index(40, element_count(shape));
    EXPECT_EQ(offset_of(unflatten(flat, shape), contiguous_strides(shape)).str(), flat.str());
    EXPECT_EQ(join(unflatten(offset_of(axes_of(shape), contiguous_strides(shape)), shape)),
              join(axes_of(shape)));
  }
}

TEST(Symbolic, RunsShowWhatIsAVector) {
  const Expr column = Expr::index(0, 768);
  const Runs runs(column, 8);
  EXPECT_TRUE(runs.is_vector(column / 64 * 1000 + column % 64));
  EXPECT_FALSE(runs.is_vector(column + 4));
  EXPECT_TRUE(runs.is_uniform(less(column, 64)));
  EXPECT_FALSE(runs.is_uniform(less(column, 60)));
}

TEST(Symbolic, ReadsSympyAndRefusesNonsense) {
  const Expr s = Expr::size("s0", 1, 99, 4);
  const auto read = [&](const std::string& source) {
    return symbolic::parse(source, [&](const std::string&) { return s; });
  };
  EXPECT_EQ(
      read("FloorDiv(Mul(Integer(32), Symbol('s0', positive=True, integer=True)), Integer(8))"),
      s * 4);
  EXPECT_THROW(read("Add(Integer(1)"), Error);
  EXPECT_THROW(read(std::string(5000, '(')), Error);
  EXPECT_EQ(read("TruncToInt(Mul(Float('1.5', precision=53), ToFloat(s0)))"), s * 3 / 2);
  EXPECT_EQ(read("torch.sym_max(3, torch.sym_min(s0, 50))"), read("max(3, min(s0, 50))"));
  EXPECT_EQ(read("math.trunc(1.5*torch.sym_float(s0))"), s * 3 / 2);
  EXPECT_EQ(read("(s0 + 7) & -8"), (s + 7) / 8 * 8);
}

TEST(Symbolic, PythonsArithmeticKeepsItsValuesAndBounds) {
  const std::map<std::string, double (*)(double)> formulas = {
      {"TruncToInt(Mul(Float('0.7', precision=53), ToFloat(n)))",
       [](double n) { return std::trunc(0.7 * n); }},
      {"math.trunc((n - 50) / 49.0 * 49)", [](double n) { return std::trunc((n - 50) / 49 * 49); }},
      {"math.ceil(100.1 / n - 3)", [](double n) { return std::ceil(100.1 / n - 3); }},
      {"round(n / -4)", [](double n) { return std::nearbyint(n / -4); }},
      {"math.floor(math.sqrt(n) * -1.1)", [](double n) { return std::floor(std::sqrt(n) * -1.1); }},
      {"2 ** math.ceil(math.log2(n))", [](double n) { return std::exp2(std::ceil(std::log2(n))); }},
      {"0.1 * n <= 0.3 or n / 2 > 40", [](double n) { return 0.1 * n <= 0.3 || n > 80 ? 1.0 : 0; }},
      {"(n ^ 5 | 16) & n << 1",
       [](double n) { return static_cast<double>(((int(n) ^ 5) | 16) & int(n) << 1); }},
      {"(3 if n % 2 == 0 else n)", [](double n) { return int(n) % 2 == 0 ? 3 : n; }}};
  for (const int64_t high : {int64_t{99}, kUnbounded}) {
    const auto size_named = [&](const std::string& name) { return Expr::size(name, 1, high, 4); };
    for (const auto& [source, wanted] : formulas) {
      const Expr formula = symbolic::parse(source, size_named);
      EXPECT_EQ(symbolic::parse(formula.str(), size_named), formula) << source;
      for (int n = 1; n <= 99; ++n) {
        const int64_t value = evaluate(formula, [&](Expr) { return n; });
        EXPECT_EQ(value, wanted(n)) << source << " at " << n;
        EXPECT_TRUE(formula->low <= value && value <= formula->high) << source << " at " << n;
      }
    }
  }
}

}  // namespace
}  // namespace flyback

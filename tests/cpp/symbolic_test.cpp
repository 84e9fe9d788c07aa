#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <map>

#include "base/error.h"
#include "base/util.h"
#include "symbolic/shape.h"
#include "symbolic/syntax.h"

namespace flyback {
namespace {

/// An expression, beside the value that plain arithmetic gives it.
struct Known {
  Expr expr;
  int64_t value;
};

int64_t pick(int64_t low, int64_t high) {
  return *rc::gen::resize(100, rc::gen::inRange(low, high + 1));
}

int64_t floored(int64_t a, int64_t b) { return (a - ((a % b) + b) % b) / b; }

/// Random expressions over two sizes and three indices, at one random point.
class Sampler {
 public:
  Sampler() {
    const Known s = leaf(Expr::size("s", 1, 40, 5), pick(1, 40));
    const Known t = leaf(Expr::size("t", 2, symbolic::kUnbounded, 7), pick(2, 9));
    extents_ = {{2, 2},
                {4, 4},
                {6, 6},
                {8, 8},
                {24, 24},
                s,
                t,
                {s.expr * t.expr, s.value * t.value},
                {t.expr + 3, t.value + 3},
                {s.expr * 4, s.value * 4}};
    for (const int id : sequence(3)) {
      const Known size = extent();
      leaf(Expr::index(id, size.expr), pick(0, size.value - 1));
    }
  }

  Known expression(int depth) {
    if (depth == 0) {
      const int64_t number = pick(-9, 9);
      return pick(0, 4) == 0 ? Known{number, number} : leaves_[pick(0, std::ssize(leaves_) - 1)];
    }
    const Known a = expression(depth - 1), b = expression(static_cast<int>(pick(0, depth - 1))),
                n = extent();
    switch (pick(0, 9)) {
      case 0: return {a.expr - b.expr, a.value - b.value};
      case 1: return {min(a.expr, b.expr), std::min(a.value, b.value)};
      case 2: return {max(a.expr, b.expr), std::max(a.value, b.value)};
      case 3: return {less(a.expr, b.expr), a.value < b.value ? 1 : 0};
      case 4:
      case 5: return {a.expr / n.expr, floored(a.value, n.value)};
      case 6:
      case 7: return {a.expr % n.expr, a.value - floored(a.value, n.value) * n.value};
      default: return {recombine(a.expr * n.expr + b.expr), a.value * n.value + b.value};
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
  Known leaf(Expr expr, int64_t value) { return leaves_.emplace_back(Known{expr, value}); }
  Known extent() const { return extents_[pick(0, std::ssize(extents_) - 1)]; }

  std::vector<Known> leaves_, extents_;
};

TEST(Symbolic, RandomExpressionsKeepTheirValues) {
  setenv("RC_PARAMS", "seed=1 max_success=4000 noshrink=1", 0);
  EXPECT_TRUE(rc::check([] {
    Sampler sampler;
    const auto [expr, value] = sampler.expression(4);
    RC_LOG() << expr.str();
    RC_ASSERT(sampler.at_the_point(expr) == value);
    RC_ASSERT(expr->low <= value && value <= expr->high);
    RC_ASSERT(value >= 0 || !proves_non_negative(expr));
    const Expr read_back =
        symbolic::parse(expr.str(), [&](const std::string& name) { return sampler.named(name); });
    RC_ASSERT(sampler.at_the_point(read_back) == value);
  }));
}

TEST(Symbolic, ViewsCancel) {
  const Expr h = Expr::size("h", 1, 999, 9), w = Expr::size("w", 1, symbolic::kUnbounded, 11);
  for (const Shape& shape : {Shape{3, 197, 64}, Shape{h, w + 14, 8}, Shape{2, h, 5, w}}) {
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
  EXPECT_THROW(read("TruncToInt(Mul(Float('0.7', precision=53), ToFloat(s0)))"), Unsupported);
  EXPECT_EQ(read("torch.sym_max(3, torch.sym_min(s0, 50))"), read("max(3, min(s0, 50))"));
  EXPECT_EQ(read("math.trunc(1.5*torch.sym_float(s0))"), s * 3 / 2);
}

}  // namespace
}  // namespace flyback

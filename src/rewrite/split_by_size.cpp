#include <cmath>

#include "base/util.h"
#include "graph/rebuild.h"
#include "rewrite/passes.h"
#include "symbolic/terms.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// In multiplications. Outside these bounds, the best kernels no longer change with the size.
constexpr double kLeastWork = 0x1p24, kMostWork = 0x1p34;
constexpr int kMostVariants = 8;
/// A size that may be larger than this has no range to speak of.
constexpr int64_t kLargestDeclared = 1 << 20;

using Values = std::unordered_map<Expr, int64_t>;

GraphPtr with_sizes(const Graph& graph, const std::unordered_map<Expr, Expr>& sizes) {
  const std::function<Expr(Expr)> leaf = [&](Expr old) {
    if (old->kind == symbolic::Kind::Index)
      return Expr::index(old->value, substitute(old->operands[0], leaf));
    return sizes.contains(old) ? sizes.at(old) : old;
  };
  const auto one = [&](Expr& formula) { formula = substitute(formula, leaf); };
  const auto each = [&](Shape& formulas) { std::ranges::for_each(formulas, one); };
  const auto indexing = [&](auto& how) {
    each(how.map.indices), one(how.map.guard), each(how.extents);
  };

  auto copy = std::make_unique<Graph>();
  copy->signature = graph.signature;
  for (Parameter& p : copy->signature.parameters) each(p.spec.shape), each(p.spec.strides);
  for (TensorSpec& spec : copy->signature.outputs) each(spec.shape), each(spec.strides);
  rebuild(graph, *copy, [&](Node node, const std::vector<Value>& in) {
    one(copy->condition);
    for (Type& type : node.results) each(type.shape);
    std::visit(
        Overloaded{[&](Iota& how) { one(how.formula); }, [&](Reindex& how) { indexing(how); },
                   [&](Scatter& how) { indexing(how); }, [&](Rank& how) { one(how.rank); },
                   [&](Require& how) { one(how.condition); }, [](auto&) {}},
        node.primitive);
    return copy_node(node, in, *copy);
  });
  return copy;
}

/// The work of the heaviest product or attention whose sizes the arguments give.
class Work {
 public:
  explicit Work(const Graph& graph) {
    sizes = graph.signature.sizes();
    std::erase_if(sizes, [](Expr size) { return size->low < 0; });
    for (const Node& node : graph.nodes()) {
      const Value value{&node};
      if (value.as<Contraction>() == nullptr && value.as<Attention>() == nullptr) continue;
      const Expr own = value.operand(0).count() * value.operand(1).size(-2);
      const auto is_given = [&](Expr size) { return contains(sizes, size); };
      if (!own.is_constant() && std::ranges::all_of(sizes_in(own), is_given) &&
          own.hint() > formula.hint())
        formula = own;
    }
    sizes = sizes_in(formula);
  }

  /// Each size this far from its lowest to its highest value, on a logarithmic scale.
  Values between(double share) const {
    Values values;
    for (const Expr size : sizes) {
      const auto low = static_cast<double>(std::max<int64_t>(size->low, 1)),
                 high = static_cast<double>(std::min(size->high, kLargestDeclared));
      values[size] = static_cast<int64_t>(low * std::pow(high / low, share) + 1e-6);
    }
    return values;
  }

  /// It may be far more than an integer holds.
  double at(const Values& values) const {
    double total = 0;
    for (const symbolic::Term& term : terms_of(formula)) {
      auto product = static_cast<double>(term.weight);
      for (const Expr factor : factors_of(term.product))
        product *=
            static_cast<double>(evaluate(factor, [&](Expr size) { return values.at(size); }));
      total += product;
    }
    return total;
  }

  /// The furthest of `values_at(0)` to `values_at(1)` that takes at most `most`.
  Values furthest(double most, const std::function<Values(double)>& values_at) const {
    double fits = 0, exceeds = 1;
    for (int step = 0; step < 40; ++step)
      (at(values_at((fits + exceeds) / 2)) <= most ? fits : exceeds) = (fits + exceeds) / 2;
    return values_at(at(values_at(1)) <= most ? 1 : fits);
  }

  Values typical(double most) const {
    return furthest(most, [&](double share) { return between(share); });
  }

  /// With all others at their lowest.
  int64_t largest(Expr size, double most) const {
    const auto alone = [&](double share) {
      Values values = between(0);
      values[size] = between(share).at(size);
      return values;
    };
    return furthest(most, alone).at(size);
  }

  Expr formula = 0;
  std::vector<Expr> sizes;
};

/// For calls of at most `most` work, or for all if that is 0. Its hints take about `typical`.
Variant variant_for(const Graph& graph, const Work& work, double typical, double most) {
  const Values hints = work.typical(typical);
  Expr condition = most == 0 ? 1 : non_negative(static_cast<int64_t>(most) - work.formula);
  std::unordered_map<Expr, Expr> sizes;
  for (const Expr size : work.sizes) {
    const int64_t high = most == 0 ? size->high : std::min(work.largest(size, most), size->high);
    if (most != 0) condition = condition * non_negative(high - size);
    sizes[size] =
        high == size->low ? high : Expr::size(size->name, size->low, high, hints.at(size));
  }
  return {condition, with_sizes(graph, sizes)};
}

}  // namespace

std::vector<Variant> split_by_size(const Graph& graph, const Target& target) {
  std::vector<Variant> variants;
  if (!target.is_cuda()) return variants;
  const Work work(graph);
  if (work.sizes.empty()) return variants;
  if (std::ranges::any_of(work.sizes, [](Expr size) { return size->high > kLargestDeclared; })) {
    // With no range to cover, the example's own sizes matter most.
    const auto example = static_cast<double>(work.formula.hint());
    if (example > kMostWork / 16) return variants;
    variants.push_back(
        {non_negative(static_cast<int64_t>(std::max(4 * example, 8 * kLeastWork)) - work.formula),
         rebuild(graph)});
    variants.push_back(variant_for(graph, work, kMostWork / 4, 0));
    variants.back().is_tuned = false;
    return variants;
  }
  const double least = std::max(work.at(work.between(0)), kLeastWork),
               most = std::min(work.at(work.between(1)), kMostWork);
  const double ratio = std::max(std::pow(most / least, 1.0 / (kMostVariants - 1)), 2.0);
  for (int step = kMostVariants - 1; step > 0; --step) {
    const double bound = most / std::pow(ratio, step);
    if (bound >= least) variants.push_back(variant_for(graph, work, bound, bound));
  }
  if (!variants.empty()) variants.push_back(variant_for(graph, work, most, 0));
  return variants;
}

}  // namespace flyback::rewrite

#include <cmath>

#include "base/util.h"
#include "graph/rebuild.h"
#include "select/passes.h"
#include "symbolic/terms.h"

namespace flyback::select {

using namespace graph;

namespace {

/// In multiplications. Outside these bounds, the best kernels no longer change with the size.
constexpr double kLeastWork = 0x1p24, kMostWork = 0x1p34;
constexpr int kMostVariants = 8;
/// The kernels for a row suit any shorter than the first, and from the second on any longer one.
constexpr int64_t kLeastLongRow = 2048, kLongestExampleRow = 1 << 15;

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

  const auto windowed = [&](Contraction& how) {
    if (!how.window) return;
    one(how.window->images), one(how.window->channels);
    for (Window::Axis& axis : how.window->axes) {
      one(axis.size), one(axis.positions), one(axis.taps), one(axis.stride);
      one(axis.dilation), one(axis.padding), one(axis.padding_after);
    }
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
                   [&](LoopBegin& how) { one(how.turns); },
                   [&](Require& how) { one(how.condition); },
                   [&](Contraction& how) { windowed(how); }, [](auto&) {}},
        node.primitive);
    return copy_node(node, in, *copy);
  });
  return copy;
}

/// Whether the formula is dynamic, and the arguments give all its sizes.
bool is_given(Expr formula, const std::vector<Expr>& given) {
  return !formula.is_constant() && std::ranges::all_of(sizes_in(formula), [&](Expr size) {
    return size->low >= 0 && contains(given, size);
  });
}

/// The multiplications of the heaviest GEMM or attention that is dynamic, or 0.
Expr heaviest_work(const Graph& graph) {
  const std::vector<Expr> given = graph.signature.sizes();
  Expr heaviest = 0;
  for (const Node& node : graph.nodes()) {
    if (!node.is_heavy()) continue;
    const Expr own = node.operands[0].count() * node.operands[1].size(-2);
    if (is_given(own, given) && own.hint() > heaviest.hint()) heaviest = own;
  }
  return heaviest;
}

/// Of the dynamic Ms whose GEMMs would be skinny in a call of few rows, the one that meets the most
/// weights, or 0.
Expr heaviest_skinny_m(const Graph& graph, const Target& target) {
  const std::vector<Expr> given = graph.signature.sizes();
  std::unordered_map<Expr, int64_t> weights;
  Expr heaviest = 0;
  for (const Node& node : graph.nodes()) {
    const auto* how = node.as<Contraction>();
    if (how == nullptr) continue;
    const GemmOperands<Value> in = how->named(node.operands);
    const Expr m = in.a.size(1);
    if (!is_given(m, given) || m->low > kSkinnyRows || m->high <= kSkinnyRows ||
        !skinny_refusal(GemmProblem::of(*how, in, m), target).empty())
      continue;
    weights[m] += in.b.count().hint();
    if (weights[m] > weights[heaviest]) heaviest = m;
  }
  return heaviest;
}

/// A formula that grows with each of its sizes.
class Work {
 public:
  explicit Work(Expr formula) : formula(formula), sizes(sizes_in(formula)) {}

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

  Expr formula;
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

/// One for each doubling of the work. None if the graph itself serves all its sizes well.
std::vector<Variant> split_by_work(const Graph& graph) {
  std::vector<Variant> variants;
  const Work work(heaviest_work(graph));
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

/// Of the reductions, scans and sorts whose rows have no declared range, the longest row, or 0.
Expr longest_open_row(const Graph& graph) {
  const std::vector<Expr> given = graph.signature.sizes();
  Expr longest = 0;
  for (const Node& node : graph.nodes()) {
    if (node.as<Reduce>() == nullptr && node.as<Scan>() == nullptr && node.as<Sort>() == nullptr)
      continue;
    const Expr own = node.operands[0].size(-1);
    if (is_given(own, given) && own->high > kLargestDeclared && own.hint() > longest.hint())
      longest = own;
  }
  return longest;
}

/// A row's length decides how many threads share it, so one for rows far longer than the example's.
std::vector<Variant> split_by_row_length(const Graph& graph) {
  std::vector<Variant> variants;
  const Work length(longest_open_row(graph));
  if (length.sizes.empty() || length.formula.hint() > kLongestExampleRow) return variants;
  const int64_t most = std::max(16 * length.formula.hint(), kLeastLongRow);
  variants.push_back({non_negative(most - length.formula), rebuild(graph)});
  variants.push_back(variant_for(graph, length, static_cast<double>(4 * most), 0));
  variants.back().is_tuned = false;
  return variants;
}

/// A formula of the original sizes in those of a variant, which lacks any that it fixed.
Expr in_variant(const Variant& variant, Expr formula) {
  const std::vector<Expr> own = variant.graph->signature.sizes();
  return substitute(formula, [&](Expr size) {
    const auto found = std::ranges::find(own, size->name, [](Expr each) { return each->name; });
    return found != own.end() ? *found : Expr(size->low);
  });
}

std::vector<Variant> split_by_work_and_rows(const Graph& graph, const Target& target) {
  std::vector<Variant> variants = target.is_cuda() ? split_by_work(graph) : std::vector<Variant>();
  if (variants.empty() && target.is_cuda() && heaviest_work(graph) == 0)
    variants = split_by_row_length(graph);
  if (variants.empty()) variants.push_back({1, rebuild(graph)});
  const Expr m = heaviest_skinny_m(graph, target);
  const auto larger = std::ranges::find_if(variants, [&](const Variant& variant) {
    return in_variant(variant, m)->high >= kSkinnyRows;
  });
  if (larger == variants.end() || in_variant(*larger, m)->high == kSkinnyRows) return variants;
  Variant few = variant_for(graph, Work(m), kSkinnyRows, kSkinnyRows);
  few.few_rows = in_variant(few, m);
  // Without a declared range, only the example says that such calls will come.
  few.is_tuned = m.hint() <= kSkinnyRows || m->high <= kLargestDeclared;
  variants.insert(larger, std::move(few));
  return variants;
}

}  // namespace

std::vector<Variant> split_by_size(const Graph& graph, const Target& target) {
  // TMA and division by reciprocals need sizes that are not 0, so calls with one get a variant.
  std::unordered_map<Expr, Expr> positive, original;
  Expr has_no_zero = 1;
  for (const Expr size : graph.signature.sizes()) {
    if (!target.is_cuda() || size->low != 0 || size->high < 2) continue;
    positive[size] = Expr::size(size->name, 1, size->high, std::max<int64_t>(size.hint(), 1));
    original[positive[size]] = size;
    has_no_zero = has_no_zero * less(0, size);
  }
  if (positive.empty()) return split_by_work_and_rows(graph, target);
  std::vector<Variant> variants = split_by_work_and_rows(*with_sizes(graph, positive), target);
  for (Variant& variant : variants) {
    variant.condition = substitute(variant.condition, [&](Expr size) {
      return original.contains(size) ? original.at(size) : size;
    });
  }
  variants.insert(variants.begin(), {1 - has_no_zero, rebuild(graph), /*is_tuned=*/false});
  return variants;
}

}  // namespace flyback::select

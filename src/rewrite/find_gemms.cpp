#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/elementwise.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// With a shorter side, or fewer multiplications, a reduction is as quick, and fuses better.
constexpr int64_t kLeastExtent = 16, kLeastWork = 1 << 22;

/// The two factors of what a sum adds up, in the shape of that.
std::optional<std::array<Value, 2>> factors_in(Value terms) {
  if (terms.is(Op::Mul)) return std::array{terms.operand(0), terms.operand(1)};
  const auto* view = terms.as<Reindex>();
  if (view != nullptr && view->extents.empty() && view->map.guard == 1) {
    auto factors = factors_in(terms.operand(0));
    if (!factors) return std::nullopt;
    for (Value& factor : *factors) factor = reindex(factor, {terms.shape(), view->map});
    return factors;
  }
  const bool widens = terms.is(Op::Cast) && is_half(terms.operand(0).dtype());
  return widens && terms.dtype() == DType::F32 ? factors_in(terms.operand(0)) : std::nullopt;
}

/// Null unless each factor is broadcast along enough of what the other varies along.
Value as_gemm(Value a, Value b) {
  const int k = a.rank() - 1;
  std::vector<int> batch, m, n;
  for (const int axis : sequence(k))
    (!varies_along(b, axis) ? m : !varies_along(a, axis) ? n : batch).push_back(axis);
  const Shape shape = a.shape();
  const auto sizes = [&](const std::vector<int>& axes) {
    return mapped(axes, [&](int axis) { return shape[axis]; });
  };
  for (const Expr extent : {element_count(sizes(m)), element_count(sizes(n)), shape[k]}) {
    if (extent.hint() < kLeastExtent) return {};
  }
  const auto matrices = [&](Value factor, const std::vector<int>& own,
                            const std::vector<int>& other) {
    std::vector<int> order = batch;
    for (const std::vector<int>& axes : {own, other, {k}})
      order.insert(order.end(), axes.begin(), axes.end());
    for (const int axis : other) factor = slice(factor, axis, 0, 1);
    return reshape(permute(factor, order),
                   {element_count(sizes(batch)), element_count(sizes(own)), shape[k]});
  };
  const DType dtype = promote(a.dtype(), b.dtype());
  const Value product = contract(matrices(cast_under_view(a, dtype), m, n),
                                 matrices(cast_under_view(b, dtype), n, m));
  std::vector<int> order = batch, back(k);
  for (const std::vector<int>& axes : {m, n}) order.insert(order.end(), axes.begin(), axes.end());
  for (const int i : sequence(k)) back[order[i]] = i;
  return permute(reshape(product, sizes(order)), back);
}

bool is_large_sum(const Node& node) {
  const auto* how = node.as<Reduce>();
  return how != nullptr && how->combiner == Combiner::Sum && is_float(node.results[0].dtype) &&
         node.operands[0].rank() > 2 && node.operands[0].count().hint() >= kLeastWork &&
         node.operands[0].count()->low > 0;
}

}  // namespace

GraphPtr find_gemms(const Graph& graph, const Context&) {
  return replace(graph, is_large_sum, [](const Node& old, const std::vector<Value>& in) {
    const auto factors = factors_in(in[0]);
    const Value product = factors ? as_gemm((*factors)[0], (*factors)[1]) : Value();
    return product ? std::vector{cast(product, old.results[0].dtype)} : std::vector<Value>();
  });
}

}  // namespace flyback::rewrite

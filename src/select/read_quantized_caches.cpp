#include "graph/arithmetic.h"
#include "graph/elementwise.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "select/operand_layout.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

/// With more queries than this, widening the cache once costs less than widening it in each tile.
constexpr int64_t kMostWideningQueries = 128;

/// K or V as `codes * scale`. The scale may be absent.
struct Cache {
  Value codes = {}, scale = {};
};

Cache as_cache(Value value) {
  if (bytes_of(value.dtype()) == 1) return {is_copyable(value, 3) ? value : Value()};
  if (const auto in = operands_of(value, Op::Cast); !in.empty() && is_float(value.dtype()))
    return as_cache(in[0]);
  const std::vector<Value> factors = operands_of(value, Op::Mul);
  for (size_t i = 0; i < factors.size() && is_float(value.dtype()); ++i) {
    if (varies_along(factors[i], 3)) continue;
    const Cache inner = as_cache(factors[1 - i]);
    if (inner.codes && !inner.scale) return {inner.codes, unbroadcast(factors[i])};
  }
  return {};
}

bool may_read_quantized_cache(const Node& node, const Target& target) {
  if (node.as<Attention>() == nullptr) return false;
  const AttentionOperands<Value> in = node.as<Attention>()->named(node.operands);
  return is_half(in.q.dtype()) && in.q.size(2).hint() <= kMostWideningQueries && target.is_cuda() &&
         under_view(in.k).as<Map>() != nullptr && under_view(in.v).as<Map>() != nullptr;
}

}  // namespace

GraphPtr read_quantized_caches(const Graph& graph, const Context& context) {
  const auto matches = [&](const Node& node) {
    return may_read_quantized_cache(node, context.target);
  };
  return replace(graph, matches, [&](const Node& old, const std::vector<Value>& operands) {
    const Attention& how = *old.as<Attention>();
    AttentionOperands<Value> in = how.named(operands);
    const Cache k = as_cache(in.k), v = as_cache(in.v);
    if (!k.codes || !v.codes) return std::vector<Value>();
    AttentionProblem problem = AttentionProblem::of(old);
    problem.kv_dtype = k.codes.dtype();
    if (v.codes.dtype() != problem.kv_dtype || (v.scale && varies_along(v.scale, 2)) ||
        !attention_refusal(problem, context.target).empty()) {
      context.remark(old,
                     "a quantized KV cache is widened on every call, since its values have a "
                     "scale for each key, or no kernel reads its dtypes or head widths");
      return std::vector<Value>();
    }

    in.k = k.codes, in.v = v.codes;
    if (k.scale) {
      const Value scores = score_leaf(in.q, in.k) * transpose(k.scale);
      in.score_mod = in.score_mod ? applied(in.score_mod, scores) : scores;
    }
    const Attended result = attention(how, in);
    return std::vector{v.scale ? cast(result.output * v.scale, in.q.dtype()) : result.output,
                       result.log_sum_exp};
  });
}

}  // namespace flyback::select

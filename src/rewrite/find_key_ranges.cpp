#include <cmath>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/formula.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// The operands of the value's last step, seen through any plain view, if that step is `op`.
std::vector<Value> operands_of(Value value, Op op) {
  if (value.is(op)) return value.node->operands;
  const auto* view = value.as<Reindex>();
  if (view == nullptr || !view->extents.empty() || view->map.guard != 1) return {};
  return mapped(operands_of(value.operand(0), op),
                [&](Value operand) { return reindex(operand, {value.shape(), view->map}); });
}

/// The mask of a bias that is `where(mask, 0, -inf)`.
Value mask_of(Value bias) {
  const std::vector<Value> in = operands_of(bias, Op::Select);
  const auto is = [&](size_t i, double number) {
    return as_real(uniform_number(in[i]).value_or(NAN)) == number;
  };
  return !in.empty() && is(1, 0) && is(2, -INFINITY) ? in[0] : Value();
}

/// A mask as `formula & data`. The second may be absent.
struct Conjunction {
  Expr formula = 1;
  Value data;

  void add(Value mask) {
    if (const std::optional<Expr> own = as_formula(mask)) {
      formula = formula * *own;
    } else if (const std::vector<Value> both = operands_of(mask, Op::And); !both.empty()) {
      add(both[0]), add(both[1]);
    } else {
      data = data ? data & mask : mask;
    }
  }
};

std::vector<Value> with_key_ranges(const Node& old, const std::vector<Value>& in) {
  const Attention& how = *old.as<Attention>();
  AttentionOperands<Value> operands = how.named(in);
  const Value mask = operands.bias ? mask_of(operands.bias) : Value();
  if (!mask) return {};
  Conjunction sees;
  sees.add(mask);

  const Expr query = axes_of(mask.shape())[2], key = axes_of(mask.shape())[3];
  const auto never_decreases = [&](Expr bound) {
    return query.is_constant() || proves_non_negative(replaced(bound, query, query + 1) - bound);
  };
  const Interval keys = interval_of(sees.formula, key, never_decreases);
  if (!keys.begin && !keys.end) return {};
  const auto tighten = [&](Value& known, const std::optional<Expr>& found, Op tighter) {
    if (!found) return;
    const Value bound = key_bound(operands.q, *found);
    known = known ? map(tighter, {known, bound}) : bound;
  };
  tighten(operands.key_begin, keys.begin, Op::Max);
  tighten(operands.key_end, keys.end, Op::Min);

  Graph& graph = mask.graph();
  Value rest = keys.rest == 1 ? Value() : iota(graph, keys.rest, DType::Bool, mask.shape());
  if (sees.data) rest = rest ? rest & sees.data : sees.data;
  operands.bias = rest ? where(rest, fill(graph, 0, operands.bias.dtype()), -INFINITY) : rest;
  const Attended result = attention(how, operands);
  return {result.output, result.log_sum_exp};
}

}  // namespace

GraphPtr find_key_ranges(const Graph& graph, const Context&) {
  const auto has_bias = [](const Node& node) {
    return node.as<Attention>() != nullptr && node.as<Attention>()->named(node.operands).bias;
  };
  return replace(graph, has_bias, with_key_ranges);
}

}  // namespace flyback::rewrite

// Starts at a GEMM, and follows one operand down through a softmax and any elementwise steps to
// another GEMM. Each value on the way is viewed at the positions of the first, so reshapes and
// transposes between the steps make no difference.
#include <cmath>
#include <unordered_set>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/elementwise.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// How many elementwise steps may lie between the first GEMM and the softmax, and after it.
constexpr int kMostScoreSteps = 32, kMostSoftmaxSteps = 6;
/// Other heads have no fused kernel, and would gain nothing. A few queries may have wider ones.
constexpr int64_t kHeadGrain = 8, kWidestHead = 256, kFewQueries = 256, kWidestHeadOfFew = 576;
/// How many logits of a softmax may belong to no key.
constexpr int64_t kMostSinks = 8;

constexpr int kQueryAxis = 2, kKeyAxis = 3;

bool is_plain_gemm(const Node& node) {
  if (node.as<Contraction>() == nullptr || node.operands.size() != 2) return false;
  const DType dtype = node.operands[0].dtype();
  return node.operands[1].dtype() == dtype && (is_half(dtype) || dtype == DType::F32);
}

bool is_head_width(Expr width, Expr queries) {
  return width.is_constant() && width->value % kHeadGrain == 0 &&
         width->value <= (queries.hint() <= kFewQueries ? kWidestHeadOfFew : kWidestHead);
}

/// Whether an exponential is among its last few steps.
bool follows_exp(Value value, int steps = kMostSoftmaxSteps) {
  value = under_view(value);
  if (value.as<Map>() == nullptr || steps == 0) return false;
  return value.is(Op::Exp) || std::ranges::any_of(value.node->operands, [&](Value operand) {
           return follows_exp(operand, steps - 1);
         });
}

/// Without its last casts between half precision and float32.
Value uncast(Value value) {
  const std::vector<Value> in = operands_of(value, Op::Cast);
  const auto is_plain = [](Value x) { return is_half(x.dtype()) || x.dtype() == DType::F32; };
  return !in.empty() && is_plain(value) && is_plain(in[0]) ? uncast(in[0]) : value;
}

/// If the value is a reduction, the row that each of its positions reduces, along one more axis.
Value rows_behind(Value value, Combiner combiner) {
  value = uncast(value);
  const Value reduced = under_view(value);
  const auto* how = reduced.as<Reduce>();
  if (how == nullptr || reduced.result != 0 ||
      (how->combiner == Combiner::ArgMax ? Combiner::Max : how->combiner) != combiner)
    return {};
  Shape shape = value.shape();
  shape.push_back(reduced.operand(0).size(-1));
  Indices at = indices_under_view(value);
  at.push_back(axes_of(shape).back());
  return uncast(reindex(reduced.operand(0), {shape, {at}}));
}

/// The same for a reduction that is broadcast along its last axis, which the row then replaces.
Value broadcast_rows_behind(Value value, Combiner combiner) {
  if (varies_along(value, value.rank() - 1)) return {};
  return rows_behind(select(value, -1, 0), combiner);
}

struct Quotient {
  Value dividend, divisor;
};

/// `a / b` or `a * (1 / b)`.
std::optional<Quotient> as_quotient(Value value) {
  if (const auto in = operands_of(value, Op::Div); !in.empty()) return {{uncast(in[0]), in[1]}};
  const std::vector<Value> factors = operands_of(value, Op::Mul);
  for (size_t i = 0; i < factors.size(); ++i) {
    const std::vector<Value> in = operands_of(uncast(factors[i]), Op::Div);
    if (!in.empty() && is_filled_with(in[0], 1)) return {{uncast(factors[1 - i]), in[1]}};
  }
  return std::nullopt;
}

/// Without the row maxima that were subtracted from it, which a softmax ignores.
Value unshifted(Value logits) {
  logits = uncast(logits);
  const std::vector<Value> in = operands_of(logits, Op::Sub);
  const bool is_shift = !in.empty() && broadcast_rows_behind(in[1], Combiner::Max) == uncast(in[0]);
  return is_shift ? unshifted(in[0]) : logits;
}

struct Softmax {
  /// [batch, M, keys and sinks]. The sinks, which meet no value, come first or last.
  Value exponentials;
  Expr first_key = 0;
  bool empty_gives_nan = true;

  Value logits() const { return unshifted(operands_of(exponentials, Op::Exp)[0]); }
};

/// The softmax that `weights` is, or is a slice of.
std::optional<Softmax> as_softmax(Value weights) {
  weights = uncast(weights);
  if (const auto in = operands_of(weights, Op::Select); !in.empty()) {  // PyTorch's safe softmax.
    std::optional<Softmax> inner = as_softmax(in[2]);
    const std::vector<Value> compared = operands_of(in[0], Op::Equal);
    if (!inner || !is_filled_with(in[1], 0) || compared.empty() ||
        !is_filled_with(compared[1], -INFINITY) ||
        broadcast_rows_behind(compared[0], Combiner::Max) != inner->logits())
      return std::nullopt;
    inner->empty_gives_nan = false;
    return inner;
  }
  const std::optional<Quotient> quotient = as_quotient(weights);
  const Value all = quotient ? broadcast_rows_behind(quotient->divisor, Combiner::Sum) : Value();
  if (!all || !under_view(all).is(Op::Exp)) return std::nullopt;
  const Expr keys = weights.size(2), sinks = all.size(2) - keys;
  if (!sinks.is_constant() || sinks->value < 0 || sinks->value > kMostSinks) return std::nullopt;
  for (const Expr first_key : {Expr(0), sinks}) {
    if (slice(all, 2, first_key, keys) == quotient->dividend) return {{all, first_key}};
  }
  return std::nullopt;
}

/// The [batch, heads, queries] that a GEMM's batches and rows stand for, judged by the shape in
/// which the model took the softmax. Any split would be right, but this one keeps indices simple.
Shape heads_of(Value exponentials) {
  const Shape& own = under_view(exponentials).shape();
  const Indices at = indices_under_view(exponentials);
  const Expr batches = exponentials.size(0), rows = exponentials.size(1);
  Expr queries = rows;
  for (const int axis : sequence(own.size())) {
    if (at[axis].uses(symbolic::index_bit(1)) && divides(own[axis], rows)) queries = own[axis];
  }
  const Expr outer = own.size() > 3 && divides(own[0], batches) ? own[0] : 1;
  return {outer, batches / outer * (rows / queries), queries};
}

/// Where a concatenation is viewed within one of its parts, that part.
Value within_part(Value value) {
  const std::vector<Value> in = operands_of(value, Op::Select);
  const std::optional<Number> side = in.empty() ? std::nullopt : uniform_number(in[0]);
  return side ? within_part(uncast(in[as_real(*side) != 0 ? 1 : 2])) : value;
}

/// Logits [batch, heads, queries, keys] as a function of one product of queries and keys.
class ScoreFunction {
 public:
  explicit ScoreFunction(Value logits) {
    score_mod = rewritten(logits, kMostScoreSteps);
    if (!score_mod || !keeps_rounding_) return;
    done_.clear();
    score_mod = rewritten(logits, kMostScoreSteps);
  }

  Value score_mod;  ///< Null if there is no such product.
  Value product, q, k;

 private:
  /// Null if it does not depend on the product.
  Value rewritten(Value value, int steps) {
    if (!done_.contains(value.node)) done_[value.node] = rewritten_anew(value, steps);
    return done_[value.node];
  }

  Value rewritten_anew(Value value, int steps) {
    const Value source = under_view(value);
    if (is_plain_gemm(*source.node))
      return value == product || (!product && take_product(value)) ? score_leaf(q, k) : Value();
    if (steps == 0 || source.as<Map>() == nullptr || !varies_along(value, kKeyAxis)) return {};
    if (const Value part = within_part(value); part != value) return rewritten(part, steps - 1);

    const Op op = source.as<Map>()->op;
    std::vector<Value> operands = operands_of(value, op);
    for (Value& operand : operands) {
      if (const Value own = rewritten(operand, steps - 1)) operand = own;
    }
    if (std::ranges::none_of(operands, [](Value x) { return x.node->uses_score; })) return {};
    keeps_rounding_ = keeps_rounding_ || shows_rounding(op, value.dtype(), operands);
    const DType dtype = !keeps_rounding_ && is_half(value.dtype()) ? DType::F32 : value.dtype();
    if (op == Op::Cast && !keeps_rounding_) return cast(operands[0], dtype);
    return value.graph().add(Map{op}, operands, {{dtype, value.shape()}});
  }

  /// Whether scores that stay in float32 would change the step's result by more than a rounding.
  static bool shows_rounding(Op op, DType dtype, const std::vector<Value>& operands) {
    if (!is_half(dtype) && dtype != DType::F32) return true;
    if (op == Op::Add && dtype == DType::F16) {  // Its `finfo.min` absorbs a score only in float16.
      return std::ranges::any_of(operands, [](Value x) {
        return !x.node->uses_score && !varies_along(x, 1) && varies_along(x, kKeyAxis);
      });
    }
    return traits(op).exact && !contains(std::array{Op::Cast, Op::Select, Op::Min, Op::Max}, op);
  }

  /// Takes a view of a GEMM if one operand follows only the queries, and the other only the keys.
  bool take_product(Value view) {
    const Value gemm = under_view(view);
    const Indices at = indices_under_view(view);
    const auto uses = [&](int index, int axis) {
      return at[index].uses(symbolic::index_bit(axis));
    };
    const int by_key = uses(2, kKeyAxis) ? 2 : 1, by_query = 3 - by_key;
    const Expr width = gemm.operand(0).size(2);
    if (!uses(by_key, kKeyAxis) || uses(by_key, kQueryAxis) || uses(by_query, kKeyAxis) ||
        uses(0, kQueryAxis) || uses(0, kKeyAxis) || !is_head_width(width, view.size(kQueryAxis)) ||
        (view.size(kQueryAxis) != 1 && !uses(by_query, kQueryAxis)))
      return false;
    const auto lines = [&](int index, Expr count) {
      return reindex(gemm.operand(index - 1), {view.size(0), view.size(1), count, width},
                     [&](const Indices& own) {
                       return Indices{
                           at[0], at_indices(at[index], {own[0], own[1], own[2], own[2]}), own[3]};
                     });
    };
    product = view;
    q = lines(by_query, view.size(kQueryAxis));
    k = lines(by_key, view.size(kKeyAxis));
    return true;
  }

  std::unordered_map<const Node*, Value> done_;
  bool keeps_rounding_ = false;
};

/// The value in a narrower dtype, if it was only widened from that.
Value as_exactly(Value value, DType dtype) {
  if (value.dtype() == dtype) return value;
  const std::vector<Value> in = operands_of(value, Op::Cast);
  return !in.empty() && value.dtype() == DType::F32 && in[0].dtype() == dtype ? in[0] : Value();
}

struct Recognised {
  Value output;   ///< What the GEMM gave.
  Value product;  ///< The GEMM of queries and keys.
};

/// `values` is [batch, value width, keys].
std::optional<Recognised> attend(const Softmax& softmax, Value values, bool tf32) {
  const Expr keys = values.size(2), width = values.size(1);
  const Expr sink_count = softmax.exponentials.size(2) - keys;
  const Shape heads = heads_of(softmax.exponentials);
  if (!is_head_width(width, heads[2])) return std::nullopt;
  const Value all = softmax.logits();
  const auto logits = [&](Expr first, Expr count) {
    return within_part(reshape(slice(all, 2, first, count), {heads[0], heads[1], heads[2], count}));
  };
  const ScoreFunction scores(logits(softmax.first_key, keys));
  if (!scores.score_mod || widened(scores.score_mod.dtype()) != DType::F32) return std::nullopt;

  const Expr sharing_values = all.size(1) / heads[2];
  const AttentionOperands<Value> operands = {
      .q = as_exactly(scores.q, values.dtype()),
      .k = as_exactly(scores.k, values.dtype()),
      .v = reindex(values, {heads[0], heads[1], keys, width},
                   [&](const Indices& at) {
                     return Indices{(at[0] * heads[1] + at[1]) / sharing_values, at[3], at[2]};
                   }),
      .score_mod = cast(scores.score_mod, DType::F32)};
  if (!operands.q || !operands.k) return std::nullopt;
  const Value product = under_view(scores.product);
  const Attended attended =
      attention({.scale = 1,
                 .empty_gives_nan = softmax.empty_gives_nan && sink_count == 0,
                 .tf32 = tf32 && product.as<Contraction>()->tf32},
                operands);

  Value output = widen(attended.output);
  if (sink_count != 0) {
    const Value sinks = widen(logits(softmax.first_key == 0 ? keys : 0, sink_count));
    const Value log_sum_exp = unsqueeze(attended.log_sum_exp, 3);
    Value total = fill(values.graph(), 1, DType::F32);
    for (const int i : sequence(sink_count->value))
      total = total + exp(expand(slice(sinks, 3, i, 1), output.shape()) - log_sum_exp);
    output = output / total;
  }
  return {{reshape(output, {all.size(0), all.size(1), width}), product}};
}

/// `softmax(...) @ v`, or its transpose.
std::optional<Recognised> from_gemm(const Contraction& how, const std::vector<Value>& in) {
  for (const int side : {0, 1}) {
    const std::optional<Softmax> softmax = as_softmax(in[side]);
    auto found = softmax ? attend(*softmax, in[1 - side], how.tf32) : std::nullopt;
    if (found && side == 1) found->output = transpose(found->output);
    if (found) return found;
  }
  return std::nullopt;
}

/// `(exp(...) @ v) / sum(exp(...))`.
std::optional<Recognised> from_quotient(Value value) {
  const std::optional<Quotient> quotient = as_quotient(value);
  const Value gemm = quotient ? under_view(quotient->dividend) : Value();
  if (!gemm || !is_plain_gemm(*gemm.node)) return std::nullopt;
  const Value weights = uncast(gemm.operand(0));
  const Value summed = rows_behind(quotient->divisor, Combiner::Sum);
  if (!summed || !under_view(weights).is(Op::Exp) || summed.size(-1) != weights.size(2))
    return std::nullopt;
  const Indices at = indices_under_view(quotient->dividend);
  if (summed !=
      reindex(weights, {summed.shape(), {{at[0], at[1], axes_of(summed.shape()).back()}}}))
    return std::nullopt;
  auto found = attend({weights}, gemm.operand(1), gemm.as<Contraction>()->tf32);
  if (found) found->output = cast(reindex(found->output, {value.shape(), {at}}), value.dtype());
  return found;
}

bool may_end_attention(const Node& node) {
  if (is_plain_gemm(node)) return follows_exp(node.operands[0]) || follows_exp(node.operands[1]);
  const Value result{&node};
  if (!result.is(Op::Div) && !result.is(Op::Mul)) return false;
  Value dividend = under_view(result.operand(0));
  while (dividend.is(Op::Cast)) dividend = under_view(dividend.operand(0));
  return is_plain_gemm(*dividend.node) && follows_exp(dividend.operand(0));
}

}  // namespace

GraphPtr recognise_attention(const Graph& graph, const Context& context) {
  std::unordered_set<const Node*> left;
  std::vector<std::pair<const Node*, Value>> products;
  const auto matches = [&](const Node& node) {
    return may_end_attention(node) && !left.contains(&node);
  };
  const Rule rule = [&](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
    const auto found = is_plain_gemm(old) ? from_gemm(*old.as<Contraction>(), in)
                                          : from_quotient(copy_node(old, in, in[0].graph())[0]);
    if (!found) return {};
    products.emplace_back(&old, found->product);
    return {found->output};
  };
  GraphPtr result = replace(graph, matches, rule);
  if (products.empty()) return nullptr;

  // Scores that are stored anyway are better not computed twice.
  const std::vector<int> uses = count_uses(*result);
  for (const auto& [node, product] : products) {
    if (uses[product.node->id] == 0) continue;
    left.insert(node);
    context.remark(*node, "attention writes its scores to memory, since something else reads them");
  }
  return left.empty() ? std::move(result) : replace(graph, matches, rule);
}

}  // namespace flyback::rewrite

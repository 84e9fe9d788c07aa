#include "import/flex_attention.h"

#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/util.h"
#include "graph/products.h"
#include "graph/reducing.h"

namespace flyback::import {

using namespace graph;

namespace {

/// Batch, head, query and key.
constexpr int kScoreAxes = 4;

/// The positions of the operator's arguments.
enum : uint8_t { kQuery, kKey, kValue, kScale = 5, kScoreModTensors = 7, kMaskModTensors };

/// What `torch.vmap` does: repeats the nodes that follow from some placeholders, with the axes of
/// the scores in front of their own. An axis that a node does not depend on has size 1.
class Vectorizer {
 public:
  /// A 0-d value that stands for each element of `whole`. PyTorch traces a score in the queries'
  /// dtype but computes it in float32, so what follows from a score is widened.
  Value placeholder_for(Value whole, DType traced) {
    const Value placeholder = whole.graph().add(Empty{}, {}, {{traced, {}}});
    done_[placeholder.node] = whole.node->uses_score ? whole : cast(whole, traced);
    return placeholder;
  }

  void add(const Node& node) {
    std::vector<Value> outer;
    for (const Value operand : node.operands) {
      if (depends(operand))
        outer.push_back(fill(*node.graph, 0, DType::Bool, leading(of(operand).shape())));
    }
    if (outer.empty()) return;
    if (node.has_effect()) unsupported("a check or a host read in its functions is not supported");
    done_[&node] = vectorized(node, broadcast_shape(outer));
  }

  Value of(Value value) const {
    if (depends(value)) return {done_.at(value.node).node, value.result};
    return expand(value, joined(Shape(kScoreAxes, 1), value.shape()));
  }

 private:
  bool depends(Value value) const { return done_.contains(value.node); }
  static Shape leading(const Shape& all) { return {all.begin(), all.begin() + kScoreAxes}; }
  static Shape joined(Shape outer, const Shape& own) {
    outer.insert(outer.end(), own.begin(), own.end());
    return outer;
  }

  Value vectorized(const Node& node, const Shape& outer) const {
    std::vector<Value> in = mapped(node.operands, [&](Value operand) {
      return expand(of(operand), joined(outer, operand.shape()));
    });
    const bool is_wide = std::ranges::any_of(in, [](Value v) { return v.node->uses_score; });
    if (is_wide) in = mapped(in, [](Value operand) { return widen(operand); });
    const std::vector<Type> results = mapped(node.results, [&](const Type& type) {
      return Type{is_wide ? widened(type.dtype) : type.dtype, joined(outer, type.shape)};
    });
    if (node.as<Map>() != nullptr || node.as<Reduce>() != nullptr)
      return node.graph->add(node.primitive, in, results);
    const auto* view = node.as<Reindex>();
    if (view == nullptr) unsupported("its functions may only compute, index and reduce");
    const Indices axes = axes_of(results[0].shape), own(axes.begin() + kScoreAxes, axes.end());
    const auto moved = [&](Expr index) { return at_indices(index, own); };
    const IndexMap map{joined(leading(axes), mapped(view->map.indices, moved)),
                       moved(view->map.guard)};
    return reindex(in[0], {results[0].shape, map}, {in.begin() + 1, in.end()}, view->extents,
                   view->clamps);
  }

  std::unordered_map<const Node*, Value> done_;
};

/// The function's result for each score. It takes `arguments`, the four indices and `captured`.
Value for_each_score(const Subgraph& function, std::vector<Value> arguments,
                     const Argument& captured, const Value score) {
  Graph& graph = score.graph();
  for (const int axis : sequence(kScoreAxes)) {
    const Shape shape = with_size(Shape(kScoreAxes, 1), axis, score.size(axis));
    arguments.push_back(iota(graph, axes_of(shape)[axis], DType::I64, shape));
  }
  Vectorizer vectorizer;
  Arguments given;
  for (const Value whole : arguments) {
    const auto* layout = std::get_if<Layout>(&function.inputs.at(given.size()));
    if (layout == nullptr || !layout->spec.shape.empty())
      fail("its functions must take 0-d tensors");
    given.emplace_back(Tensor(vectorizer.placeholder_for(whole, layout->spec.dtype), *layout));
  }
  if (const auto* more = captured.as<Arguments>())
    std::ranges::copy(*more, std::back_inserter(given));

  const size_t first = graph.nodes().size();
  const Arguments results = function.run(given);
  if (results.size() != 1 || results[0].as<Tensor>() == nullptr)
    unsupported("its functions must return one tensor");
  const Value result = reshape(results[0].as<Tensor>()->read(), {});
  for (size_t id = first, end = graph.nodes().size(); id < end; ++id)
    vectorizer.add(graph.nodes()[id]);
  return expand(vectorizer.of(result), score.shape());
}

}  // namespace

void flex_attention(Call& call, const Subgraph& score_mod, const Subgraph& mask_mod) {
  const Shape shape = call.shape();
  const auto per_head = [&](size_t position) {
    const Value x = cast(call.tensor_at(position), call.dtype());
    if (x.rank() != kScoreAxes || shape.size() != kScoreAxes) fail("its operands must be 4-d");
    return reindex(x, {shape[0], shape[1], x.size(2), x.size(3)}, [&](const Indices& at) {
      return Indices{x.size(0) == 1 ? 0 : at[0], at[1] / (shape[1] / x.size(1)), at[2], at[3]};
    });
  };
  AttentionOperands<Value> in = {per_head(kQuery), per_head(kKey), per_head(kValue)};
  in.v = call.context.values_for(in.k, in.v);
  const Value score = score_leaf(in.q, in.k);
  const auto optional = [&](size_t position) {
    return position < call.argument_count() ? call.at(position) : Argument();
  };
  const Value scaled = score * call.operand(call.at(kScale), score.dtype());
  const Value modified =
      cast(for_each_score(score_mod, {scaled}, optional(kScoreModTensors), score), score.dtype());
  const Value visible =
      cast(for_each_score(mask_mod, {}, optional(kMaskModTensors), score), DType::Bool);
  in.score_mod = where(visible, modified, -INFINITY);

  // PyTorch's own kernels give the last two in units of log 2.
  const Attention how{.scale = 1, .tf32 = call.context.tf32_products};
  const Attended result = attention(how, in);
  call.give(result.output);
  call.give(result.log_sum_exp * std::numbers::log2e);
  call.give(select(reduce(attention_scores(how, in), Combiner::Max), 3, 0) * std::numbers::log2e);
}

}  // namespace flyback::import

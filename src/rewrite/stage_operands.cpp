#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/passes.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

/// Up to this many tiles share an operand before computing it in each costs more than storing it.
constexpr int kRowsWorthStoring = 256;

/// An operand as a view of the value that holds its elements.
struct Viewed {
  Value source;
  IndexMap map;
};

Viewed viewed(Value operand) {
  const auto* view = operand.as<Reindex>();
  if (view != nullptr && view->extents.empty()) return {operand.operand(0), view->map};
  return {operand, {axes_of(operand.shape())}};
}

/// Whether a kernel can copy it from a parameter in whole vectors along `axis`.
bool is_copyable(Value operand, int axis) {
  const auto [source, map] = viewed(operand);
  const Shape& strides =
      source.graph().signature.parameters[source.as<Input>()->parameter].spec.strides;
  const Runs runs(axes_of(operand.shape())[axis], kVectorBytes / bytes_of(operand.dtype()));
  return runs.is_vector(offset_of(map.indices, strides)) && runs.is_uniform(map.guard);
}

/// Whether it is int8 weights as half-precision numbers, which the products of sm_90 make
/// themselves.
bool is_widened_in_registers(Value operand) {
  const auto [source, map] = viewed(operand);
  if (!is_half(source.dtype()) || !source.is(Op::Cast) || source.operand(0).dtype() != DType::I8)
    return false;
  const Value codes = reindex(source.operand(0), {operand.shape(), map});
  return viewed(codes).source.as<Input>() != nullptr && viewed(codes).map.guard == 1 &&
         is_copyable(codes, codes.rank() - 1);
}

/// Whether it is whole matrices that indices pick from a parameter, such as experts' weights, with
/// their elements side by side along its last axis.
bool is_picked_whole(Value operand) {
  const auto [source, outer] = viewed(operand);
  const auto* picks = source.as<Reindex>();
  const auto* input = picks != nullptr ? source.operand(0).as<Input>() : nullptr;
  if (input == nullptr || picks->extents.size() != 1 || outer.guard != 1) return false;
  const Indices axes = axes_of(operand.shape());
  const auto in_operand = [&](Expr index) { return at_indices(index, outer.indices); };
  const Shape& strides = source.graph().signature.parameters[input->parameter].spec.strides;
  return !(in_operand(offset_of(picks->map.indices, strides)) - axes[2]).uses(axes[2]->indices) &&
         std::ranges::none_of(viewed(source.operand(1)).map.indices, [&](Expr index) {
           return in_operand(index).uses(axes[1]->indices | axes[2]->indices);
         });
}

/// Whether its elements are weights, widened or decoded on the way.
bool is_cheap_to_repeat(Value value, int budget = 8) {
  if (value.is_constant() || value.as<Input>() != nullptr || value.as<Fill>() != nullptr)
    return true;
  if (budget == 0 || (value.as<Map>() == nullptr && value.as<Reindex>() == nullptr)) return false;
  return std::ranges::all_of(value.node->operands,
                             [&](Value from) { return is_cheap_to_repeat(from, budget - 1); });
}

class Stager {
 public:
  explicit Stager(const Target& target) : target_(target) {}

  /// `readers` is how many rows of the other operand meet each of this one's.
  Value operator()(Value operand, Expr readers, bool may_be_transposed) const {
    const auto [source, map] = viewed(operand);
    const int last = operand.rank() - 1;
    const bool is_shared = readers.hint() > kRowsWorthStoring;
    if (source.as<Input>() != nullptr) {
      if (is_copyable(operand, last)) return operand;
      if (operand.is_constant()) return stage(operand, last, true);
      const bool is_fine =
          !target_.is_cuda() || !is_shared || operand.count().hint() > 2 * source.count().hint() ||
          (may_be_transposed && bytes_of(operand.dtype()) == 2 && is_copyable(operand, last - 1));
      return is_fine ? operand : stage(operand, last, true);
    }
    if (source.as<Map>() == nullptr && source.as<Reindex>() == nullptr) return operand;
    if (may_be_transposed && (!is_shared || !target_.is_cuda()) && is_decoded_weight(source))
      return operand;
    if (may_be_transposed && target_.chip().has.wgmma && is_widened_in_registers(operand))
      return operand;
    if (source.count().hint() > 4 * operand.count().hint()) return stage(operand, last, true);

    // The source's axis that runs along the operand's last becomes contiguous.
    const Runs runs(axes_of(operand.shape())[last], 2);
    for (int axis = source.rank() - 1; axis >= 0; --axis) {
      if (!runs.split(map.indices[axis]).uses(symbolic::index_bit(Runs::kLane))) continue;
      const bool padded = target_.is_cuda() && map.indices[axis] == runs.whole;
      return reindex(stage(source, axis, padded), {operand.shape(), map});
    }
    return reindex(stage(source), {operand.shape(), map});
  }

 private:
  /// Whether it comes cheaply from parameters, at least one of them integers or float8.
  static bool is_decoded_weight(Value value) {
    return is_cheap_to_repeat(value) && has_codes(value, 8);
  }

  static bool has_codes(Value value, int budget) {
    if (value.as<Input>() != nullptr || value.as<Stage>() != nullptr) {
      return (!is_float(value.dtype()) || is_float8(value.dtype())) && value.rank() > 1;
    }
    return budget > 0 && std::ranges::any_of(value.node->operands, [&](Value from) {
             return has_codes(from, budget - 1);
           });
  }

  Target target_;
};

}  // namespace

GraphPtr stage_operands(const Graph& graph, const Context& context) {
  const Stager staged(context.target);
  return rebuild(graph, [&](const Node& old, std::vector<Value> in) -> std::vector<Value> {
    if (std::holds_alternative<Contraction>(old.primitive)) {
      const Expr rows = in[0].size(1);
      in[0] = staged(in[0], in[1].size(1),
                     in[0].as<Reindex>() != nullptr && viewed(in[0]).source.as<Input>() != nullptr);
      if (!is_picked_whole(in[1])) in[1] = staged(in[1], rows, true);
    } else if (std::holds_alternative<Attention>(old.primitive)) {
      for (size_t i = 0; i < 3; ++i) in[i] = staged(in[i], i == 0 ? 1 : in[0].size(2), false);
    } else {
      return {};
    }
    return copy_node(old, in, in[0].graph());
  });
}

}  // namespace flyback::rewrite

#include "select/operand_layout.h"

#include "base/util.h"
#include "graph/indexing.h"

namespace flyback::select {

using namespace graph;

namespace {

/// How many nodes `contiguous_axis` looks at.
constexpr int kMostTraced = 256;

std::optional<int> first_axis(Value value, const std::function<bool(int)>& is_contiguous) {
  for (int axis = value.rank() - 1; axis >= 0; --axis) {
    if (value.size(axis) != 1 && is_contiguous(axis)) return axis;
  }
  return std::nullopt;
}

std::optional<int> trace_contiguous_axis(Value value, int& budget) {
  if (--budget < 0) return std::nullopt;
  if (const auto* input = value.as<Input>()) {
    const Shape& strides = value.graph().signature.parameters[input->parameter].spec.strides;
    return first_axis(value, [&](int axis) { return strides[axis] == 1; });
  }
  if (const auto* staged = value.as<Stage>()) return staged->axis;
  if (value.node->is_heavy()) return first_axis(value, [](int) { return true; });
  if (const auto* view = value.as<Reindex>()) {
    const Indices axes = axes_of(value.shape());
    uint64_t used = 0;
    for (const Expr index : view->map.indices) used |= index->indices;
    const auto repeats = [&](int axis) { return !axes[axis].uses(used); };
    if (view->extents.empty() && first_axis(value, repeats)) return std::nullopt;
    const std::optional<int> source = trace_contiguous_axis(value.operand(0), budget);
    if (!source) return std::nullopt;
    const Expr index = view->map.indices[*source];
    return first_axis(
        value, [&](int axis) { return replaced(index, axes[axis], 1).hint() == index.hint() + 1; });
  }
  for (const Value operand : value.node->operands) {
    const std::optional<int> axis = trace_contiguous_axis(operand, budget);
    if (axis && *axis < value.rank()) return axis;
  }
  return std::nullopt;
}

}  // namespace

std::optional<int> contiguous_axis(Value value) {
  int budget = kMostTraced;
  return trace_contiguous_axis(value, budget);
}

Viewed viewed(Value operand) {
  const auto* view = operand.as<Reindex>();
  if (view != nullptr && view->extents.empty()) return {operand.operand(0), view->map};
  return {operand, {axes_of(operand.shape())}};
}

std::optional<Address> address_of(Value operand) {
  auto [source, map] = viewed(operand);
  Address address;
  if (const auto* gather = source.as<Reindex>()) {
    const auto in_operand = [outer = map.indices](Expr index) { return at_indices(index, outer); };
    for (const Value index : std::span(source.node->operands).subspan(1)) {
      const IndexMap picked = viewed(index).map;
      address.indirect_axes |= in_operand(picked.guard)->indices;
      for (const Expr at : picked.indices) address.indirect_axes |= in_operand(at)->indices;
    }
    address.is_indirect = true;
    map = {mapped(gather->map.indices, in_operand), map.guard * in_operand(gather->map.guard)};
    source = source.operand(0);
  }
  while (source.as<Scatter>() != nullptr) source = source.operand(0);
  const auto* input = source.as<Input>();
  const auto* staged = address.is_indirect && source.is_constant() ? source.as<Stage>() : nullptr;
  if (input == nullptr && staged == nullptr) return std::nullopt;
  address.offset = offset_of(
      map.indices, staged != nullptr
                       ? staged->strides(source.type())
                       : source.graph().signature.parameters[input->parameter].spec.strides);
  address.guard = map.guard;
  return address;
}

bool is_looked_up(Value operand) { return viewed(operand).source.as<Reindex>() != nullptr; }

bool has_keys_for_each(const AttentionOperands<Value>& attention, Expr rows) {
  constexpr int64_t kLeastKeysOfRow = 16;
  return attention.key_begin && is_looked_up(attention.k) &&
         attention.k.size(2).hint() >= kLeastKeysOfRow * rows.hint();
}

bool is_copyable(Value operand, int axis) {
  const std::optional<Address> address = address_of(operand);
  const Expr along = axes_of(operand.shape())[axis];
  const Runs vectors(along, kVectorBytes / bytes_of(operand.dtype()));
  return address && (address->indirect_axes & along->indices) == 0 &&
         vectors.is_vector(address->offset) && vectors.is_uniform(address->guard);
}

bool stays_transposed(Value operand) {
  if (operand.is_constant()) return false;
  const Runs pairs(axes_of(operand.shape()).back(), 2);
  if (const std::optional<Address> address = address_of(operand))
    return !pairs.is_vector(address->offset);
  const auto [source, map] = viewed(operand);
  const bool is_staged = source.as<Map>() != nullptr || source.as<Reindex>() != nullptr;
  return !is_staged && !pairs.is_vector(offset_of(map.indices, contiguous_strides(source.shape())));
}

bool is_widened_in_registers(Value b, const Target& target) {
  const auto [source, map] = viewed(b);
  if (!target.chip().has.wgmma || !is_half(source.dtype()) || !source.is(Op::Cast) ||
      source.operand(0).dtype() != DType::I8)
    return false;
  const Value codes = reindex(source.operand(0), {b.shape(), map});
  const std::optional<Address> address = address_of(codes);
  return address && address->guard == 1 && is_copyable(codes, 2) &&
         (address->indirect_axes & axes_of(b.shape())[1]->indices) == 0;
}

}  // namespace flyback::select

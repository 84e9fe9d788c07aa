// Where the elements of a heavy primitive's operand lie, as far as the graph tells.
#pragma once

#include "base/target.h"
#include "graph/graph.h"

namespace flyback::select {

/// In bytes. TMA takes long rows in pieces of this size, and is far slower on misaligned ones.
inline constexpr int kTmaRowAlignment = 64;

/// An operand as a plain view of the value that holds its elements.
struct Viewed {
  graph::Value source;
  graph::IndexMap map;
};
Viewed viewed(graph::Value operand);

/// The address of an operand that is a view, or a gather, of a parameter, or a gather of a packed
/// weight.
struct Address {
  Expr offset, guard;  ///< Of the operand's axes, and of the gather's lookups.
  /// The `index_bit` of each axis along which a looked-up index changes.
  uint64_t indirect_axes = 0;
  bool is_indirect = false;
};
/// A parameter that was partly overwritten, as a KV cache is, still counts.
std::optional<Address> address_of(graph::Value operand);

/// Whether it is a gather, or a view of one.
bool is_looked_up(graph::Value operand);
/// Whether its keys are looked up, and so many that `rows` queries with ranges of their own are
/// unlikely to share them: a batch of requests, packed along the sequence.
bool has_keys_for_each(const graph::AttentionOperands<graph::Value>& attention, Expr rows);
/// Whether it has an address from which a kernel can copy aligned vectors along `axis`.
bool is_copyable(graph::Value operand, int axis);
/// Whether its last axis is not the contiguous one, and staging will not make it so.
bool stays_transposed(graph::Value operand);
/// The axis along which a value is likely to be contiguous. An elementwise result takes the layout
/// of its first operand that is not a broadcast.
std::optional<int> contiguous_axis(graph::Value value);
/// Whether a B is int8 parameters cast to half precision, which Hopper's GEMM widens by itself.
bool is_widened_in_registers(graph::Value b, const Target& target);

}  // namespace flyback::select

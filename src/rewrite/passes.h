// Algebra on the graph. Each pass is one file, and knows nothing of any model. It returns a new
// graph, or null if it has nothing to change.
#pragma once

#include <functional>
#include <span>

#include "base/target.h"
#include "graph/graph.h"

namespace flyback::rewrite {

/// What is known of the numbers in a tensor.
struct ValueRange {
  double low, high;
  bool whole;  ///< All are whole numbers.
};

/// A gain that a pass had to forgo, for `flyback explain` to point out.
struct Remark {
  OriginRef origin;
  std::string message;
};

struct Context {
  Target target;
  /// Looks at a frozen weight. The program is then only right for weights within that range.
  std::function<ValueRange(const Parameter&)> range_of;
  std::vector<Remark>* remarks = nullptr;
};

/// Products of up to this many rows are limited by reading their weights, and have their own
/// kernel.
inline constexpr int kSkinnyRows = 16;

/// Computes only the part of each value that something reads.
graph::GraphPtr narrow(const graph::Graph& graph, const Context& context);
/// Spells sorting with reductions, gathers and scatters over integer keys.
graph::GraphPtr expand_sorts(const graph::Graph& graph, const Context& context);
/// Spells out the attention that the target has no kernel for, and products too thin to tile.
graph::GraphPtr expand_heavy(const graph::Graph& graph, const Context& context);
/// Turns the float8 operands that the target cannot multiply into bfloat16, which holds them
/// exactly.
graph::GraphPtr widen_float8(const graph::Graph& graph, const Context& context);
/// Makes the few queries of heads that share their keys the rows of one head, which reads them
/// once.
graph::GraphPtr share_keys(const graph::Graph& graph, const Context& context);
/// Splits long reductions and scans in two levels, so that many processors share them.
graph::GraphPtr split_long_rows(const graph::Graph& graph, const Context& context);
/// Finds dequantized weights, packs frozen ones in the fewest bits, and lets products decode them.
/// Few rows that are dequantized too stay codes.
graph::GraphPtr decode_weights(const graph::Graph& graph, const Context& context);
/// Fixes the rounding points: a value between two arithmetic steps stays wide if it has no other
/// use.
graph::GraphPtr keep_wide(const graph::Graph& graph, const Context& context);
/// Puts the operands of heavy primitives in memory, in layouts that their kernels copy whole.
graph::GraphPtr stage_operands(const graph::Graph& graph, const Context& context);
/// Where a product's left operand is zeros with a masked write, finds the band that the mask
/// reaches, and neither makes nor multiplies the rest.
graph::GraphPtr skip_zeros(const graph::Graph& graph, const Context& context);

struct Pass {
  std::string_view name;
  graph::GraphPtr (*run)(const graph::Graph&, const Context&);
};
/// All of the above, in order.
std::span<const Pass> passes();

struct Frozen {
  graph::GraphPtr main;
  /// Takes the frozen weights, and returns the constants of `main` in their order.
  graph::GraphPtr packer;
};
/// Moves what depends only on frozen weights into a graph of its own, unless that takes more
/// memory.
Frozen split_frozen(const graph::Graph& graph);

/// The graph with narrower ranges and other hints for its sizes, which keep their names.
struct Variant {
  Expr condition;  ///< It serves the calls for which this holds, and no earlier variant's does.
  graph::GraphPtr graph;
  bool is_tuned = true;
};
/// A variant for each doubling of the work. None if the graph itself serves all its sizes well.
std::vector<Variant> split_by_size(const graph::Graph& graph, const Target& target);

}  // namespace flyback::rewrite

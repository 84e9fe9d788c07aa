// Sees through the gathers in a weight's spelling: of a table by codes, of scales by a group index,
// and of experts by a router's choice.
#pragma once

#include "rewrite/passes.h"

namespace flyback::rewrite {

/// `table[codes]`, with 16 entries.
struct Tabulated {
  graph::Value table, codes;
};
/// Finds one if each element is the same function of an integer that has at most 16 values.
std::optional<Tabulated> as_tabulated(graph::Value value, const Context& context);

/// A weight with its K in another order, in which each group is contiguous.
struct Regrouped {
  graph::Value weight;
  graph::Value order;  ///< The old place of each element along K, or null if none moved.
};
/// Of a [batch, N, K] that looks things up by a frozen index for each k, as GPTQ does by `g_idx`.
/// The groups must be of one size.
std::optional<Regrouped> regrouped(graph::Value weight, const Context& context);

/// `all[ids]`: [matrices, N, K], and one index for each batch.
struct Picked {
  graph::Value all, ids;
};
/// Finds one however the gather commutes with elementwise steps.
std::optional<Picked> as_picked(graph::Value matrices);
/// `all[ids]`, for 1-d indices.
graph::Value pick(graph::Value all, graph::Value ids);

/// Whether so many rows, which pick from `all` at random, gain by sharing the reads of a matrix.
bool is_worth_sorting(int64_t rows, graph::Value all);
/// The positions that sort a vector, stably.
graph::Value sorting_order(graph::Value keys);

}  // namespace flyback::rewrite

// Builds the nodes that combine elements: reductions, scans and sorting.
#pragma once

#include "graph/graph.h"

namespace flyback::graph {

/// Moves `axes` to the end and merges them, in their own order, into one.
Value merge_last(Value value, const std::vector<int>& axes);

// These work along the last axis, in the widened dtype. Reductions keep it, with size 1.
Value reduce(Value value, Combiner combiner);
inline Value sum(Value value) { return reduce(value, Combiner::Sum); }
Value mean(Value value);
struct Moments {
  Value mean, squared_deviations;  ///< The second is their sum.
};
Moments moments(Value value);
/// The same from two plain sums, the second of which waits for the first.
Moments moments_in_two_passes(Value value);
Value softmax(Value value);
Value norm(Value x, double p);
Value scan(Value value, Combiner combiner);

struct Ranks {
  Value before;  ///< For each position, how many true elements precede it.
  Value total;
  Value mask;  ///< The same, read from far fewer bytes.
};
/// Counts through a 1-d bool tensor.
Ranks rank_true(Value mask);
/// If `node` is where `rank_true` counts a mask's bits, the words that hold them.
Value counted_words(const Node& node);
/// For each position of `shape`, how many bits are set in the words up to and with `last`, which
/// may be -1.
Value bits_through(Value words, const Shape& shape, Expr last);

struct Found {
  Value values, indices;
};
/// `combiner` is `ArgMax` or `ArgMin`.
Found find_extreme(Value value, Combiner combiner);
/// The first `count` in sorted order.
Found top(Value value, Expr count, bool descending);
inline Found sort(Value value, bool descending) { return top(value, value.size(-1), descending); }

}  // namespace flyback::graph

// Integer and bool tensors that depend on nothing but positions and sizes, such as a causal mask.
#pragma once

#include "graph/graph.h"

namespace flyback::graph {

/// The value as a formula of its axes, if it is one. Bools are 1 or 0.
std::optional<Expr> as_formula(Value value);

/// The values of one index outside which a condition is false. An absent end is open.
struct Interval {
  std::optional<Expr> begin, end;
  Expr rest = 1;  ///< What the condition still asks inside the interval.
};
/// Takes from a conjunction the inequalities that are linear in `index`, and whose bound `accepts`.
Interval interval_of(Expr condition, Expr index, const std::function<bool(Expr)>& accepts);

}  // namespace flyback::graph

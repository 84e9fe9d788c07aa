// Index-set splitting: an elementwise row is cut where a guard changes or an index bends, as
// between the inputs of a concatenation, at reflected padding, or where a roll wraps around. Each
// span then has plain loads without masks, and computes only its own side of each `where`.
#pragma once

#include "codegen/codegen.h"

namespace flyback::codegen::cpu {

struct Span {
  std::vector<Store> stores;  ///< Their `kColumn` counts from the span's start.
  Expr columns;
};

/// From left to right. A row that has a reduction, or too many spans, stays whole.
std::vector<Span> linear_spans(loops::Pool& pool, const Span& row);

}  // namespace flyback::codegen::cpu

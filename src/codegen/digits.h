// A light kernel's rows are a flattened tensor. This finds its axes again, for the emitters that
// give each thread a tile of them.
#pragma once

#include "codegen/codegen.h"

namespace flyback::codegen {

/// The periods at which the kernel's addresses divide `variable`, ascending. Each divides the next,
/// and the last is the variable's extent.
Shape periods_of(const Job& job, Expr variable);

/// The rows as [outer, middle, inner], in variables of those names.
struct Digits {
  enum Variable : uint8_t { kOuter, kMiddle, kInner };

  /// From two of the rows' periods.
  Digits(const Job& job, Expr inner, Expr next);
  /// The scalars in those variables, with `inner` counting runs of `width`.
  std::vector<Store> placed(const std::vector<Store>& stores, Expr middle_at, int64_t width) const;
  static void name_variables(Printer& out);

  loops::Pool* pool;
  Expr outer, middle, inner;
};

}  // namespace flyback::codegen

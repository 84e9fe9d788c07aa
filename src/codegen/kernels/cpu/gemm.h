// What the GEMM templates need of their problem.
#pragma once

#include "cpu/vector.h"

namespace fly {

/// C[batch, M, N] = A[batch, M, K] B[batch, N, K]^T. Two GEMMs may share A and one epilogue, as
/// gate and up do. `gemm` tells them apart.
template <class P>
concept GemmProblem =
    DotProblem<P> && requires(typename P::Params p, int gemm, i64 batch, i64 row, i64 column, i64 k,
                              i64 begin, i64 end, const typename P::Acc* acc) {
      P::m(p);  // This and the next may depend on the call's sizes.
      P::n(p);
      P::kGemms;      // 1 or 2.
      P::kIsGrouped;  // Then `batch` counts the groups of rows. See `rows_of`.
      requires !P::kIsGrouped || requires { P::groups(p), P::group_end(p, batch); };
      P::kTileN;     // The columns of a task.
      P::kBInPlace;  // B is plain K-major memory, which is read at `b_address`.
      // Where an element lies, or the main load that it is computed from. Null if there is none.
      P::b_address(p, gemm, batch, column, k);
      // Computes and stores all outputs for these columns of a row, from each GEMM's accumulators.
      P::epilogue(p, batch, row, begin, end, acc, acc);
    };

/// `load_a` writes a row of A, from `begin` to `end` along K.
template <class P>
concept LoadsA = requires(typename P::Params p, i64 batch, i64 row, i64 begin, i64 end,
                          typename P::Packed* to) { P::load_a(p, batch, row, begin, end, to); };

/// `load_b` does so for a line of B: a column if B is K-major, and otherwise all columns at one k.
template <class P, class T>
concept LoadsB = requires(typename P::Params p, int gemm, i64 batch, i64 line, i64 begin, i64 end,
                          T* to) { P::load_b(p, gemm, batch, line, begin, end, to); };

struct RowRange {
  i64 begin, end;
  bool has_b = true;
};

/// The rows that meet one batch of B. A grouped GEMM has one more batch, for the rows past its last
/// group, which give zeros.
template <GemmProblem P>
FLY_INLINE RowRange rows_of(const typename P::Params& p, i64 batch) {
  const i64 m = P::m(p);
  if constexpr (P::kIsGrouped) {
    const auto end_of = [&](i64 group) {
      return group == P::groups(p) ? m : minimum<i64>(maximum<i64>(P::group_end(p, group), 0), m);
    };
    return {batch == 0 ? 0 : end_of(batch - 1), end_of(batch), batch < P::groups(p)};
  }
  return {0, m};
}

template <GemmProblem P>
void write_zeros(const typename P::Params& p, RowRange rows, i64 begin, i64 end) {
  static constexpr typename P::Acc kZeros[P::kTileN] = {};
  for (i64 row = rows.begin; row < rows.end; ++row)
    P::epilogue(p, 0, row, begin, end, kZeros, kZeros);
}

}  // namespace fly

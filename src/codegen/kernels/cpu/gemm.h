// What the two GEMM templates need of their problem.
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
      P::kGemms;     // 1 or 2.
      P::kMr;        // The rows of the microkernel's register tile.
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

}  // namespace fly

// The fused epilogue of GEMM and attention kernels, over accumulators in shared memory.
#pragma once

#include "cuda/tile.h"

namespace fly {

/// The accumulators of one run of a row.
template <class Acc, int N>
struct AccRun {
  Acc values[N];

  FLY_INLINE Acc operator[](int i) const { return values[i]; }

  /// The split-K reduction, in a fixed order, of partial results that lie `stride` elements apart.
  template <int SplitK>
  static FLY_INLINE AccRun reduce(const Acc* first, int stride) {
    AccRun total;
#pragma unroll
    for (int split = 0; split < SplitK; ++split) {
      const Pack<Acc, N> more = load<N>(first + split * stride);
#pragma unroll
      for (int i = 0; i < N; ++i) total.values[i] = split == 0 ? more[i] : add(total[i], more[i]);
    }
    return total;
  }
};

template <class T, int N>
FLY_INLINE void load_unless_null(Pack<T, N>& to, const void* from) {
  if (from != nullptr) to = load<N>(static_cast<const T*>(from));
}

/// An epilogue's loads are hooks of their own, so that they can be issued long before their use.
/// `run` is a column divided by `kEpilogueWidth`.
template <class P>
concept WithEpilogue =
    requires(const typename P::Params& p, Index batch, Index row, Index run,
             typename P::ColumnInputs column_inputs,    // The same in all rows: a bias, a scale.
             typename P::ElementInputs element_inputs,  // All other loads: a residual.
             typename P::RowValues row_values,          // From a prologue, or a log-sum-exp.
             AccRun<typename P::Acc, P::kEpilogueWidth> acc) {
      P::kEpilogueWidth;  // The columns in a run. It divides N.
      column_inputs = P::load_column_inputs(p, batch, run);
      element_inputs = P::load_element_inputs(p, batch, row, run);
      // Computes and stores all outputs of one run.
      P::epilogue(p, batch, row, run, column_inputs, element_inputs, row_values, acc);
    };

/// `Threads` threads go over a `TileM` x `TileN` tile, each taking one run in each iteration. The
/// inputs of `Prefetch` iterations are loaded together, the first while the main loop still runs.
/// They cannot be loaded one by one: all share a scoreboard, so each use would wait for the latest.
template <WithEpilogue P, int TileM, int TileN, int Threads, int Prefetch = 4>
class TileEpilogue {
  using RowValues = typename P::RowValues;
  static constexpr int kWidth = P::kEpilogueWidth, kRunsPerRow = TileN / kWidth;
  /// Where short runs are many, as with an odd N, a warp takes a whole row, in this many pieces.
  static constexpr int kPieces =
      kWidth <= 2 && kRunsPerRow % 32 == 0 && Threads % 32 == 0 && TileM >= Threads / 32
          ? kRunsPerRow / 32
          : 1;
  static constexpr int kThreadsPerRow = kRunsPerRow / kPieces;
  /// Then a thread stays in its columns, and loads their inputs once.
  static constexpr bool kColumnIsFixed = Threads % kThreadsPerRow == 0;
  static constexpr int kIterations = ceil_div(TileM * kThreadsPerRow, Threads) * kPieces;
  static constexpr int kPrefetch =
      ceil_div(kIterations < Prefetch ? kIterations : Prefetch, kPieces) * kPieces;

 public:
  static constexpr bool kPrefetchesAll = kIterations <= kPrefetch;

  /// The tile starts at (`m0`, `n0`), and is clipped to `m_end` and `n_end`.
  FLY_INLINE TileEpilogue(const typename P::Params& p, int thread, Index batch, Index m0, Index n0,
                          Index m_end, Index n_end)
      : p_(p), thread_(thread), batch_(batch), m0_(m0), n0_(n0), m_end_(m_end), n_end_(n_end) {}

  /// Must come before `apply`.
  FLY_INLINE void prefetch() {
#pragma unroll
    for (int i = 0; kColumnIsFixed && i < kPieces; ++i)
      column_inputs_[i] = P::load_column_inputs(p_, batch_, run_at(0, i));
    load_inputs(0);
  }

  /// `acc_at(m, n)` gives the `AccRun` at that place in the tile. `row_values` has an entry for
  /// each row of the tile, unless `RowValues` is empty.
  template <class AccAt, class Rows = const RowValues*>
  FLY_INLINE void apply(AccAt acc_at, Rows row_values = nullptr) {
#pragma unroll 1
    for (int first = 0; first < kIterations && m0_ + coord(first, 0).m < m_end_;
         first += kPrefetch) {
      // A row's pieces are read together, or each would wait for shared memory in turn.
      AccRun<typename P::Acc, kWidth> pieces[kPrefetch];
#pragma unroll
      for (int i = 0; kPieces > 1 && i < kPrefetch; ++i) {
        const auto [m, n] = coord(first, i);
        pieces[i] = acc_at(minimum<Index>(m, minimum<Index>(TileM, m_end_ - m0_) - 1), n);
      }
#pragma unroll
      for (int i = 0; i < kPrefetch; ++i) {
        const auto [m, n] = coord(first, i);
        if (m < TileM && m0_ + m < m_end_ && n0_ + n < n_end_) {
          P::epilogue(p_, batch_, m0_ + m, quotient(n0_ + n, kWidth),
                      column_inputs_[kColumnIsFixed ? i % kPieces : i], element_inputs_[i],
                      __is_empty(RowValues) ? RowValues{} : row_values[m],
                      kPieces > 1 ? pieces[i] : acc_at(m, n));
        }
      }
      if (first + kPrefetch < kIterations) load_inputs(first + kPrefetch);
    }
  }

 private:
  /// Where this thread's run lies in the tile, in the iteration `first + i`.
  FLY_INLINE Coord coord(u32 first, u32 i) const {
    if constexpr (kColumnIsFixed)
      return {Index(thread_ / kThreadsPerRow +
                    (first / kPieces + i / kPieces) * (Threads / kThreadsPerRow)),
              Index((thread_ % kThreadsPerRow + i % kPieces * kThreadsPerRow) * kWidth)};
    const u32 run = thread_ + (first + i) * Threads;
    return {Index(run / kRunsPerRow), Index(run % kRunsPerRow * kWidth)};
  }

  /// Clamped, so that loads need no predicate.
  FLY_INLINE Index run_at(int first, int i) const {
    return quotient(minimum<Index>(n0_ + coord(first, i).n, n_end_ - 1), kWidth);
  }

  FLY_INLINE void load_inputs(int first) {
#pragma unroll
    for (int i = 0; i < kPrefetch; ++i) {
      if constexpr (!kColumnIsFixed)
        column_inputs_[i] = P::load_column_inputs(p_, batch_, run_at(first, i));
      element_inputs_[i] = P::load_element_inputs(
          p_, batch_, minimum<Index>(m0_ + coord(first, i).m, m_end_ - 1), run_at(first, i));
    }
  }

  const typename P::Params& p_;
  u32 thread_;
  Index batch_, m0_, n0_, m_end_, n_end_;
  typename P::ColumnInputs column_inputs_[kColumnIsFixed ? kPieces : kPrefetch];
  typename P::ElementInputs element_inputs_[kPrefetch];
};

}  // namespace fly

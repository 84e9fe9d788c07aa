// The tiled contraction for sm_90: persistent blocks, whose warps each have one job.
//
// One thread has the copy engine fill a ring. Two groups of four warps multiply, each 64 of the
// tile's 128 columns, and leave their sums in shared memory. The other warps run the epilogue from
// there, while the next tile is being multiplied. The product is taken transposed: weights are the
// operand that `wgmma` can take from registers, so narrow ones are widened on the way, and a tile
// can have any multiple of 16 rows. The two blocks of a cluster share the fetch of their rows.
// A last column of tiles that has no partner goes to them two rows at a time.
#pragma once

#include "cuda/dequantize.h"
#include "cuda/hopper.h"

namespace fly {

template <class P>
class HopperContraction {
  using Params = typename P::Params;
  using Element = typename P::Element;
  using Sum = typename P::Sum;
  /// If the epilogue starts by rounding `sum + P::addend`, that is what shared memory holds.
  using Staged = typename P::Staged;

  static constexpr int kRows = P::kTileRows, kColumns = 128, kStepDepth = 128 / sizeof(Element);
  static constexpr int kLeftBytes = kRows * 128, kGroupBytes = 64 * (P::kWidens ? 64 : 128),
                       kSlotBytes = kLeftBytes + 2 * kGroupBytes;
  static constexpr int kMultipliers = 2 * kGroupThreads,
                       kFinishers = P::kThreads - kMultipliers - 32;
  static constexpr f32 kShrinking = P::kWidens ? Pairs<Element>::kShrinking : 1;
  using GroupSums = Sum[kRows / 8][4];

  struct Barriers {
    Pipeline<P::kSlots> ring;
    Barrier staged, finished;
  };

  struct Tile {
    Index batch, row, column;
    bool shares_rows;
    bool is_last;  ///< Of this block.
  };

 public:
  static FLY_INLINE void run(const Params& p) {
    let_next_start();
    __shared__ Barriers barriers;
    if (threadIdx.x == 0) {
      barriers.ring.start(kMultipliers / 32 * P::kCluster);
      barriers.staged.start(kMultipliers / 32);
      barriers.finished.start(kFinishers / 32);
    }
    publish_barriers<P::kCluster>(p);
    wait_for_previous();
    if (const int group = warp_group(); group < 2) {
      if constexpr (P::kThreads > 384) take_registers<168>();
      multiply_tiles(p, barriers, group);
    } else {
      if constexpr (P::kThreads > 384) give_up_registers<88>();
      if (threadIdx.x < kMultipliers + kFinishers) {
        finish_tiles(p, barriers);
      } else if (threadIdx.x % 32 == 0) {
        fetch_tiles(p, barriers);
      }
    }
  }

 private:
  template <class Visit>
  static FLY_INLINE void for_own_tiles(const Params& p, Visit visit) {
    const Index down = ceil_div<Index>(P::rows(p), kRows * (P::kHasOddColumn ? 2 : 1)),
                across =
                    ceil_div<Index>(P::columns(p), kColumns * (P::kHasOddColumn ? 1 : P::kCluster)),
                own = blockIdx.x % P::kCluster;
    const Index count = P::batches(p) * down * across, clusters = gridDim.x / P::kCluster;
    Turn<1> turn;
#pragma unroll 1
    for (Index i = blockIdx.x / P::kCluster; i < count; i += clusters) {
      Place at = place_in_bands(rest(i, down * across), down, across);
      const bool shares_rows = P::kCluster > 1 && !(P::kHasOddColumn && at.column == across - 1);
      if constexpr (P::kHasOddColumn) {
        at = shares_rows ? Place{at.row * 2 + rest(at.column, 2), quotient(at.column, 2) * 2 + own}
                         : Place{at.row * 2 + own, at.column};
      } else {
        at.column = at.column * P::kCluster + own;
      }
      visit(Tile{quotient(i, down * across), at.row * kRows, at.column * kColumns, shares_rows,
                 i + clusters >= count},
            turn.take().parity);
    }
  }

  static FLY_INLINE void fetch_tiles(const Params& p, Barriers& barriers) {
    constexpr int kOwnRows = kRows / P::kCluster;
    Turn<P::kSlots> turn;
    for_own_tiles(p, [&](const Tile& tile, u32) {
      const Depths depths = P::depths(p, tile.batch, tile.row);
#pragma unroll 1
      for (Index depth = depths.first; depth < depths.end; depth += kStepDepth) {
        const Transfer slot = barriers.ring.claim(turn.take(), dynamic_shared_memory(), kSlotBytes);
#pragma unroll
        for (int part = 0; part < P::kCluster; ++part) {
          if (!tile.shares_rows || part == blockIdx.x % P::kCluster)
            P::Left::copy(p, {slot.to + part * kOwnRows * 128, slot.barrier, tile.shares_rows},
                          tile.batch, tile.row + part * kOwnRows, depth);
        }
#pragma unroll
        for (int group = 0; group < 2; ++group)
          P::Right::copy(p, slot.after(kLeftBytes + group * kGroupBytes), tile.batch,
                         tile.column + group * 64, depth);
      }
    });
    if constexpr (P::kCluster > 1) barriers.ring.outlive_arrivals(turn);
  }

  static FLY_INLINE void multiply_tiles(const Params& p, Barriers& barriers, int group) {
    Turn<P::kSlots> turn;
    // One group stays ahead, so that each has the tensor cores while the other stages its sums.
    bool is_awaited = P::kLeadSteps > 0 && group == 0;
    if (P::kLeadSteps > 0 && group == 1) meet_at(2, kMultipliers);
    for_own_tiles(p, [&](const Tile& tile, u32 parity) {
      GroupSums sums;
#pragma unroll
      for (int n = 0; P::kSumsEachStep && n < kRows / 2; ++n) sums[n / 4][n % 4] = 0;
      u32 previous = 0;
      const auto free_previous = [&] {
        barriers.ring.empty[previous].template arrive_as_warp<P::kCluster>();
      };
      const Depths depths = P::depths(p, tile.batch, tile.row);
      Index depth = depths.first;
#pragma unroll 1
      do {
        barriers.ring.wait_until_full(turn);
        const char* left = dynamic_shared_memory() + turn.slot * kSlotBytes;
        multiply(sums, left, left + kLeftBytes + group * kGroupBytes, depth > depths.first, [&] {
          if (depth > depths.first) free_previous();
        });
        previous = turn.take().slot;
        if (is_awaited && (turn.slot == P::kLeadSteps || depth + kStepDepth >= depths.end)) {
          arrive_at(2, kMultipliers);
          is_awaited = false;
        }
      } while ((depth += kStepDepth) < depths.end);

      const int line = threadIdx.x % kGroupThreads / 32 * 16 + threadIdx.x % 32 / 4;
      int columns[2];
      f32 addends[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        columns[half] =
            group * 64 + P::Right::column_of(p, tile.column + group * 64, line + half * 8);
        addends[half] = P::addend(p, tile.batch,
                                  minimum<Index>(tile.column + columns[half], P::columns(p) - 1));
      }
      wait_for_products<0>();
      hold(sums);
      free_previous();
      if constexpr (P::kStagesInRing) meet_at(1, kMultipliers);
      barriers.finished.wait(parity ^ 1);
      stage(sums, columns, addends);
      __syncwarp();
      barriers.staged.arrive_as_warp();
      if (tile.is_last)
        finish<kMultipliers, P::kThreads == 384 ? P::kBatch : 2 * P::kBatch>(
            p, barriers, tile, parity, kRows / 2, kRows);
    });
  }

  /// One step. It calls `after_previous` once the step before has ended.
  template <class Done>
  static FLY_INLINE void multiply(GroupSums& sums, const char* left, const char* right, bool adds,
                                  Done after_previous) {
    const Matrix<128> rows{shared_address(left)};
    if constexpr (P::kWidens) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 weights[2][4];
#pragma unroll
        for (int n = 0; n < 8; ++n) weights[n / 4][n % 4] = widened(right, half * 2 + n / 4, n % 4);
        hold(weights);
        begin_products();
#pragma unroll
        for (int k = 0; k < 2; ++k)
          P::multiply(sums, weights[k], rows.at((half * 2 + k) * 32), adds || half + k > 0);
        end_products();
        wait_for_products<1>();
        if (half == 0) after_previous();
      }
    } else if constexpr (P::kSumsEachStep) {
      GroupSums own;
      multiply_plainly(own, rows, right, false);
      after_previous();
      wait_for_products<0>();
      hold(own);
#pragma unroll
      for (int n = 0; n < kRows / 2; ++n) sums[n / 4][n % 4] += own[n / 4][n % 4];
    } else {
      multiply_plainly(sums, rows, right, adds);
      wait_for_products<1>();
      after_previous();
    }
  }

  static FLY_INLINE void multiply_plainly(GroupSums& sums, Matrix<128> rows, const char* right,
                                          bool adds) {
    const Matrix<128> weights{shared_address(right)};
    begin_products();
#pragma unroll
    for (int k = 0; k < 4; ++k)
      P::multiply(sums, weights.at(k * (P::Right::kTransposed ? 2048 : 32)), rows.at(k * 32),
                  adds || k > 0);
    end_products();
  }

  /// The i-th register of this thread's share of the `run`-th 16 codes of each line.
  static FLY_INLINE u32 widened(const char* codes, int run, int i) {
    const u32 lane = threadIdx.x % 32, line = threadIdx.x % kGroupThreads / 32 * 16 + lane / 4;
    const char* word =
        codes + (line + i % 2 * 8) * 64 + (run ^ line / 2 % 4) * 16 + i / 2 * 8 + lane % 4 / 2 * 4;
    return Pairs<Element>::shrunk_bytes(*reinterpret_cast<const u32*>(word), lane % 2);
  }

  /// Swizzled, so that neither rows nor columns meet in one bank.
  static FLY_INLINE char* staged_at(u32 row, u32 column) {
    const u32 byte = column * sizeof(Staged);
    return dynamic_shared_memory() + (P::kStagesInRing ? 0 : P::kSlots * kSlotBytes) +
           row * kColumns * sizeof(Staged) + (byte ^ row % 8 * 16);
  }

  static FLY_INLINE void stage(const GroupSums& sums, const int (&columns)[2],
                               const f32 (&addends)[2]) {
    const u32 lane = threadIdx.x % 32;
    if constexpr (kIsHalf<Staged>) {
      char* line = staged_at(lane / 16 * 8 + lane % 8, columns[0] / 16 * 16 + (lane & 8));
#pragma unroll
      for (int j = 0; j < kRows / 16; ++j) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const f32* two = &sums[2 * j + i / 2][i % 2 * 2];
          pairs[i] = pair_of<Staged>(multiply_add(two[0], kShrinking, addends[i % 2]),
                                     multiply_add(two[1], kShrinking, addends[i % 2]));
        }
        store_matrices<true>(line + j * 16 * kColumns * sizeof(Staged), pairs);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Sum* first = reinterpret_cast<Sum*>(staged_at(lane % 4 * 2 + i % 2, columns[i / 2]));
#pragma unroll
        for (int j = 0; j < kRows / 8; ++j) first[j * 8 * kColumns] = sums[j][i] * Sum(kShrinking);
      }
    }
  }

  static FLY_INLINE void finish_tiles(const Params& p, Barriers& barriers) {
    for_own_tiles(p, [&](const Tile& tile, u32 parity) {
      // With nothing left to multiply, the other warps take half of the last tile.
      finish<kFinishers, P::kBatch>(p, barriers, tile, parity, 0, tile.is_last ? kRows / 2 : kRows);
      __syncwarp();
      barriers.finished.arrive_as_warp();
    });
  }

  template <int Threads, int Batch>
  static FLY_INLINE void finish(const Params& p, Barriers& barriers, const Tile& tile, u32 parity,
                                int first, int end) {
    TileEpilogue<P, kRows, kColumns, Threads, Batch> epilogue(
        p, threadIdx.x % kMultipliers, tile.batch, tile.row + first, tile.column,
        minimum<Index>(tile.row + end, P::rows(p)), P::columns(p));
    epilogue.load_first_batch();
    barriers.staged.wait(parity);
    epilogue.finish([&](int r, int c) {
      constexpr int kAtOnce = P::kWidth * sizeof(Staged) <= 16 ? P::kWidth : 16 / sizeof(Staged);
      Sums<Sum, P::kWidth> sums;
#pragma unroll
      for (int i = 0; i < P::kWidth; ++i) {
        const char* from = staged_at(first + r, c + i / kAtOnce * kAtOnce);
        sums.values[i] = load<kAtOnce>(reinterpret_cast<const Staged*>(from))[i % kAtOnce];
      }
      return sums;
    });
  }
};

}  // namespace fly

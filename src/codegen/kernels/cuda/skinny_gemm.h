// The skinny GEMM, for M <= 16, as in decoding. It is bound by the rate at which it can read B.
//
// It computes C^T = B A^T, so that weights are the MMA's 16-row operand, and A fills its 8 columns.
// A block owns `kTiles` tiles of 16 columns, in one batch. Its warps split those and K, and their
// partial results are reduced through shared memory. Any order of K will do if A and B agree on it,
// so a thread's fragments are simply whole chunks.
//
// A warp takes its tiles one after another. With many rows, though, A is larger than a tile's
// weights. Then K is the outer loop (`kKOutermost`), and the warp reads its part of A only once.
//
// DRAM should be busy from the start, but the loads of A queue behind all earlier ones. So B's
// pipeline fills in three parts: before the PDL wait, behind the loads of A, and once A is ready.
#pragma once

#include "cuda/skinny_dequantizing.h"
#include "cuda/skinny_fixed_point.h"
#include "cuda/skinny_w4a8.h"

namespace fly {

/// An engine is the arithmetic of one step. It has
///
///   StorageA     how it keeps A in shared memory: `kBytes`, `put` and `load_from_global`;
///   constructor  takes what a step needs of A into registers;
///   multiply     adds that step of one tile to its accumulators;
///   finish       brings the accumulators into `TileAcc`'s layout, after the last step.
template <class P>
using SkinnyEngine = Choose<P::kUsesFixedPoint, FixedPointEngine<P>,
                            Choose<P::kFormat == Format::Int4 && kSame<typename P::Element, i8>,
                                   W4A8Engine<P>, DequantizingEngine<P>>>;

template <SkinnyGemmProblem P>
class SkinnyGemm {
  using Params = typename P::Params;
  using Acc = typename P::Acc;
  using Shape = SkinnyShape<P>;
  using TileAcc = typename Shape::TileAcc;
  using Cursor = SkinnyCursor<P>;
  using Engine = SkinnyEngine<P>;
  using StorageA = typename Engine::StorageA;
  using PipelineB = WarpPipeline<P>;

  static constexpr int kLiveTiles = Shape::kLiveTiles, kBlockN = Shape::kBlockN;
  /// Otherwise all of a warp's steps fit in its pipeline at once.
  static constexpr bool kReusesStages =
      ceil_div(P::kTiles, Shape::kWarpsN) * Shape::kSteps > P::kStages;

  // Shared memory holds B's stages, a partial C for each split of K, the quantization parameters,
  // and A. With K outermost all tiles end together, so C can replace the rest.
  static constexpr int kPitchC = kBlockN + 4;  ///< Padded against bank conflicts.
  static constexpr int kBytesC = P::kSplitK * P::kMaxM * kPitchC * sizeof(Acc);
  static constexpr int kOffsetC = P::kKOutermost ? 0 : PipelineB::kBytes,
                       kOffsetTable = PipelineB::kBytes + (P::kKOutermost ? 0 : kBytesC),
                       kOffsetA = kOffsetTable + Dequantizers<P>::kBytes;

 public:
  static constexpr int kSharedBytes = larger(kOffsetA + StorageA::kBytes, kOffsetC + kBytesC);

  static FLY_INLINE void run(const Params& p) {
    pdl_launch_dependents();
    const u32 warp = warp_index();
    const Index n0 = Shape::n0(p);
    const int tiles =
        P::kKOutermost ? P::kTiles : minimum<Index>(ceil_div<Index>(P::n(p) - n0, 16), P::kTiles);

    __shared__ typename P::RowValues row_values[P::kMaxM];
    Acc* c = reinterpret_cast<Acc*>(dynamic_shared_memory() + kOffsetC);
    const StorageA a(dynamic_shared_memory() + kOffsetA, warp);

    const Cursor start{.tile = int(warp / P::kSplitK * kLiveTiles),
                       .split = int(warp % P::kSplitK)};
    Cursor loading = start;
    PipelineB b(warp);
    const auto fill_stages = [&](int begin, int end) {
#pragma unroll 1
      for (int stage = begin; stage < end; ++stage, loading.advance())
        b.fill(p, stage, n0 + (loading.tile + loading.live_tile) * 16, loading.first_chunk(),
               loading.tile < tiles);
    };
    constexpr int kBeforeWait = P::kEarlyStages,
                  kBehindA = 2 * kBeforeWait < P::kStages ? 2 * kBeforeWait : P::kStages;
    if constexpr (!P::B::kConstant) pdl_wait();
    if constexpr (P::kLookups > 0) {
      if (threadIdx.x == 0) P::look_up(p, Shape::batch(p));
      __syncthreads();
    }
    Dequantizers<P> table(p, dynamic_shared_memory() + kOffsetTable, start);
    table.load(p, tiles * 16, [&] {
      fill_stages(0, kBeforeWait);
      prepare_a(p, a, start, row_values, [&] { fill_stages(kBeforeWait, kBehindA); });
      fill_stages(kBehindA, P::kStages);
    });
    TileEpilogue<P, P::kMaxM, kBlockN, P::kThreads, /*Prefetch=*/1> epilogue(
        p, threadIdx.x, Shape::batch(p), 0, n0, P::m(p), minimum<Index>(n0 + tiles * 16, P::n(p)));
    table.advance(p);
    epilogue.prefetch();
    __syncthreads();

    P::prefetch_next_weights(p, warp);
    PipelineState<P::kStages> state;
    for (Cursor at = start; at.tile < tiles; at.tile += Shape::kWarpsN * kLiveTiles) {
      const auto columns = [&](int live_tile) {
        const int first = (at.tile + live_tile) * 16;
        return ThreadColumns{first + PipelineB::column(p, n0 + first, 0),
                             first + PipelineB::column(p, n0 + first, 1)};
      };
      TileAcc acc[kLiveTiles] = {};
#pragma unroll 1
      for (at.step = 0; at.step < Shape::kSteps; ++at.step) {
        const Engine engine(p, a, at);
#pragma unroll 1
        for (int i = 0; i < kLiveTiles; ++i, state++) {
          TileAcc of_step = {};
          b.wait(state);
          engine.multiply(kLiveTiles > 1 ? of_step : acc[0], b, state.stage, table, columns(i), at);
          if constexpr (kReusesStages) b.release();
          fill_stages(state.stage, state.stage + 1);
          table.advance(p);  // After the fence in `release`, which would wait for its loads.
          if constexpr (kLiveTiles > 1) add_to_tile<0, kLiveTiles>(acc, i, of_step);
        }
      }
      if constexpr (P::kKOutermost) __syncthreads();
#pragma unroll
      for (int i = 0; i < kLiveTiles; ++i) {
        Engine::finish(acc[i]);
        store_c(acc[i], c, columns(i));
      }
    }
    __syncthreads();
    epilogue.apply(
        [&](int m, int n) {
          return AccRun<Acc, P::kEpilogueWidth>::template reduce<P::kSplitK>(c + m * kPitchC + n,
                                                                             P::kMaxM * kPitchC);
        },
        row_values);
  }

 private:
  /// Does the PDL wait, and computes or loads A. Calls `overlap` while its first loads are pending.
  template <class Overlap>
  static FLY_INLINE void prepare_a(const Params& p, const StorageA& a, const Cursor& start,
                                   typename P::RowValues* row_values, Overlap overlap) {
    if constexpr (P::kHasPrologue) {
      constexpr int kRowsAtOnce = P::kThreads / P::kThreadsPerRow;
#pragma unroll 1
      for (int first = 0; first < P::kMaxM; first += kRowsAtOnce) {
        // Threads past M repeat the last row, so that they reach the prologue's barriers.
        const int own = first + threadIdx.x / P::kThreadsPerRow,
                  m = minimum<Index>(own, P::m(p) - 1);
        if (first > 0) __syncthreads();
        P::prologue(
            p, m, threadIdx.x % P::kThreadsPerRow, blockIdx.x == 0 && own == m, row_values[m],
            [&](Index k, const auto& values) {
              if (own == m) a.put(m, k, values);
            },
            [&] {
              if (first == 0) overlap();
            });
      }
    } else {
      pdl_wait();
      a.load_from_global(p, start, overlap);
    }
  }

  /// acc[tile] += more. Registers cannot be indexed, so it finds the tile by a binary search.
  /// Unrolling the loop over tiles would avoid that, but code that runs so few times costs more in
  /// instruction cache misses than it saves.
  template <int Begin, int End>
  static FLY_INLINE void add_to_tile(TileAcc (&acc)[kLiveTiles], int tile, const TileAcc& more) {
    if constexpr (End - Begin > 1) {
      constexpr int kMiddle = (Begin + End) / 2;
      return tile < kMiddle ? add_to_tile<Begin, kMiddle>(acc, tile, more)
                            : add_to_tile<kMiddle, End>(acc, tile, more);
    } else {
#pragma unroll
      for (int i = 0; i < Shape::kMmasM * 4; ++i) acc[Begin][i / 4][i % 4] += more[i / 4][i % 4];
      fence_registers(acc[Begin]);
    }
  }

  /// Transposes a tile's accumulators into the partial C of this warp's split.
  static FLY_INLINE void store_c(const TileAcc& acc, Acc* c, const ThreadColumns& columns) {
    c += threadIdx.x / 32 % P::kSplitK * P::kMaxM * kPitchC;
#pragma unroll
    for (int n = 0; n < Shape::kMmasM * 4; ++n) {
      const int j = n / 4, i = n % 4, m = j * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (m < P::kMaxM) c[m * kPitchC + columns.n[i / 2]] = acc[j][i];
    }
  }
};

}  // namespace fly

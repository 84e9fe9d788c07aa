// The tiled contraction for any GPU from sm_80: `cp.async` into rings of shared memory, and
// `mma.sync`.
//
// Depth comes in slabs of 128 bytes. A step of the pipeline has one slab for each of the
// `kDepthWarps` groups of warps, whose sums meet in the epilogue. Weights have a ring of their own,
// which fills before the kernel waits for its predecessor. With a row prologue, the whole left
// operand stays in shared memory. Types without tensor cores take the same path with plain
// arithmetic.
#pragma once

#include "cuda/tile.h"

namespace fly {

/// One operand's ring. Lines along the depth are swizzled, and lines across it padded, so that
/// `ldmatrix` meets no bank conflicts.
template <class P, class Operand, int Lines, int Slots>
struct Ring {
  static constexpr int kPerRun = 16 / sizeof(typename P::Element), kSlabs = P::kDepthWarps;
  static constexpr int kPitch = Operand::kTransposed ? Lines * 2 + 16 : 128;
  static constexpr int kSlabBytes = (Operand::kTransposed ? 64 : Lines) * kPitch;
  static constexpr int kBytes = Slots * kSlabs * kSlabBytes;

  char* memory;
  Depths depths;

  FLY_INLINE char* slab(Index step, int which) const {
    return memory + (rest(step, Slots) * kSlabs + which) * kSlabBytes;
  }
  static FLY_INLINE int offset(int line, int run) { return line * 128 + (run ^ (line & 7)) * 16; }

  FLY_INLINE void fetch(const typename P::Params& p, Index step, Index batch, Index first_line,
                        Index end_line) const {
    constexpr int kRunsPerLine = Operand::kTransposed ? Lines / 8 : 8 * kSlabs,
                  kRuns = Lines * 8 * kSlabs;
#pragma unroll
    for (int first = 0; first < kRuns; first += P::kThreads) {
      const u32 i = first + threadIdx.x;
      if (first + P::kThreads > kRuns && i >= kRuns) break;
      const int outer = i / kRunsPerLine, run = i % kRunsPerLine;
      if constexpr (Operand::kTransposed) {
        const Index depth = depths.first + step * 64 * kSlabs + outer;
        fetch_run<Operand>(p, slab(step, 0) + outer * kPitch + run * 16, batch, depth,
                           quotient(first_line, 8) + run,
                           depth < depths.end && first_line + run * 8 < end_line);
      } else {
        const Index at = quotient(depths.first, kPerRun) + step * kRunsPerLine + run;
        fetch_run<Operand>(p, slab(step, run / 8) + offset(outer, run % 8), batch,
                           first_line + outer, at,
                           first_line + outer < end_line && at * kPerRun < depths.end);
      }
    }
  }

  /// 16 lines by the `quarter`-th 32 bytes of a slab.
  static FLY_INLINE void load_fragment(u32 (&to)[4], const char* slab, int line, int quarter) {
    const int lane = threadIdx.x % 32;
    load_matrices<Operand::kTransposed>(
        to, slab + (Operand::kTransposed ? (quarter * 16 + lane / 16 * 8 + lane % 8) * kPitch +
                                               (line + (lane & 8)) * 2
                                         : offset(line + lane % 16, quarter * 2 + lane / 16)));
    if constexpr (kSame<typename P::Element, f32>) {
#pragma unroll
      for (u32& word : to)
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
    }
  }
};

template <class P>
class TiledContraction {
  using Params = typename P::Params;
  using Element = typename P::Element;
  using Sum = typename P::Sum;
  using LeftRing = Ring<P, typename P::Left, P::kTileRows, P::kLeftSlots>;
  using RightRing = Ring<P, typename P::Right, P::kTileColumns, P::kRightSlots>;

  static constexpr int kWarpRows = P::kTileRows / P::kRowWarps,
                       kWarpColumns = P::kTileColumns / P::kColumnWarps;
  static constexpr int kPerRun = 16 / sizeof(Element), kStepDepth = 8 * kPerRun * P::kDepthWarps;
  static constexpr int kSumPitch = P::kTileColumns + 8;
  using WarpSums = Sum[kWarpRows / 16][kWarpColumns / 8][4];

 public:
  static FLY_INLINE void run(const Params& p) {
    let_next_start();
    const Index row_tiles = ceil_div<Index>(P::rows(p), P::kTileRows),
                column_tiles = ceil_div<Index>(P::columns(p), P::kTileColumns);
    const Place at =
        place_in_bands(rest(blockIdx.x, row_tiles * column_tiles), row_tiles, column_tiles);
    const Index batch = quotient(blockIdx.x, row_tiles * column_tiles), row = at.row * P::kTileRows,
                column = at.column * P::kTileColumns;
    if constexpr (!P::Right::kConstant) wait_for_previous();
    const Depths depths = P::depths(p, batch, row);
    const Index steps = ceil_div<Index>(depths.end - depths.first, kStepDepth);

    __shared__ typename P::Kept kept[P::kHasPrologue ? P::kTileRows : 1];
    const LeftRing left{dynamic_shared_memory(), depths};
    const RightRing right{left.memory + LeftRing::kBytes, depths};
    const auto fetch_left = [&](Index step) {
      if constexpr (!P::kHasPrologue) {
        if (step < steps) left.fetch(p, step, batch, row, P::rows(p));
      }
    };
    const auto fetch_right = [&](Index step) {
      if (step < steps) right.fetch(p, step, batch, column, P::columns(p));
    };

#pragma unroll 1
    for (int step = 0; step < P::kRightAhead; ++step) fetch_right(step);
    if constexpr (P::kWarmsCache) warm_cache(p, batch, column, row / P::kTileRows, row_tiles);
    if constexpr (P::kHasPrologue) run_prologue(p, left, row, column == 0, kept);
    wait_for_previous();
#pragma unroll 1
    for (int step = 0; step < P::kLeftAhead; ++step) {
      fetch_left(step);
      commit_copies();
    }
    TileEpilogue<P, P::kTileRows, P::kTileColumns, P::kThreads> epilogue(
        p, threadIdx.x, batch, row, column, P::rows(p), P::columns(p));
    constexpr bool kLoadsEarly = decltype(epilogue)::kFitsOneBatch;
    if constexpr (kLoadsEarly) epilogue.load_first_batch();

    const int warp = threadIdx.x / 32, depth_warp = warp / (P::kRowWarps * P::kColumnWarps);
    const int warp_row = warp % P::kRowWarps * kWarpRows,
              warp_column = warp / P::kRowWarps % P::kColumnWarps * kWarpColumns;
    WarpSums sums = {};
#pragma unroll 1
    for (Index step = 0; step < steps; ++step) {
      wait_for_copies<P::kLeftAhead - 1>();
      __syncthreads();
      fetch_left(step + P::kLeftAhead);
      fetch_right(step + P::kRightAhead);
      commit_copies();
      multiply(sums, left.slab(step, depth_warp), warp_row, right.slab(step, depth_warp),
               warp_column);
    }

    if constexpr (!kLoadsEarly) epilogue.load_first_batch();
    __syncthreads();
    Sum* staged = reinterpret_cast<Sum*>(left.memory);
    stage(sums, staged + (depth_warp * P::kTileRows + warp_row) * kSumPitch + warp_column);
    __syncthreads();
    epilogue.finish(
        [&](int r, int c) {
          return Sums<Sum, P::kWidth>::template of_parts<P::kDepthWarps>(staged + r * kSumPitch + c,
                                                                         P::kTileRows * kSumPitch);
        },
        kept);
  }

 private:
  /// Asks L2 for the weights that the ring has no room for yet. The blocks of a column share the
  /// work.
  static FLY_INLINE void warm_cache(const Params& p, Index batch, Index column, Index share,
                                    Index shares) {
    constexpr int kFirst = P::kRightAhead * P::kDepthWarps;
    const Index slabs = ceil_div<Index>(P::depth(p), 8 * kPerRun) - kFirst;
    for (Index i = share * P::kThreads + threadIdx.x; i < slabs * P::kTileColumns;
         i += shares * P::kThreads) {
      const Index line = column + quotient(i, slabs);
      if (line < P::columns(p))
        prefetch_to_l2(P::Right::source(p, batch, line, (kFirst + rest(i, slabs)) * 8).address);
    }
  }

  static FLY_INLINE void run_prologue(const Params& p, const LeftRing& left, Index first_row,
                                      bool publishes, typename P::Kept* kept) {
    constexpr int kRowsAtOnce = P::kThreads / P::kRowThreads,
                  kRuns = P::kLeftSlots * P::kDepthWarps * 8;
    const int thread = threadIdx.x % P::kRowThreads;
#pragma unroll 1
    for (int r = threadIdx.x / P::kRowThreads; r < P::kTileRows; r += kRowsAtOnce) {
      const auto place = [&](u32 byte) {
        return left.memory + byte / 128 * LeftRing::kSlabBytes +
               LeftRing::offset(r, byte / 16 % 8) + byte % 16;
      };
      for (int run = P::depth(p) / kPerRun + thread; run < kRuns; run += P::kRowThreads)
        store(place(run * 16), Pack<u32, 4>{});
      P::prologue(
          p, minimum<Index>(first_row + r, P::rows(p) - 1), thread,
          publishes && first_row + r < P::rows(p), kept[r],
          [&](Index column, const auto& values) { store(place(column * sizeof(Element)), values); },
          [] {});
    }
  }

  static FLY_INLINE void multiply(WarpSums& sums, const char* left, int row, const char* right,
                                  int column) {
    if constexpr (P::kUsesTensorCores) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        u32 a[kWarpRows / 16][4], b[kWarpColumns / 16][4];
#pragma unroll
        for (int i = 0; i < kWarpRows / 16; ++i)
          LeftRing::load_fragment(a[i], left, row + i * 16, quarter);
#pragma unroll
        for (int j = 0; j < kWarpColumns / 16; ++j)
          RightRing::load_fragment(b[j], right, column + j * 16, quarter);
#pragma unroll
        for (int i = 0; i < kWarpRows / 16; ++i) {
#pragma unroll
          for (int j = 0; j < kWarpColumns / 8; ++j)
            multiply_tiles<Element>(sums[i][j], a[i], b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
        }
      }
    } else {
      multiply_plainly(sums, left, row + threadIdx.x % 32 / 4, right, column + threadIdx.x % 4 * 2);
    }
  }

  /// Each thread makes the same sums that a tensor core would give it.
  static FLY_INLINE void multiply_plainly(WarpSums& sums, const char* left, int row,
                                          const char* right, int column) {
    const auto run_of = [](const char* slab, int line, int run) {
      return load<kPerRun>(reinterpret_cast<const Element*>(slab + LeftRing::offset(line, run)));
    };
#pragma unroll 2
    for (int run = 0; run < 8; ++run) {
      Pack<Element, kPerRun> a[kWarpRows / 8];
#pragma unroll
      for (int i = 0; i < kWarpRows / 8; ++i) a[i] = run_of(left, row + i * 8, run);
#pragma unroll
      for (int j = 0; j < kWarpColumns / 4; ++j) {
        const Pack<Element, kPerRun> b = run_of(right, column + j / 2 * 8 + j % 2, run);
#pragma unroll
        for (int n = 0; n < kWarpRows / 8 * kPerRun; ++n) {
          const int i = n % (kWarpRows / 8), k = n / (kWarpRows / 8);
          Sum& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
          if constexpr (kIsFloat<Sum>) {
            sum = multiply_add(Sum(a[i][k]), Sum(b[k]), sum);
          } else {
            sum = add(sum, mul(Sum(a[i][k]), Sum(b[k])));
          }
        }
      }
    }
  }

  static FLY_INLINE void stage(const WarpSums& sums, Sum* corner) {
    corner += threadIdx.x % 32 / 4 * kSumPitch + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kWarpRows / 8; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpColumns / 8; ++j) {
        store(corner + i * 8 * kSumPitch + j * 8,
              pack<Sum, 2>({sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]}));
      }
    }
  }
};

}  // namespace fly

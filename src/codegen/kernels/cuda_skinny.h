// The contraction of up to 16 rows, which runs at the speed at which its weights can be read.
//
// Weights go straight from memory to registers, are decoded there, and enter the tensor cores as
// the 16-row operand. A block owns `kTiles` tiles of 16 columns. Its warps split those and the depth,
// and each keeps `kAhead` steps of loads in flight, from before the kernel waits for its predecessor.
// The order of the depth within a step is free, so each thread simply takes whole 16-byte runs.
#pragma once

#include "cuda_decode.h"
#include "cuda_tile.h"

namespace fly {

template <class P>
class SkinnyContraction {
  using Params = typename P::Params;
  using Element = typename P::Element;
  using Sum = typename P::Sum;
  using Right = typename P::Right;

  /// How many 16-byte runs of the left operand meet one of the right.
  static constexpr int kGrowth = P::kPacking == Packing::Nibbles ? 4 : P::kPacking == Packing::Bytes ? 2 : 1;
  static constexpr int kLeftRuns = P::kDepth * sizeof(Element) / 16, kRightRuns = kLeftRuns / kGrowth;
  static constexpr int kRuns = P::kRunsPerThread, kStepRuns = 4 * kRuns;
  static constexpr int kTileWarps = P::kThreads / 32 / P::kDepthWarps;
  static constexpr int kStepsPerTile = ceil_div(kRightRuns, kStepRuns * P::kDepthWarps);
  static constexpr bool kIsRagged = kRightRuns % (kStepRuns * P::kDepthWarps) != 0;
  static constexpr int kRowGroups = ceil_div(P::kMostRows, 8);
  static constexpr int kLeftPitch = ceil_div(kLeftRuns, 8) * 128 + 32;
  static constexpr int kColumns = P::kTiles * 16, kSumPitch = kColumns + 4;

  struct Step {
    u32 words[kRuns][2][4];
    typename P::FactorLoads factors[kRuns][2];
  };

  /// Where a warp is in its share of the work.
  struct Cursor {
    int tile, step = 0;

    FLY_INLINE void advance() {
      if (++step == kStepsPerTile) step = 0, tile += kTileWarps;
    }
    FLY_INLINE int depth_step() const { return step * P::kDepthWarps + threadIdx.x / 32 % P::kDepthWarps; }
    FLY_INLINE int run(int i) const { return depth_step() * kStepRuns + i * 4 + threadIdx.x % 4; }
    FLY_INLINE bool has_run(int i) const { return !kIsRagged || run(i) < kRightRuns; }
  };

 public:
  static FLY_INLINE void run(const Params& p) {
    let_next_start();
    const Index all_tiles = ceil_div<Index>(P::columns(p), 16);
    const Index first_tile = i64(all_tiles) * blockIdx.x / gridDim.x, column = first_tile * 16;
    const int tiles = i64(all_tiles) * (blockIdx.x + 1) / gridDim.x - first_tile;
    const Cursor start{int(threadIdx.x / 32 / P::kDepthWarps)};
    const auto column_of = [&](const Cursor& at, int half) {
      return minimum<Index>(column + at.tile * 16 + half * 8 + threadIdx.x % 32 / 4, P::columns(p) - 1);
    };

    Step ring[P::kAhead];
    Cursor loading = start;
    const auto load_next = [&](Step& step) {
      if (loading.tile >= tiles) return;
#pragma unroll
      for (int n = 0; n < kRuns * 2; ++n) {
        const int i = n % kRuns, half = n / kRuns;
        if (!loading.has_run(i)) continue;
        load_weights(p, step.words[i][half], column_of(loading, half), loading.run(i));
        step.factors[i][half] = P::load_factors(p, column_of(loading, half), loading.depth_step(), i * 4 + threadIdx.x % 4);
      }
      loading.advance();
    };
    if constexpr (!Right::kConstant) wait_for_previous();
#pragma unroll
    for (Step& step : ring) {
      step = {};
      load_next(step);
    }
    if constexpr (P::kWarmSteps > 0) {
      // Memory would idle while the prologue runs, so L2 fetches further ahead meanwhile.
      if constexpr (P::kWarmsAfterWait) wait_for_previous();
      Cursor warming = loading;
      for (int i = 0; i < P::kWarmSteps && warming.tile < tiles; ++i, warming.advance()) {
        const int run = warming.depth_step() * kStepRuns + threadIdx.x % 4 / 2 * (kStepRuns / 2);
        if (run < kRightRuns) prefetch_to_l2(Right::source(p, 0, column_of(warming, threadIdx.x % 2), run).address);
      }
    }

    __shared__ typename P::Kept kept[P::kMostRows];
    Sum* partial = reinterpret_cast<Sum*>(dynamic_shared_memory());
    char* left = reinterpret_cast<char*>(partial + P::kDepthWarps * P::kMostRows * kSumPitch);
    make_left_resident(p, left, kept);
    TileEpilogue<P, P::kMostRows, kColumns, P::kThreads, 1> epilogue(p, threadIdx.x, 0, 0, column, P::rows(p), minimum<Index>(column + tiles * 16, P::columns(p)));
    if constexpr (P::kLoadsEarly) epilogue.load_first_batch();
    __syncthreads();

    Sum sums[2][kRowGroups][4] = {};
    for (Cursor at = start; at.tile < tiles;) {
#pragma unroll
      for (Step& step : ring) {
        if (at.tile >= tiles) break;
        multiply(p, sums, step, left, at);
        load_next(step);
        if (at.step == kStepsPerTile - 1) put_aside(sums, partial, at.tile);
        at.advance();
      }
    }
    if constexpr (!P::kLoadsEarly) epilogue.load_first_batch();
    __syncthreads();
    epilogue.finish(kept, [&](int r, int c) {
      Sums<Sum, P::kWidth> total;
#pragma unroll
      for (int i = 0; i < P::kDepthWarps; ++i) total.add(partial + (i * P::kMostRows + r) * kSumPitch + c, i == 0);
      return total;
    });
  }

 private:
  static FLY_INLINE void load_weights(const Params& p, u32 (&to)[4], Index column, Index run) {
    if constexpr (Right::kCopies && Right::kConstant) {
      // They are read once, so they should not push anything out of the caches.
      asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(Right::source(p, 0, column, run).address));
    } else {
      const auto gathered = Right::gather(p, 0, column, run);
#pragma unroll
      for (int i = 0; i < 4; ++i) to[i] = gathered.words[i];
    }
  }

  /// Swizzled, so that the four threads of a column read from different banks.
  static FLY_INLINE int left_offset(int row, u32 run) { return row * kLeftPitch + (run ^ (run / 8 % kGrowth)) * 16; }

  static FLY_INLINE void make_left_resident(const Params& p, char* left, typename P::Kept* kept) {
    if constexpr (P::kHasPrologue) {
      constexpr int kRowsAtOnce = P::kThreads / P::kRowThreads;
#pragma unroll 1
      for (int first = 0; first < P::kMostRows; first += kRowsAtOnce) {
        const int wanted = first + threadIdx.x / P::kRowThreads, r = minimum<Index>(wanted, P::rows(p) - 1);
        if (first > 0) __syncthreads();
        P::prologue(p, r, threadIdx.x % P::kRowThreads, blockIdx.x == 0 && wanted == r, kept[r], [&](Index column, const auto& values) {
          const u32 byte = column * sizeof(Element);
          if (wanted == r) store(left + left_offset(r, byte / 16) + byte % 16, values);
        });
      }
    }
    wait_for_previous();
    if constexpr (P::kLeftIsResident && !P::kHasPrologue) {
      for (u32 i = threadIdx.x; i < P::rows(p) * kLeftRuns; i += P::kThreads) {
        fetch_run<typename P::Left>(p, left + left_offset(i / kLeftRuns, i % kLeftRuns), 0, i / kLeftRuns, i % kLeftRuns, true);
      }
      commit_copies();
      wait_for_copies<0>();
    }
  }

  /// Rows past the last repeat it, and their sums are dropped.
  static FLY_INLINE auto left_run(const Params& p, const char* left, int group, int run, bool exists) {
    const int row = minimum<Index>(group * 8 + threadIdx.x % 32 / 4, P::rows(p) - 1);
    if constexpr (P::kLeftIsResident) {
      return load<4>(reinterpret_cast<const u32*>(left + left_offset(row, run)), exists);
    } else {
      return exists ? P::Left::gather(p, 0, row, run) : decltype(P::Left::gather(p, 0, row, run)){};
    }
  }

  static FLY_INLINE void multiply(const Params& p, Sum (&sums)[2][kRowGroups][4], const Step& step, const char* left, const Cursor& at) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const Decoder<P> low(P::factors(p, step.factors[i][0])), high(P::factors(p, step.factors[i][1]));
#pragma unroll
      for (int part = 0; part < kGrowth; ++part) {
        u32 weights[2][4];
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          // A thread past the end holds an older step, which may not be finite.
          weights[pair / 2][pair % 2 * 2] = at.has_run(i) ? low(step.words[i][0], part * 4 + pair) : 0;
          weights[pair / 2][pair % 2 * 2 + 1] = at.has_run(i) ? high(step.words[i][1], part * 4 + pair) : 0;
        }
#pragma unroll
        for (int group = 0; group < kRowGroups; ++group) {
          const auto x = left_run(p, left, group, at.run(i) * kGrowth + part, at.has_run(i));
          multiply_tiles<Element>(sums[0][group], weights[0], x.words[0], x.words[1]);
          multiply_tiles<Element>(sums[1][group], weights[1], x.words[2], x.words[3]);
        }
      }
    }
  }

  static FLY_INLINE void put_aside(Sum (&sums)[2][kRowGroups][4], Sum* partial, int tile) {
    partial += threadIdx.x / 32 % P::kDepthWarps * P::kMostRows * kSumPitch + tile * 16 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int n = 0; n < kRowGroups * 4; ++n) {
      const int group = n / 4, i = n % 4, row = group * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (row < P::kMostRows) partial[row * kSumPitch + i / 2 * 8] = add(sums[0][group][i], sums[1][group][i]);
      sums[0][group][i] = sums[1][group][i] = 0;
    }
  }
};

}  // namespace fly

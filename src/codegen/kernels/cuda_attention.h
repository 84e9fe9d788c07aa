// Attention for any GPU from sm_80, with an online softmax.
//
// Warps split a block's queries, and also its keys, which keeps a few queries from leaving the chip
// idle. On sm_90 the blocks of a cluster can split the keys again. All partial results meet in
// shared memory. Keys past the last that a causal or per-key mask lets through are never read.
//
// `P` has the operand hooks `Queries`, `Keys` and `Values`, and `bias(p, batch, query, key)`.
#pragma once

#include "cuda_softmax.h"

namespace fly {

template <class P>
class Attention {
  using Params = typename P::Params;
  using Element = typename P::Element;

  static constexpr int kRowTiles = P::kTileRows / P::kRowWarps / 16,
                       kWarpKeys = P::kTileKeys / P::kKeyWarps;
  static constexpr int kDepthSteps = ceil_div(P::kDepth, 16), kValueTiles = P::kColumns / 8;
  static constexpr int kKeyPitch = kDepthSteps * 32 + 16,
                       kValuePitch = ceil_div(P::kColumns, 16) * 32 + 16;
  static constexpr int kSlotBytes = P::kTileKeys * (kKeyPitch + kValuePitch);
  static constexpr int kResultPitch = P::kColumns + 8;  // The peak and the total follow each row.

 public:
  static FLY_INLINE void run(const Params& p) {
    let_next_start();
    const Index row_tiles = ceil_div<Index>(P::rows(p), P::kTileRows),
                tile = blockIdx.x / P::kSplit;
    // Later queries see more keys under a causal mask, so they go first.
    const Index batch = quotient(tile, row_tiles),
                row = (row_tiles - 1 - rest(tile, row_tiles)) * P::kTileRows;
    const int share = blockIdx.x % P::kSplit, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int warp_row = warp % P::kRowWarps * kRowTiles * 16, key_warp = warp / P::kRowWarps;
    char* queries = dynamic_shared_memory();
    char* slots = queries + P::kTileRows * kKeyPitch;

    wait_for_previous();
    fetch_lines<typename P::Queries, P::kTileRows, P::kDepth, kKeyPitch>(p, queries, batch, row,
                                                                         P::rows(p));
    const Index seen = keys_seen<P, P::kThreads>(p, batch, row),
                each = ceil_div<Index>(seen, 16 * P::kSplit) * 16;
    const Index first_key = share * each, end_key = minimum<Index>(first_key + each, seen);
    const auto fetch = [&](Index step) {
      const Index key = first_key + step * P::kTileKeys;
      char* slot = slots + rest(step, P::kSlots) * kSlotBytes;
      if (key < end_key) {
        fetch_lines<typename P::Keys, P::kTileKeys, P::kDepth, kKeyPitch>(p, slot, batch, key,
                                                                          end_key);
        fetch_lines<typename P::Values, P::kTileKeys, P::kColumns, kValuePitch>(
            p, slot + P::kTileKeys * kKeyPitch, batch, key, end_key);
      }
      commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < P::kAhead; ++step) fetch(step);

    u32 own_queries[kRowTiles][kDepthSteps][4];
    f32 results[kRowTiles][kValueTiles][4] = {};
    OnlineSoftmax softmax[kRowTiles];
#pragma unroll 1
    for (Index step = 0; first_key + step * P::kTileKeys < end_key; ++step) {
      wait_for_copies<P::kAhead - 1>();
      __syncthreads();
      fetch(step + P::kAhead);
      if (step == 0) {
#pragma unroll
        for (int n = 0; n < kRowTiles * kDepthSteps; ++n) {
          const int i = n / kDepthSteps, k = n % kDepthSteps;
          load_matrices<false>(
              own_queries[i][k],
              queries + (warp_row + i * 16 + lane % 16) * kKeyPitch + k * 32 + lane / 16 * 16);
        }
      }
      const Index key = first_key + step * P::kTileKeys + key_warp * kWarpKeys;
      if (key >= end_key || row + warp_row >= P::rows(p)) continue;
      const char* slot = slots + rest(step, P::kSlots) * kSlotBytes;
      f32 scores[kRowTiles][kWarpKeys / 8][4] = {};
      score(scores, own_queries, slot + key_warp * kWarpKeys * kKeyPitch);
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        adjust_scores<P>(p, scores[i], batch, row + warp_row + i * 16, key, end_key);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const f32 shrink =
              softmax[i].template update<kScalesFirst<P>>(scores[i], half, kSoftmaxRate<P>);
#pragma unroll
          for (int n = 0; n < 2 * kValueTiles; ++n) results[i][n / 2][2 * half + n % 2] *= shrink;
        }
      }
      mix(results, scores, slot + P::kTileKeys * kKeyPitch + key_warp * kWarpKeys * kValuePitch);
    }

    TileEpilogue<P, P::kTileRows, P::kColumns, P::kThreads * P::kSplit> epilogue(
        p, share * P::kThreads + threadIdx.x, batch, row, 0, P::rows(p), P::kColumns);
    epilogue.load_first_batch();
    wait_for_copies<0>();
    __syncthreads();
    f32* staged = reinterpret_cast<f32*>(queries);
    stage(results, softmax, staged + (key_warp * P::kTileRows + warp_row) * kResultPitch);
    meet<P::kSplit>();
    epilogue.finish([&](int r, int c) { return merge(staged + r * kResultPitch, c); });
    if constexpr (P::kSplit > 1)
      meet<P::kSplit>();  // No block may leave while another reads its memory.
  }

 private:
  template <class Operand, int Lines, int Width, int Pitch>
  static FLY_INLINE void fetch_lines(const Params& p, char* to, Index batch, Index first,
                                     Index end) {
    constexpr int kRuns = Pitch / 16 - 1;
#pragma unroll
    for (int base = 0; base < Lines * kRuns; base += P::kThreads) {
      const u32 i = base + threadIdx.x;
      const int line = i / kRuns, run = i % kRuns;
      if (line < Lines)
        fetch_run<Operand>(p, to + line * Pitch + run * 16, batch, first + line, run,
                           first + line < end && run * 8 < Width);
    }
  }

  static FLY_INLINE void score(f32 (&scores)[kRowTiles][kWarpKeys / 8][4],
                               const u32 (&queries)[kRowTiles][kDepthSteps][4], const char* keys) {
    keys += threadIdx.x % 16 * kKeyPitch + threadIdx.x % 32 / 16 * 16;
#pragma unroll
    for (int n = 0; n < kDepthSteps * kWarpKeys / 16; ++n) {
      const int k = n / (kWarpKeys / 16), j = n % (kWarpKeys / 16);
      u32 b[4];
      load_matrices<false>(b, keys + j * 16 * kKeyPitch + k * 32);
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        multiply_tiles<Element>(scores[i][2 * j], queries[i][k], b[0], b[2]);
        multiply_tiles<Element>(scores[i][2 * j + 1], queries[i][k], b[1], b[3]);
      }
    }
  }

  static FLY_INLINE void mix(f32 (&results)[kRowTiles][kValueTiles][4],
                             const f32 (&weights)[kRowTiles][kWarpKeys / 8][4],
                             const char* values) {
    values += threadIdx.x % 16 * kValuePitch + threadIdx.x % 32 / 16 * 16;
#pragma unroll
    for (int k = 0; k < kWarpKeys / 16; ++k) {
      u32 a[kRowTiles][4];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) to_operand<Element>(a[i], weights[i], k);
#pragma unroll
      for (int j = 0; j < kValueTiles; j += 2) {
        u32 b[4];
        load_matrices<true>(b, values + k * 16 * kValuePitch + j * 16);
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          multiply_tiles<Element>(results[i][j], a[i], b[0], b[1]);
          if (j + 1 < kValueTiles) multiply_tiles<Element>(results[i][j + 1], a[i], b[2], b[3]);
        }
      }
    }
  }

  static FLY_INLINE void stage(const f32 (&results)[kRowTiles][kValueTiles][4],
                               const OnlineSoftmax (&softmax)[kRowTiles], f32* corner) {
#pragma unroll
    for (int n = 0; n < kRowTiles * 2; ++n) {
      const int i = n / 2, half = n % 2;
      f32* line = corner + (n * 8 + threadIdx.x % 32 / 4) * kResultPitch;
#pragma unroll
      for (int j = 0; j < kValueTiles; ++j)
        store(line + j * 8 + threadIdx.x % 4 * 2,
              pack<f32, 2>({results[i][j][2 * half], results[i][j][2 * half + 1]}));
      const f32 total = softmax[i].row_total(half);
      if (threadIdx.x % 4 == 0)
        store(line + P::kColumns, pack<f32, 2>({softmax[i].peak[half], total}));
    }
  }

  /// One run of a query's result, from the parts that all warps and blocks staged for it.
  static FLY_INLINE Sums<f32, P::kWidth> merge(const f32* own_line, int column) {
    constexpr int kParts = P::kSplit * P::kKeyWarps;
    const auto part = [&](int i) {
      return in_block<P::kSplit>(own_line + i % P::kKeyWarps * P::kTileRows * kResultPitch,
                                 i / P::kKeyWarps);
    };
    f32 peak = -infinity(), total = 0;
#pragma unroll
    for (int i = 0; i < kParts; ++i) peak = fmaxf(peak, part(i)[P::kColumns]);
    Sums<f32, P::kWidth> merged = {};
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const Pack<f32, 2> statistics = load<2>(part(i) + P::kColumns);
      const Pack<f32, P::kWidth> values = load<P::kWidth>(part(i) + column);
      const f32 weight = kParts == 1 || peak == -infinity()
                             ? 1
                             : quick_exp2((statistics[0] - peak) * kSoftmaxRate<P>);
      total = multiply_add(statistics[1], weight, total);
#pragma unroll
      for (int c = 0; c < P::kWidth; ++c)
        merged.values[c] = multiply_add(values[c], weight, merged[c]);
    }
    const f32 share = share_of(total);
#pragma unroll
    for (f32& value : merged.values) value = cast<Element>(value * share);
    return merged;
  }
};

}  // namespace fly

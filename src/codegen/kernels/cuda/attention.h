// Attention for any GPU from sm_80, with an online softmax.
//
// Warps split a block's queries, and also its keys, which keeps a few queries from leaving the chip
// idle. On sm_90 the blocks of a cluster can split the keys again, and send their results to the
// first. After their first step, they read no key past the last that a causal or per-key mask lets
// through.
//
// `P` has the operand hooks `Queries`, `Keys` and `Values`, and `bias(p, batch, query, key)`.
#pragma once

#include "cuda/hopper.h"
#include "cuda/softmax.h"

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

    const int own_rows = minimum<Index>(P::rows(p) - row, P::kTileRows);
    __shared__ Barrier received;
    if constexpr (P::kSplit > 1) {
      if (threadIdx.x == 0 && share == 0) {
        received.start(1);
        received.arrive_expecting((P::kSplit - 1) * own_rows * (P::kColumns + 2) * 4);
      }
      announce_barriers();
    }

    Index end_key = keys_in_reach<P>(p, row);
    const auto first_key = [&](Index step) { return (step * P::kSplit + share) * P::kTileKeys; };
    const auto fetch = [&](Index step) {
      const Index key = first_key(step);
      char* slot = slots + rest(step, P::kSlots) * kSlotBytes;
      if (key < end_key) {
        fetch_lines<typename P::Keys, P::kTileKeys, P::kDepth, kKeyPitch>(p, slot, batch, key,
                                                                          end_key);
        fetch_lines<typename P::Values, P::kTileKeys, P::kColumns, kValuePitch>(
            p, slot + P::kTileKeys * kKeyPitch, batch, key, end_key);
      }
      commit_copies();
    };
    // A cache comes from memory. L2 is coherent, so the previous kernel may still be writing it.
    prefetch_lines<typename P::Keys, P::kDepth>(p, batch, first_key(0), end_key);
    prefetch_lines<typename P::Values, P::kColumns>(p, batch, first_key(0), end_key);
    wait_for_previous();
    end_key = keys_seen<P, P::kThreads>(p, batch, row, [&] {
      fetch_lines<typename P::Queries, P::kTileRows, P::kDepth, kKeyPitch>(p, queries, batch, row,
                                                                           P::rows(p));
      fetch(0);
    });
#pragma unroll 1
    for (int step = 1; step < P::kAhead; ++step) fetch(step);

    u32 own_queries[kRowTiles][kDepthSteps][4];
    f32 results[kRowTiles][kValueTiles][4] = {};
    OnlineSoftmax softmax[kRowTiles];
#pragma unroll 1
    for (Index step = 0; first_key(step) < end_key; ++step) {
      const Index key = first_key(step) + key_warp * kWarpKeys;
      f32 biases[kWarpKeys / 4];  // Loads return in order, so these go before the next fetch.
#pragma unroll
      for (int i = 0; P::kBiasIsPerKey && i < kWarpKeys / 4; ++i)
        biases[i] = P::bias(p, batch, 0,
                            minimum<Index>(key + i / 2 * 8 + lane % 4 * 2 + i % 2, P::keys(p) - 1));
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
      if (key >= end_key || row + warp_row >= P::rows(p)) continue;
      const char* slot = slots + rest(step, P::kSlots) * kSlotBytes;
      f32 scores[kRowTiles][kWarpKeys / 8][4] = {};
      score(scores, own_queries, slot + key_warp * kWarpKeys * kKeyPitch);
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        if constexpr (P::kBiasIsPerKey) {
          scale_scores<P>(scores[i], [&](int, int own) { return biases[own / 8 * 2 + own % 2]; });
        } else {
          scale_scores<P>(p, scores[i], batch, row + warp_row + i * 16, key);
        }
        mask_scores<P>(scores[i], row + warp_row + i * 16, key, end_key);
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

    TileEpilogue<P, P::kMostRows, P::kColumns, P::kThreads> epilogue(p, threadIdx.x, batch, row, 0,
                                                                     P::rows(p), P::kColumns);
    epilogue.load_first_batch();
    wait_for_copies<0>();
    __syncthreads();
    stage(results, softmax, part(key_warp, warp_row));
    __syncthreads();
    if constexpr (P::kSplit > 1) {
      await_barriers();
      if (share > 0) return send(own_rows, part(P::kKeyWarps + share - 1, 0), received);
      received.wait(0);
    }
    epilogue.finish([&](int r, int c) {
      Merged<P::kWidth> all = merge<P::kKeyWarps + P::kSplit - 1, P::kWidth>(r, c);
      const f32 scale = share_of(all.total);
#pragma unroll
      for (f32& value : all.sums.values) value = cast<Element>(value * scale);
      return all.sums;
    });
  }

 private:
  /// A row of the i-th partial result: those of this block's warps, then those of other blocks.
  static FLY_INLINE f32* part(int i, int row) {
    f32* start = reinterpret_cast<f32*>(dynamic_shared_memory());
    return start + row * kResultPitch +
           (i < P::kKeyWarps ? i * P::kTileRows * kResultPitch
                             : P::kInbox / 4 + (i - P::kKeyWarps) * P::kMostRows * kResultPitch);
  }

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

  template <class Operand, int Width>
  static FLY_INLINE void prefetch_lines(const Params& p, Index batch, Index first, Index end) {
    if constexpr (Operand::kCopies) {
      constexpr int kPieces = ceil_div(Width, 64);
#pragma unroll 1
      for (u32 i = threadIdx.x; i < P::kTileKeys * kPieces; i += P::kThreads) {
        if (first + i / kPieces < end)
          prefetch_to_l2(Operand::source(p, batch, first + i / kPieces, i % kPieces * 8).address);
      }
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
    for (int n = 0; n < kRowTiles * 2 && n * 8 < P::kMostRows; ++n) {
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

  template <int Width>
  struct Merged {
    Sums<f32, Width> sums = {};
    f32 peak = -infinity(), total = 0;
  };

  /// One run of a query's result, from the first `Parts` partial ones.
  template <int Parts, int Width>
  static FLY_INLINE Merged<Width> merge(int row, int column) {
    Merged<Width> all;
#pragma unroll
    for (int i = 0; i < Parts; ++i) all.peak = fmaxf(all.peak, part(i, row)[P::kColumns]);
#pragma unroll
    for (int i = 0; i < Parts; ++i) {
      const Pack<f32, 2> statistics = load<2>(part(i, row) + P::kColumns);
      const Pack<f32, Width> values = load<Width>(part(i, row) + column);
      const f32 weight = Parts == 1 || all.peak == -infinity()
                             ? 1
                             : quick_exp2((statistics[0] - all.peak) * kSoftmaxRate<P>);
      all.total = multiply_add(statistics[1], weight, all.total);
#pragma unroll
      for (int c = 0; c < Width; ++c)
        all.sums.values[c] = multiply_add(values[c], weight, all.sums[c]);
    }
    return all;
  }

  static FLY_INLINE void send(u32 rows, f32* to, const Barrier& received) {
    for (u32 i = threadIdx.x; i < rows * (P::kColumns / 2); i += P::kThreads) {
      const u32 row = i / (P::kColumns / 2), column = i % (P::kColumns / 2) * 2;
      const Merged<2> own = merge<P::kKeyWarps, 2>(row, column);
      f32* line = to + row * kResultPitch;
      send_to_first_block(line + column, own.sums[0], own.sums[1], received);
      if (column == 0) send_to_first_block(line + P::kColumns, own.peak, own.total, received);
    }
  }
};

}  // namespace fly

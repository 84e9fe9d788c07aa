// Attention for any GPU from sm_80, with an online softmax, `cp.async` and `mma.sync`.
//
// Warps split a block's queries, and also its keys, so that decoding's few queries do not leave the
// GPU idle. From sm_90 the blocks of a cluster can split the keys again (split-KV), and send their
// partial results to block 0 through distributed shared memory. After its first step, a block reads
// no key past the last that its key ranges or a per-key mask let through.
#pragma once

#include "cuda/hopper.h"
#include "cuda/softmax.h"

namespace fly {

template <class P>
concept AttentionProblem =
    AttentionShape<P> && ThreadLoaded<typename P::Q, typename P::Params> &&
    ThreadLoaded<typename P::K, typename P::Params> &&
    ThreadLoaded<typename P::V, typename P::Params> && requires {
      P::kWarpsM;          // The warps that split a tile's queries, into multiples of 16.
      P::kWarpsN;          // The warps that split a step's keys, likewise.
      P::kSplitKv;         // The blocks of a cluster, which take steps in turn.
      P::kPrefetch;        // How many steps ahead K and V are loaded.
      P::kMaxM;            // The most queries that a tile has in any call.
      P::kPrefetchesToL2;  // The keys' addresses and ranges are known before the PDL wait.
    };

template <AttentionProblem P>
class Attention {
  using Params = typename P::Params;
  using Element = typename P::Element;

  static constexpr int kHeadDimV = P::kHeadDimV, kWarpN = P::kTileN / P::kWarpsN;
  /// A warp's MMAs along its queries, along the head dimension in Q K^T, and along that in P V.
  static constexpr int kMmasM = P::kTileM / P::kWarpsM / 16, kMmasD = ceil_div(P::kHeadDim, 16),
                       kMmasV = kHeadDimV / 8;
  using Scores = f32[kMmasM][kWarpN / 8][4];
  using Output = f32[kMmasM][kMmasV][4];
  using FragmentsQ = u32[kMmasM][kMmasD][4];

  // In the main loop, shared memory holds Q and then the stages, each K and then V. Their lines are
  // padded by a chunk against bank conflicts.
  static constexpr int kPitchQK = kMmasD * 32 + 16, kPitchV = ceil_div(kHeadDimV, 16) * 32 + 16;
  static constexpr int kStageBytes = P::kTileN * (kPitchQK + kPitchV);
  // Then the warps' partial results replace them: rows of floats, each O, the row max and the row
  // sum. Those of other blocks may arrive at any time, so their inbox follows both.
  static constexpr int kPitchO = kHeadDimV + 8;
  static constexpr int kMainLoopBytes = P::kTileM * kPitchQK + P::kStages * kStageBytes,
                       kPartialBytes = P::kWarpsN * P::kTileM * kPitchO * sizeof(f32);
  static constexpr int kOffsetInbox = larger(kMainLoopBytes, kPartialBytes);

 public:
  static constexpr int kSharedBytes =
      kOffsetInbox + (P::kSplitKv - 1) * P::kMaxM * kPitchO * sizeof(f32);

  static FLY_INLINE void run(const Params& p) {
    pdl_launch_dependents();
    const Index tiles_m = ceil_div<Index>(P::queries(p), P::kTileM),
                tile = blockIdx.x / P::kSplitKv;
    // Later queries see more keys under a causal mask, so they go first.
    const Index batch = quotient(tile, tiles_m),
                m0 = (tiles_m - 1 - remainder(tile, tiles_m)) * P::kTileM;
    const int rank = blockIdx.x % P::kSplitKv, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int warp_m = warp % P::kWarpsM * kMmasM * 16, key_warp = warp / P::kWarpsM;
    char* tile_q = dynamic_shared_memory();
    char* stages = tile_q + P::kTileM * kPitchQK;

    const int rows = minimum<Index>(P::queries(p) - m0, P::kTileM);
    __shared__ Mbarrier inbox_full;
    if constexpr (P::kSplitKv > 1) {
      if (threadIdx.x == 0 && rank == 0) {
        inbox_full.init(1);
        inbox_full.arrive_expect_tx((P::kSplitKv - 1) * rows * (kHeadDimV + 2) * 4);
      }
      fence_mbarrier_init();
      cluster_arrive_relaxed();
    }

    if constexpr (!P::kPrefetchesToL2) pdl_wait();
    const KeyRange range = key_range<P>(p, batch, m0, m0 + P::kTileM - 1);
    Index key_end = range.end;
    const auto first_key = [&](Index step) {
      return range.begin + (step * P::kSplitKv + rank) * P::kTileN;
    };
    const auto load_kv = [&](Index step) {
      const Index n0 = first_key(step);
      char* stage = stages + remainder(step, P::kStages) * kStageBytes;
      if (n0 < key_end) {
        load_tile<typename P::K, P::kTileN, P::kHeadDim, kPitchQK>(p, stage, batch, n0, key_end);
        load_tile<typename P::V, P::kTileN, kHeadDimV, kPitchV>(p, stage + P::kTileN * kPitchQK,
                                                                batch, n0, key_end);
      }
      cp_async_commit();
    };
    // A KV cache comes from DRAM. L2 is coherent, so it may be prefetched there before the PDL
    // wait, even while the previous kernel writes to it.
    if constexpr (P::kPrefetchesToL2) {
      prefetch_tile<typename P::K, P::kHeadDim>(p, batch, first_key(0), key_end);
      prefetch_tile<typename P::V, kHeadDimV>(p, batch, first_key(0), key_end);
      pdl_wait();
    }
    key_end = unmasked_key_end<P, P::kThreads>(p, batch, range.end, [&] {
      load_tile<typename P::Q, P::kTileM, P::kHeadDim, kPitchQK>(p, tile_q, batch, m0,
                                                                 P::queries(p));
      load_kv(0);
    });
#pragma unroll 1
    for (int step = 1; step < P::kPrefetch; ++step) load_kv(step);

    FragmentsQ q;
    Output o = {};
    OnlineSoftmax softmax[kMmasM];
#pragma unroll 1
    for (Index step = 0; first_key(step) < key_end; ++step) {
      const Index n0 = first_key(step) + key_warp * kWarpN;
      f32 biases[kWarpN / 4];  // Loads return in order, so these go before the next K and V.
#pragma unroll
      for (int i = 0; P::kBiasIsPerKey && i < kWarpN / 4; ++i)
        biases[i] = P::bias(p, batch, 0,
                            minimum<Index>(n0 + i / 2 * 8 + lane % 4 * 2 + i % 2, P::keys(p) - 1));
      cp_async_wait<P::kPrefetch - 1>();
      __syncthreads();
      load_kv(step + P::kPrefetch);
      if (step == 0) {
#pragma unroll
        for (int n = 0; n < kMmasM * kMmasD; ++n) {
          const int i = n / kMmasD, k = n % kMmasD;
          ldmatrix<false>(
              q[i][k], tile_q + (warp_m + i * 16 + lane % 16) * kPitchQK + k * 32 + lane / 16 * 16);
        }
      }
      if (n0 >= key_end || m0 + warp_m >= P::queries(p)) continue;
      const char* stage = stages + remainder(step, P::kStages) * kStageBytes;
      Scores s = {};
      multiply_qk(s, q, stage + key_warp * kWarpN * kPitchQK);
#pragma unroll
      for (int i = 0; i < kMmasM; ++i) {
        const Index first_query = m0 + warp_m + i * 16;
        if constexpr (P::kBiasIsPerKey) {
          modify_scores<P>(p, s[i], batch, first_query, n0,
                           [&](Index, Index, int n) { return biases[n / 8 * 2 + n % 2]; });
        } else {
          modify_scores<P>(p, s[i], batch, first_query, n0);
        }
        mask_scores<P>(p, s[i], batch, first_query, n0, key_end);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const f32 rescale =
              softmax[i].template update<kScalesFirst<P>>(s[i], half, kLog2Scale<P>);
#pragma unroll
          for (int n = 0; n < 2 * kMmasV; ++n) o[i][n / 2][2 * half + n % 2] *= rescale;
        }
      }
      multiply_pv(o, s, stage + P::kTileN * kPitchQK + key_warp * kWarpN * kPitchV);
    }

    TileEpilogue<P, P::kMaxM, kHeadDimV, P::kThreads> epilogue(p, threadIdx.x, batch, m0, 0,
                                                               P::queries(p), kHeadDimV);
    epilogue.prefetch();
    cp_async_wait<0>();
    __syncthreads();
    store_partial(o, softmax, partial_row(key_warp, warp_m));
    __syncthreads();
    if constexpr (P::kSplitKv > 1) {
      cluster_wait();
      if (rank > 0) return send_to_rank_0(rows, partial_row(P::kWarpsN + rank - 1, 0), inbox_full);
      inbox_full.wait(0);
    }
    constexpr int kPartials = P::kWarpsN + P::kSplitKv - 1;
    const auto output_at = [&](int m, int column) {
      Combined<P::kEpilogueWidth> all = combine<kPartials, P::kEpilogueWidth>(m, column);
      const f32 scale = inverse_row_sum(all.row_sum);
#pragma unroll
      for (f32& value : all.o.values) value = cast<Element>(value * scale);
      return all.o;
    };
    const auto log_sum_exp_at = [&](int m) {
      const Combined<2> all = combine<kPartials, 2>(m, 0);
      return log_sum_exp<P>(all.row_max, all.row_sum);
    };
    epilogue.apply(output_at, LogSumExps<P, decltype(log_sum_exp_at)>{log_sum_exp_at});
  }

 private:
  /// Row `m` of the i-th partial result: first those of this block's warps, then the inbox.
  static FLY_INLINE f32* partial_row(int i, int m) {
    f32* start = reinterpret_cast<f32*>(dynamic_shared_memory());
    return start + m * kPitchO +
           (i < P::kWarpsN ? i * P::kTileM * kPitchO
                           : kOffsetInbox / 4 + (i - P::kWarpsN) * P::kMaxM * kPitchO);
  }

  /// Starts loading `Lines` lines from `first` on. What lies past `end` or `HeadDim` becomes zeros.
  template <class Operand, int Lines, int HeadDim, int Pitch>
  static FLY_INLINE void load_tile(const Params& p, char* to, Index batch, Index first, Index end) {
    constexpr int kLineChunks = Pitch / 16 - 1;
#pragma unroll
    for (int base = 0; base < Lines * kLineChunks; base += P::kThreads) {
      const u32 i = base + threadIdx.x;
      const int line = i / kLineChunks, chunk = i % kLineChunks;
      if (line < Lines)
        load_chunk<Operand>(p, to + line * Pitch + chunk * 16, batch, first + line, chunk,
                            first + line < end && chunk * 8 < HeadDim);
    }
  }

  /// One step of K or V into L2, by one request for every 128 bytes.
  template <class Operand, int HeadDim>
  static FLY_INLINE void prefetch_tile(const Params& p, Index batch, Index first, Index end) {
    if constexpr (Operand::kCopies) {
      constexpr int kPerKey = ceil_div(HeadDim, 64);
#pragma unroll 1
      for (u32 i = threadIdx.x; i < P::kTileN * kPerKey; i += P::kThreads) {
        if (first + i / kPerKey < end)
          prefetch_to_l2(Operand::source(p, batch, first + i / kPerKey, i % kPerKey * 8).address);
      }
    }
  }

  static FLY_INLINE void multiply_qk(Scores& s, const FragmentsQ& q, const char* tile_k) {
    tile_k += threadIdx.x % 16 * kPitchQK + threadIdx.x % 32 / 16 * 16;
#pragma unroll
    for (int n = 0; n < kMmasD * kWarpN / 16; ++n) {
      const int k = n / (kWarpN / 16), j = n % (kWarpN / 16);
      u32 b[4];
      ldmatrix<false>(b, tile_k + j * 16 * kPitchQK + k * 32);
#pragma unroll
      for (int i = 0; i < kMmasM; ++i) {
        mma<Element>(s[i][2 * j], q[i][k], b[0], b[2]);
        mma<Element>(s[i][2 * j + 1], q[i][k], b[1], b[3]);
      }
    }
  }

  static FLY_INLINE void multiply_pv(Output& o, const Scores& probabilities, const char* tile_v) {
    tile_v += threadIdx.x % 16 * kPitchV + threadIdx.x % 32 / 16 * 16;
#pragma unroll
    for (int k = 0; k < kWarpN / 16; ++k) {
      u32 a[kMmasM][4];
#pragma unroll
      for (int i = 0; i < kMmasM; ++i) to_fragment<Element>(a[i], probabilities[i], k);
#pragma unroll
      for (int j = 0; j < kMmasV; j += 2) {
        u32 b[4];
        ldmatrix<true>(b, tile_v + k * 16 * kPitchV + j * 16);
#pragma unroll
        for (int i = 0; i < kMmasM; ++i) {
          mma<Element>(o[i][j], a[i], b[0], b[1]);
          if (j + 1 < kMmasV) mma<Element>(o[i][j + 1], a[i], b[2], b[3]);
        }
      }
    }
  }

  static FLY_INLINE void store_partial(const Output& o, const OnlineSoftmax (&softmax)[kMmasM],
                                       f32* first_row) {
#pragma unroll
    for (int n = 0; n < kMmasM * 2 && n * 8 < P::kMaxM; ++n) {
      const int i = n / 2, half = n % 2;
      f32* row = first_row + (n * 8 + threadIdx.x % 32 / 4) * kPitchO;
#pragma unroll
      for (int j = 0; j < kMmasV; ++j)
        store(row + j * 8 + threadIdx.x % 4 * 2,
              pack<f32, 2>({o[i][j][2 * half], o[i][j][2 * half + 1]}));
      const f32 row_sum = softmax[i].full_row_sum(half);
      if (threadIdx.x % 4 == 0)
        store(row + kHeadDimV, pack<f32, 2>({softmax[i].row_max[half], row_sum}));
    }
  }

  template <int Width>
  struct Combined {
    AccRun<f32, Width> o = {};
    f32 row_max = -infinity(), row_sum = 0;
  };

  /// One run of a row, from the first `Partials` partial results, rescaled to their common max.
  template <int Partials, int Width>
  static FLY_INLINE Combined<Width> combine(int m, int column) {
    Combined<Width> all;
#pragma unroll
    for (int i = 0; i < Partials; ++i)
      all.row_max = fmaxf(all.row_max, partial_row(i, m)[kHeadDimV]);
#pragma unroll
    for (int i = 0; i < Partials; ++i) {
      const Pack<f32, 2> max_and_sum = load<2>(partial_row(i, m) + kHeadDimV);
      const Pack<f32, Width> o = load<Width>(partial_row(i, m) + column);
      const f32 rescale = Partials == 1 || all.row_max == -infinity()
                              ? 1
                              : fast_exp2((max_and_sum[0] - all.row_max) * kLog2Scale<P>);
      all.row_sum = multiply_add(max_and_sum[1], rescale, all.row_sum);
#pragma unroll
      for (int c = 0; c < Width; ++c) all.o.values[c] = multiply_add(o[c], rescale, all.o[c]);
    }
    return all;
  }

  /// Combines the partial results of this block's warps into its place `to` in block 0's inbox.
  static FLY_INLINE void send_to_rank_0(u32 rows, f32* to, const Mbarrier& inbox_full) {
    for (u32 i = threadIdx.x; i < rows * (kHeadDimV / 2); i += P::kThreads) {
      const u32 m = i / (kHeadDimV / 2), column = i % (kHeadDimV / 2) * 2;
      const Combined<2> own = combine<P::kWarpsN, 2>(m, column);
      f32* row = to + m * kPitchO;
      st_async_to_rank_0(row + column, own.o[0], own.o[1], inbox_full);
      if (column == 0) st_async_to_rank_0(row + kHeadDimV, own.row_max, own.row_sum, inbox_full);
    }
  }
};

}  // namespace fly

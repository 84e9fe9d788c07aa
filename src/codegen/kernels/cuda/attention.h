// Attention for any GPU from sm_80, with an online softmax, `cp.async` and `mma.sync`.
//
// Warps split a block's queries, and also its keys, so that decoding's few queries do not leave the
// GPU idle. From sm_90 the blocks of a cluster can split the keys again (split-KV), and send their
// partial results to block 0 through distributed shared memory. After its first step, a block reads
// no key past the last that its key ranges or a per-key mask let through.
//
// Float32 takes three TF32 MMAs for each product. A KV cache of bytes is widened in registers. For
// heads too wide for a warp's registers, as in MLA, Q stays in shared memory and two warps split O.
#pragma once

#include "cuda/hopper.h"
#include "cuda/softmax.h"

namespace fly {

template <class P>
concept AttentionProblem =
    AttentionShape<P> && ThreadLoaded<typename P::Q, typename P::Params> &&
    ThreadLoaded<typename P::K, typename P::Params> &&
    ThreadLoaded<typename P::V, typename P::Params> && requires {
      typename P::KvElement;  // `Element`, or beside half precision a type of one byte.
      P::kAllowsTf32;         // Float32 operands may be rounded, for a single MMA.
      P::kWarpsM;             // The warps that split a tile's queries, into multiples of 16.
      P::kWarpsN;             // The warps that split a step's keys, likewise.
      P::kWarpsV;             // The warps that split V's columns. Each computes the same scores.
      P::kQInRegisters;       // Else each step reads it from shared memory.
      P::kVIsInK;             // V is the first columns of K, and is not loaded again.
      P::kSplitKv;            // The blocks of a cluster, which take steps in turn.
      P::kPrefetch;           // How many steps ahead K and V are loaded.
      P::kMaxM;               // The most queries that a tile has in any call.
      P::kPrefetchesToL2;     // The keys' addresses and ranges are known before the PDL wait.
    };

template <AttentionProblem P>
class Attention {
  using Params = typename P::Params;
  using Element = typename P::Element;
  using KvElement = typename P::KvElement;

  static constexpr int kHeadDimV = P::kHeadDimV, kWarpN = P::kTileN / P::kWarpsN;
  /// A warp's MMAs along its queries, along the head dimension in Q K^T, and along that in P V.
  static constexpr int kMmasM = P::kTileM / P::kWarpsM / 16,
                       kMmasD = ceil_div<int>(P::kHeadDim * sizeof(Element), 32),
                       kMmasV = kHeadDimV / P::kWarpsV / 8;
  using Scores = f32[kMmasM][kWarpN / 8][4];
  using Output = f32[kMmasM][kMmasV][4];
  using FragmentsQ = u32[kMmasM][kMmasD][4];

  // In the main loop, shared memory holds Q and then the stages, each K and then V. Their lines are
  // padded by a chunk against bank conflicts.
  static constexpr int kBytesQ = P::kHeadDim * sizeof(Element),
                       kBytesK = P::kHeadDim * sizeof(KvElement),
                       kBytesV = kHeadDimV * sizeof(KvElement);
  static constexpr int kPitchQ = kMmasD * 32 + 16, kPitchK = ceil_div(kBytesK, 32) * 32 + 16,
                       kPitchV = P::kVIsInK ? kPitchK : ceil_div(kBytesV, 32) * 32 + 16;
  static constexpr int kOffsetV = P::kVIsInK ? 0 : P::kTileN * kPitchK,
                       kStageBytes = kOffsetV + P::kTileN * kPitchV;
  // Then the warps' partial results replace them: rows of floats, each O, the row max and the row
  // sum. Those of other blocks may arrive at any time, so their inbox follows both.
  static constexpr int kPitchO = kHeadDimV + 8;
  static constexpr int kMainLoopBytes = P::kTileM * kPitchQ + P::kStages * kStageBytes,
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
    const int warp_m = warp % P::kWarpsM * kMmasM * 16, key_warp = warp / P::kWarpsM % P::kWarpsN,
              warp_column = warp / (P::kWarpsM * P::kWarpsN) * kMmasV * 8;
    char* tile_q = dynamic_shared_memory();
    char* stages = tile_q + P::kTileM * kPitchQ;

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
    const TileKeys range = TileKeys::of<P, P::kMaxM>(p, batch, m0);
    Index key_end = range.end;
    const auto first_key = [&](Index step) {
      return range.begin + (step * P::kSplitKv + rank) * P::kTileN;
    };
    const auto load_kv = [&](Index step) {
      const Index n0 = first_key(step);
      char* stage = stages + remainder(step, P::kStages) * kStageBytes;
      if (n0 < key_end) {
        load_tile<typename P::K, P::kTileN, kBytesK, kPitchK>(p, stage, batch, n0, key_end);
        if constexpr (!P::kVIsInK)
          load_tile<typename P::V, P::kTileN, kBytesV, kPitchV>(p, stage + kOffsetV, batch, n0,
                                                                key_end);
      }
      cp_async_commit();
    };
    // A KV cache comes from DRAM. L2 is coherent, so it may be prefetched there before the PDL
    // wait, even while the previous kernel writes to it.
    if constexpr (P::kPrefetchesToL2) {
      prefetch_tile<typename P::K, kBytesK>(p, batch, first_key(0), key_end);
      prefetch_tile<typename P::V, kBytesV>(p, batch, first_key(0), key_end);
      pdl_wait();
    }
    key_end = unmasked_key_end<P, P::kThreads>(p, batch, range, [&] {
      load_tile<typename P::Q, P::kTileM, kBytesQ, kPitchQ>(p, tile_q, batch, m0, P::queries(p));
      load_kv(0);
    });
#pragma unroll 1
    for (int step = 1; step < P::kPrefetch; ++step) load_kv(step);

    FragmentsQ q;
    Output o = {};
    OnlineSoftmax softmax[kMmasM];
    ScoreRows<P> score_rows[kMmasM];
#pragma unroll
    for (int i = 0; i < kMmasM; ++i) score_rows[i] = {p, batch, m0 + warp_m + i * 16};
#pragma unroll 1
    for (Index step = 0; first_key(step) < key_end; ++step) {
      const Index n0 = first_key(step) + key_warp * kWarpN;
      f32 biases[kWarpN / 4];  // Loads return in order, so these go before the next K and V.
#pragma unroll
      for (int i = 0; P::kBiasIsPerKey && i < kWarpN / 4; ++i)
        biases[i] = P::bias(
            p, batch, 0, minimum<Index>(n0 + i / 2 * 8 + lane % 4 * 2 + i % 2, P::keys(p) - 1), {});
      cp_async_wait<P::kPrefetch - 1>();
      __syncthreads();
      load_kv(step + P::kPrefetch);
#pragma unroll
      for (int k = 0; P::kQInRegisters && k < kMmasD; ++k) {
        if (step == 0) read_q(q, k, tile_q + warp_m * kPitchQ);
      }
      if (n0 >= key_end || m0 + warp_m >= P::queries(p)) continue;
      const char* stage = stages + remainder(step, P::kStages) * kStageBytes;
      Scores s = {};
      multiply_qk(s, q, tile_q + warp_m * kPitchQ, stage + key_warp * kWarpN * kPitchK);
#pragma unroll
      for (int i = 0; i < kMmasM; ++i) {
        score_rows[i].modify(
            p, s[i], n0, [](int, int) { return 0.0F; },
            [&](int n) { return biases[n / 8 * 2 + n % 2]; });
        score_rows[i].mask(p, s[i], n0, key_end);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const f32 rescale =
              softmax[i].template update<kScalesFirst<P>>(s[i], half, kLog2Scale<P>);
#pragma unroll
          for (int n = 0; n < 2 * kMmasV; ++n) o[i][n / 2][2 * half + n % 2] *= rescale;
        }
      }
      multiply_pv(o, s,
                  stage + kOffsetV + key_warp * kWarpN * kPitchV + warp_column * sizeof(KvElement));
    }

    TileEpilogue<P, P::kMaxM, kHeadDimV, P::kThreads> epilogue(p, threadIdx.x, batch, m0, 0,
                                                               P::queries(p), kHeadDimV);
    epilogue.prefetch();
    cp_async_wait<0>();
    __syncthreads();
    store_partial(o, softmax, partial_row(key_warp, warp_m), warp_column);
    __syncthreads();
    if constexpr (P::kSplitKv > 1) {
      cluster_wait();
      if (rank > 0) return send_to_rank_0(rows, partial_row(P::kWarpsN + rank - 1, 0), inbox_full);
      inbox_full.wait(0);
    }
    constexpr int kPartials = P::kWarpsN + P::kSplitKv - 1;
    const auto output_at = [&](int m, int column) {
      Combined<P::kEpilogueWidth> all = combine<kPartials, P::kEpilogueWidth>(m, column);
      const f32 scale = inverse_row_sum<P>(all.row_sum);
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

  /// Starts loading `Lines` lines from `first` on. What lies past `end` or `Bytes` becomes zeros.
  template <class Operand, int Lines, int Bytes, int Pitch>
  static FLY_INLINE void load_tile(const Params& p, char* to, Index batch, Index first, Index end) {
    constexpr int kLineChunks = Pitch / 16 - 1;
#pragma unroll
    for (int base = 0; base < Lines * kLineChunks; base += P::kThreads) {
      const u32 i = base + threadIdx.x;
      const int line = i / kLineChunks, chunk = i % kLineChunks;
      if (line < Lines)
        load_chunk<Operand>(p, to + line * Pitch + chunk * 16, batch, first + line, chunk,
                            first + line < end && chunk * 16 < Bytes);
    }
  }

  /// One step of K or V into L2, by one request for every 128 bytes.
  template <class Operand, int Bytes>
  static FLY_INLINE void prefetch_tile(const Params& p, Index batch, Index first, Index end) {
    if constexpr (Operand::kCopies) {
      constexpr int kPerKey = ceil_div(Bytes, 128);
#pragma unroll 1
      for (u32 i = threadIdx.x; i < P::kTileN * kPerKey; i += P::kThreads) {
        if (first + i / kPerKey < end)
          prefetch_to_l2(Operand::source(p, batch, first + i / kPerKey, i % kPerKey * 8).address);
      }
    }
  }

  /// The fragments of the `k`-th MMA along the head. `ldmatrix` gives a thread four neighbouring
  /// bytes of K, so Q's columns are permuted to match.
  static FLY_INLINE void read_q(FragmentsQ& q, int k, const char* rows) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kMmasM; ++i) {
      u32(&fragment)[4] = q[i][k];
      const char* first = rows + i * 16 * kPitchQ + k * 32;
      if constexpr (sizeof(KvElement) > 1) {
        ldmatrix<false>(fragment, first + lane % 16 * kPitchQ + lane / 16 * 16);
      } else {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Pack<u8, 8> four = load<8>(
              reinterpret_cast<const u8*>(first + (lane / 4 + half * 8) * kPitchQ + lane % 4 * 8));
          fragment[half] = four.words[0], fragment[half + 2] = four.words[1];
        }
      }
    }
  }

  /// Two of a register's four bytes of K or V, as `Element`s.
  static FLY_INLINE u32 widened_pair(u32 bytes, int low, int high) {
    const auto from_halves = [](u32 halves) {
      const Pack<f16, 2> two{{halves}};
      return kSame<Element, f16> ? halves : pair_of<Element>(two[0], two[1]);
    };
    if constexpr (kSame<KvElement, e5m2>)
      return from_halves(__byte_perm(bytes, 0, 0x404 + (low << 4) + (high << 12)));
#ifdef FLY_CONVERTS_E4M3
    if constexpr (kSame<KvElement, e4m3>) {
      u32 halves;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
          : "=r"(halves)
          : "h"(u16(__byte_perm(bytes, 0, low + (high << 4)))));
      return from_halves(halves);
    }
#endif
    const Pack<KvElement, 4> four{{bytes}};
    return pair_of<Element>(four[low], four[high]);
  }

  /// c += a b. A float32 is the sum of its nearest TF32 number and a rest. The product of two rests
  /// is below float32's rounding.
  static FLY_INLINE void multiply(f32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (kSame<Element, f32>) {
      const auto nearest = [](u32 x) {
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(x) : "f"(reinterpret<f32>(x)));
        return x;
      };
      const auto rest = [&](u32 x) {
        return reinterpret<u32>(reinterpret<f32>(x) - reinterpret<f32>(nearest(x)));
      };
      const u32 near_a[4] = {nearest(a[0]), nearest(a[1]), nearest(a[2]), nearest(a[3])};
      if constexpr (!P::kAllowsTf32) {
        mma<f32>(c, {rest(a[0]), rest(a[1]), rest(a[2]), rest(a[3])}, nearest(b0), nearest(b1));
        mma<f32>(c, near_a, rest(b0), rest(b1));
      }
      mma<f32>(c, near_a, nearest(b0), nearest(b1));
    } else {
      mma<Element>(c, a, b0, b1);
    }
  }

  static FLY_INLINE void multiply_qk(Scores& s, FragmentsQ& q, const char* rows_q,
                                     const char* tile_k) {
    constexpr int kMmasPerLoad = sizeof(Element) / sizeof(KvElement);
    tile_k += threadIdx.x % 16 * kPitchK + threadIdx.x % 32 / 16 * 16;
#pragma unroll
    for (int n = 0; n < kPitchK / 32 * kWarpN / 16; ++n) {
      const int k = n / (kWarpN / 16), j = n % (kWarpN / 16);
#pragma unroll
      for (int i = 0; !P::kQInRegisters && j == 0 && i < kMmasPerLoad; ++i)
        read_q(q, k * kMmasPerLoad + i, rows_q);
      u32 b[4];
      ldmatrix<false>(b, tile_k + j * 16 * kPitchK + k * 32);
#pragma unroll
      for (int i = 0; i < kMmasM; ++i) {
        if constexpr (sizeof(KvElement) > 1) {
          multiply(s[i][2 * j], q[i][k], b[0], b[2]);
          multiply(s[i][2 * j + 1], q[i][k], b[1], b[3]);
        } else {
#pragma unroll
          for (int m = 0; m < 4; ++m)
            multiply(s[i][2 * j + m % 2], q[i][2 * k + m / 2], widened_pair(b[m], 0, 1),
                     widened_pair(b[m], 2, 3));
        }
      }
    }
  }

  /// A thread's accumulators are an A fragment if the MMA takes the even keys first. Tensor cores
  /// truncate their sums, so each step's starts from 0.
  static FLY_INLINE void multiply_pv(Output& o, const Scores& probabilities, const char* tile_v)
    requires kSame<Element, f32>
  {
    const u32* v =
        reinterpret_cast<const u32*>(tile_v + threadIdx.x % 4 * 2 * kPitchV) + threadIdx.x % 32 / 4;
#pragma unroll
    for (int j = 0; j < kMmasV; ++j) {
      f32 sums[kMmasM][4] = {};
#pragma unroll
      for (int n = 0; n < kWarpN / 8 * kMmasM; ++n) {
        const int k = n / kMmasM, i = n % kMmasM;
        const auto p = [&](int at) { return reinterpret<u32>(probabilities[i][k][at]); };
        const u32* even = v + k * 8 * (kPitchV / 4) + j * 8;
        multiply(sums[i], {p(0), p(2), p(1), p(3)}, even[0], even[kPitchV / 4]);
      }
#pragma unroll
      for (int n = 0; n < 4 * kMmasM; ++n) o[n / 4][j][n % 4] += sums[n / 4][n % 4];
    }
  }

  /// Of each 16 columns of a V of bytes, one MMA takes the even ones and the next the odd ones.
  static FLY_INLINE void multiply_pv(Output& o, const Scores& probabilities, const char* tile_v)
    requires kIsHalf<Element>
  {
    constexpr int kPerLoad = 4 / sizeof(KvElement);
    tile_v += threadIdx.x % 16 * kPitchV + threadIdx.x % 32 / 16 * 16;
#pragma unroll
    for (int k = 0; k < kWarpN / 16; ++k) {
      u32 a[kMmasM][4];
#pragma unroll
      for (int i = 0; i < kMmasM; ++i) to_fragment<Element>(a[i], probabilities[i], k);
#pragma unroll
      for (int j = 0; j < kMmasV; j += kPerLoad) {
        u32 b[4];
        ldmatrix<true>(b, tile_v + k * 16 * kPitchV + j / kPerLoad * 32);
#pragma unroll
        for (int n = 0; n < kMmasM * kPerLoad; ++n) {
          const int i = n / kPerLoad, m = n % kPerLoad;
          if constexpr (sizeof(KvElement) > 1) {
            if (j + m < kMmasV) multiply(o[i][j + m], a[i], b[2 * m], b[2 * m + 1]);
          } else {
            multiply(o[i][j + m], a[i], widened_pair(b[m / 2 * 2], m % 2, m % 2 + 2),
                     widened_pair(b[m / 2 * 2 + 1], m % 2, m % 2 + 2));
          }
        }
      }
    }
  }

  static FLY_INLINE void store_partial(const Output& o, const OnlineSoftmax (&softmax)[kMmasM],
                                       f32* first_row, int column) {
#pragma unroll
    for (int n = 0; n < kMmasM * 2 && n * 8 < P::kMaxM; ++n) {
      const int i = n / 2, half = n % 2;
      f32* row = first_row + (n * 8 + threadIdx.x % 32 / 4) * kPitchO;
#pragma unroll
      for (int j = 0; j < kMmasV; ++j) {
        if constexpr (sizeof(KvElement) > 1) {
          store(row + column + j * 8 + threadIdx.x % 4 * 2,
                pack<f32, 2>({o[i][j][2 * half], o[i][j][2 * half + 1]}));
        } else {
          store(row + column + j / 2 * 16 + threadIdx.x % 4 * 4 + j % 2 * 2,
                pack<f32, 2>({o[i][j & ~1][2 * half + j % 2], o[i][j | 1][2 * half + j % 2]}));
        }
      }
      const f32 row_sum = softmax[i].full_row_sum(half);
      if (threadIdx.x % 4 == 0 && column == 0)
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

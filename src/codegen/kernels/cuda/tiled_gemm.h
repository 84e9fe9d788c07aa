// The tiled GEMM, for any GPU from sm_80: a multistage `cp.async` pipeline that feeds `mma.sync`.
//
// A K tile is 128 bytes of K. Warps split the block's tile in M and N, and also in K: a step has
// one K tile for each of `kSplitK` groups of warps, whose accumulators the epilogue adds up. A and
// B have separate pipelines, so constant weights can fill a deeper one before the PDL wait. With a
// prologue, all of A's tile stays in shared memory. Types without tensor cores use SIMT.
#pragma once

#include "cuda/epilogue.h"

namespace fly {

template <class P>
concept TiledGemmProblem =
    GemmShape<P> && WithPrologue<P> && WithEpilogue<P> &&
    (P::kHasPrologue || ThreadLoaded<typename P::A, typename P::Params>) &&
    ThreadLoaded<typename P::B, typename P::Params> &&
    requires(const typename P::Params& p, Index batch, Index m0) {
      P::kTileM, P::kTileN;          // A block's tile.
      P::kWarpsM, P::kWarpsN;        // The warps that split it, into multiples of 16 x 16.
      P::kSplitK;                    // How many such groups of warps split K.
      P::kStagesA, P::kStagesB;      // The steps that each pipeline has room for.
      P::kPrefetchA, P::kPrefetchB;  // How many steps ahead each loads. B's is at least A's.
      P::kUsesTensorCores;           // Otherwise SIMT.
      P::kSplits;                    // Float32 takes three TF32 products (3xTF32).
      P::kPrefetchesBToL2;           // Also what its pipeline has no room for, before the PDL wait.
      P::k_range(p, batch, m0);      // The `KRange` of the tile that starts at row `m0`.
    };

/// One operand's stages in shared memory. `Lines` is its tile's extent in M or N. K-major tiles are
/// swizzled, and MN-major ones padded, so that `ldmatrix` has no bank conflicts.
template <class P, class Operand, int Lines, int Stages>
struct OperandPipeline {
  static constexpr int kPerChunk = 16 / sizeof(typename P::Element);
  /// Only 16-bit types can be MN-major, so such a K tile has 64 lines.
  static constexpr int kPitch = Operand::kTransposed ? Lines * 2 + 16 : 128;
  static constexpr int kTileBytes = (Operand::kTransposed ? 64 : Lines) * kPitch;
  static constexpr int kBytes = Stages * P::kSplitK * kTileBytes;

  char* memory;
  KRange range;

  FLY_INLINE char* k_tile(Index step, int split) const {
    return memory + (remainder(step, Stages) * P::kSplitK + split) * kTileBytes;
  }
  static FLY_INLINE int swizzled(int line, int chunk) {
    return line * 128 + (chunk ^ (line & 7)) * 16;
  }

  /// Starts loading a step of the tile that begins at `mn0`. The matrix ends at `mn_end`.
  FLY_INLINE void load(const typename P::Params& p, Index step, Index batch, Index mn0,
                       Index mn_end) const {
    constexpr int kChunksPerLine = Operand::kTransposed ? Lines / 8 : 8 * P::kSplitK,
                  kChunks = Lines * 8 * P::kSplitK;
#pragma unroll
    for (int first = 0; first < kChunks; first += P::kThreads) {
      const u32 i = first + threadIdx.x;
      if (first + P::kThreads > kChunks && i >= kChunks) break;
      const int line = i / kChunksPerLine, chunk = i % kChunksPerLine;
      if constexpr (Operand::kTransposed) {
        const Index k = range.begin + step * 64 * P::kSplitK + line;
        load_chunk<Operand>(p, k_tile(step, 0) + line * kPitch + chunk * 16, batch, k,
                            quotient(mn0, 8) + chunk, k < range.end && mn0 + chunk * 8 < mn_end);
      } else {
        const Index k_chunk = quotient(range.begin, kPerChunk) + step * kChunksPerLine + chunk;
        load_chunk<Operand>(p, k_tile(step, chunk / 8) + swizzled(line, chunk % 8), batch,
                            mn0 + line, k_chunk,
                            mn0 + line < mn_end && k_chunk * kPerChunk < range.end);
      }
    }
  }

  /// The MMA fragment of 16 rows or columns from `mn` on, over the `k`-th 32 bytes of a K tile.
  static FLY_INLINE void load_fragment(u32 (&to)[4], const char* tile, int mn, int k) {
    const int lane = threadIdx.x % 32;
    ldmatrix<Operand::kTransposed>(
        to, tile + (Operand::kTransposed
                        ? (k * 16 + lane / 16 * 8 + lane % 8) * kPitch + (mn + (lane & 8)) * 2
                        : swizzled(mn + lane % 16, k * 2 + lane / 16)));
    if constexpr (kSame<typename P::Element, f32> && !P::kSplits) {
#pragma unroll
      for (u32& word : to)
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
    }
  }
};

template <TiledGemmProblem P>
class TiledGemm {
  using Params = typename P::Params;
  using Element = typename P::Element;
  using Acc = typename P::Acc;
  using PipelineA = OperandPipeline<P, typename P::A, P::kTileM, P::kStagesA>;
  using PipelineB = OperandPipeline<P, typename P::B, P::kTileN, P::kStagesB>;

  static constexpr int kWarpM = P::kTileM / P::kWarpsM, kWarpN = P::kTileN / P::kWarpsN;
  static constexpr int kPerChunk = 16 / sizeof(Element), kStepK = 8 * kPerChunk * P::kSplitK;
  static constexpr int kPitchC = P::kTileN + 8;  ///< Padded against bank conflicts.
  static constexpr int kBytesC = P::kSplitK * P::kTileM * kPitchC * sizeof(Acc);
  using WarpAcc = Acc[kWarpM / 16][kWarpN / 8][4];

 public:
  /// A's stages and then B's. After the main loop, one C tile for each split of K replaces them.
  static constexpr int kSharedBytes = larger(PipelineA::kBytes + PipelineB::kBytes, kBytesC);

  static FLY_INLINE void run(const Params& p) {
    pdl_launch_dependents();
    const Index tiles_m = ceil_div<Index>(P::m(p), P::kTileM),
                tiles_n = ceil_div<Index>(P::n(p), P::kTileN);
    const Coord tile = rasterise(remainder(blockIdx.x, tiles_m * tiles_n), tiles_m, tiles_n);
    const Index batch = quotient(blockIdx.x, tiles_m * tiles_n), m0 = tile.m * P::kTileM,
                n0 = tile.n * P::kTileN;
    if constexpr (!P::B::kConstant) pdl_wait();
    const KRange range = P::k_range(p, batch, m0);
    const Index steps = ceil_div<Index>(range.end - range.begin, kStepK);

    __shared__ typename P::RowValues row_values[P::kHasPrologue ? P::kTileM : 1];
    const PipelineA a{dynamic_shared_memory(), range};
    const PipelineB b{a.memory + PipelineA::kBytes, range};
    const auto load_a = [&](Index step) {
      if constexpr (!P::kHasPrologue) {
        if (step < steps) a.load(p, step, batch, m0, P::m(p));
      }
    };
    const auto load_b = [&](Index step) {
      if (step < steps) b.load(p, step, batch, n0, P::n(p));
    };

    // B's first loads all join the `cp.async` group of A's first step.
#pragma unroll 1
    for (int step = 0; step < P::kPrefetchB; ++step) load_b(step);
    if constexpr (P::kPrefetchesBToL2) prefetch_b_to_l2(p, batch, n0, m0 / P::kTileM, tiles_m);
    if constexpr (P::kHasPrologue) compute_a(p, a, m0, /*publishes=*/n0 == 0, row_values);
    pdl_wait();
#pragma unroll 1
    for (int step = 0; step < P::kPrefetchA; ++step) {
      load_a(step);
      cp_async_commit();
    }
    TileEpilogue<P, P::kTileM, P::kTileN, P::kThreads> epilogue(p, threadIdx.x, batch, m0, n0,
                                                                P::m(p), P::n(p));
    constexpr bool kPrefetchesEarly = decltype(epilogue)::kPrefetchesAll;
    if constexpr (kPrefetchesEarly) epilogue.prefetch();

    const int warp = threadIdx.x / 32, split = warp / (P::kWarpsM * P::kWarpsN);
    const int warp_m = warp % P::kWarpsM * kWarpM, warp_n = warp / P::kWarpsM % P::kWarpsN * kWarpN;
    WarpAcc acc = {};
#pragma unroll 1
    for (Index step = 0; step < steps; ++step) {
      cp_async_wait<P::kPrefetchA - 1>();
      __syncthreads();
      load_a(step + P::kPrefetchA);
      load_b(step + P::kPrefetchB);
      cp_async_commit();
      multiply(acc, a.k_tile(step, split), warp_m, b.k_tile(step, split), warp_n);
    }

    if constexpr (!kPrefetchesEarly) epilogue.prefetch();
    __syncthreads();
    Acc* c = reinterpret_cast<Acc*>(a.memory);
    store_c(acc, c + (split * P::kTileM + warp_m) * kPitchC + warp_n);
    __syncthreads();
    epilogue.apply(
        [&](int m, int n) {
          return AccRun<Acc, P::kEpilogueWidth>::template reduce<P::kSplitK>(c + m * kPitchC + n,
                                                                             P::kTileM * kPitchC);
        },
        row_values);
  }

 private:
  /// Prefetches the K tiles of B that follow those in the pipeline. The `tiles_m` blocks that read
  /// the same columns share the work.
  static FLY_INLINE void prefetch_b_to_l2(const Params& p, Index batch, Index n0, Index tile_m,
                                          Index tiles_m) {
    constexpr int kFirst = P::kPrefetchB * P::kSplitK;
    const Index k_tiles = ceil_div<Index>(P::k(p), 8 * kPerChunk) - kFirst;
    for (Index i = tile_m * P::kThreads + threadIdx.x; i < k_tiles * P::kTileN;
         i += tiles_m * P::kThreads) {
      const Index n = n0 + quotient(i, k_tiles);
      if (n < P::n(p))
        prefetch_to_l2(P::B::source(p, batch, n, (kFirst + remainder(i, k_tiles)) * 8).address);
    }
  }

  /// Fills all of A's stages from the prologue, and with zeros past K.
  static FLY_INLINE void compute_a(const Params& p, const PipelineA& a, Index m0, bool publishes,
                                   typename P::RowValues* row_values) {
    constexpr int kRowsAtOnce = P::kThreads / P::kThreadsPerRow,
                  kChunks = P::kStagesA * P::kSplitK * 8;
    const int thread = threadIdx.x % P::kThreadsPerRow;
#pragma unroll 1
    for (int m = threadIdx.x / P::kThreadsPerRow; m < P::kTileM; m += kRowsAtOnce) {
      const auto address = [&](u32 byte) {
        return a.memory + byte / 128 * PipelineA::kTileBytes +
               PipelineA::swizzled(m, byte / 16 % 8) + byte % 16;
      };
      for (int chunk = P::k(p) / kPerChunk + thread; chunk < kChunks; chunk += P::kThreadsPerRow)
        store(address(chunk * 16), Pack<u32, 4>{});
      P::prologue(
          p, minimum<Index>(m0 + m, P::m(p) - 1), thread, publishes && m0 + m < P::m(p),
          row_values[m],
          [&](Index k, const auto& values) { store(address(k * sizeof(Element)), values); }, [] {});
    }
  }

  /// Adds one K tile to the warp's accumulators, which start at (`m`, `n`) in the block's tile.
  static FLY_INLINE void multiply(WarpAcc& acc, const char* tile_a, int m, const char* tile_b,
                                  int n) {
    if constexpr (P::kSplits) {
      multiply_split(acc, tile_a, m, tile_b, n);
    } else if constexpr (P::kUsesTensorCores) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        u32 a[kWarpM / 16][4], b[kWarpN / 16][4];
#pragma unroll
        for (int i = 0; i < kWarpM / 16; ++i) PipelineA::load_fragment(a[i], tile_a, m + i * 16, k);
#pragma unroll
        for (int j = 0; j < kWarpN / 16; ++j) PipelineB::load_fragment(b[j], tile_b, n + j * 16, k);
#pragma unroll
        for (int i = 0; i < kWarpM / 16; ++i) {
#pragma unroll
          for (int j = 0; j < kWarpN / 8; ++j)
            mma<Element>(acc[i][j], a[i], b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
        }
      }
    } else {
      multiply_simt(acc, tile_a, m + threadIdx.x % 32 / 4, tile_b, n + threadIdx.x % 4 * 2);
    }
  }

  /// Tensor cores truncate their sums, so the small products come first, and the long sum is ours.
  static FLY_INLINE void multiply_split(WarpAcc& acc, const char* tile_a, int m, const char* tile_b,
                                        int n) {
#pragma unroll 2
    for (int k = 0; k < 4; ++k) {
      u32 a[kWarpM / 16][4], a_low[kWarpM / 16][4];
#pragma unroll
      for (int i = 0; i < kWarpM / 16; ++i) {
        PipelineA::load_fragment(a[i], tile_a, m + i * 16, k);
        split_tf32(a[i], a_low[i]);
      }
#pragma unroll
      for (int j = 0; j < kWarpN / 16; ++j) {
        u32 b[4], b_low[4];
        PipelineB::load_fragment(b, tile_b, n + j * 16, k);
        split_tf32(b, b_low);
#pragma unroll
        for (int tile = 0; tile < kWarpM / 8; ++tile) {
          const int i = tile / 2, half = tile % 2;
          f32 partial[4] = {};
          mma<f32>(partial, a_low[i], b[half], b[half + 2]);
          mma<f32>(partial, a[i], b_low[half], b_low[half + 2]);
          mma<f32>(partial, a[i], b[half], b[half + 2]);
#pragma unroll
          for (int c = 0; c < 4; ++c) acc[i][j * 2 + half][c] += partial[c];
        }
      }
    }
  }

  /// Keeps the MMA's accumulator layout, in which this thread's first element is at (`m`, `n`).
  static FLY_INLINE void multiply_simt(WarpAcc& acc, const char* tile_a, int m, const char* tile_b,
                                       int n) {
    const auto chunk_of = [](const char* tile, int line, int chunk) {
      return load<kPerChunk>(
          reinterpret_cast<const Element*>(tile + PipelineA::swizzled(line, chunk)));
    };
#pragma unroll 2
    for (int chunk = 0; chunk < 8; ++chunk) {
      Pack<Element, kPerChunk> a[kWarpM / 8];
#pragma unroll
      for (int i = 0; i < kWarpM / 8; ++i) a[i] = chunk_of(tile_a, m + i * 8, chunk);
#pragma unroll
      for (int j = 0; j < kWarpN / 4; ++j) {
        const Pack<Element, kPerChunk> b = chunk_of(tile_b, n + j / 2 * 8 + j % 2, chunk);
#pragma unroll
        for (int ik = 0; ik < kWarpM / 8 * kPerChunk; ++ik) {
          const int i = ik % (kWarpM / 8), k = ik / (kWarpM / 8);
          Acc& sum = acc[i / 2][j / 2][i % 2 * 2 + j % 2];
          if constexpr (kIsFloat<Acc>) {
            sum = multiply_add(Acc(a[i][k]), Acc(b[k]), sum);
          } else {
            sum = add(sum, mul(Acc(a[i][k]), Acc(b[k])));
          }
        }
      }
    }
  }

  /// Writes the warp's accumulators to its part of the C tile, which starts at `corner`.
  static FLY_INLINE void store_c(const WarpAcc& acc, Acc* corner) {
    corner += threadIdx.x % 32 / 4 * kPitchC + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kWarpM / 8; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpN / 8; ++j) {
        store(corner + i * 8 * kPitchC + j * 8,
              pack<Acc, 2>({acc[i / 2][j][i % 2 * 2], acc[i / 2][j][i % 2 * 2 + 1]}));
      }
    }
  }
};

}  // namespace fly

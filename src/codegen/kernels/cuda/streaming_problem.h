// What the streaming GEMM needs of its problem, and how it divides the work. See streaming_gemm.h.
#pragma once

#include "cuda/dequantize.h"
#include "cuda/epilogue.h"
#include "cuda/hopper.h"

namespace fly {

template <class P>
concept StreamingGemmProblem =
    GemmShape<P> && WithEpilogue<P> && WithQuantizedB<P> &&
    (P::kTmaLoadsA
         ? TmaLoaded<typename P::A, typename P::Params>  // In boxes of kTileM / kBlocksN rows.
         : ThreadLoaded<typename P::A, typename P::Params>) &&
    (P::kTmaLoadsB ? TmaLoadedB<typename P::B, typename P::Params>  // In boxes of 64 columns.
                   : ThreadLoaded<typename P::B, typename P::Params>) &&
    requires(const typename P::Params& p, Index batch, Index row, Index key) {
      P::kK;                  // K is static, and whole chunks of A and B.
      P::kTileM;              // A tile's rows.
      P::kWarpgroups;         // Consumers. Each has 64 of the tile's columns.
      P::kStepK;              // The elements of K in a stage.
      P::kStages;             // At least 2.
      P::kSplitK;             // The blocks of a cluster, which share a tile.
      P::kBlocksN;            // Or 2 blocks of a cluster with the same rows, which multicast A.
      P::kConsumerRegisters;  // For `setmaxnreg`, or 0 to keep those that a thread starts with.
      P::kProducerRegisters;
      P::kUsesWgmma;           // Then there is a hook `wgmma`, whose a is in registers.
      P::kWgmmaRows;           // All of a tile's, or for float8 maybe half.
      P::kColumnsShareScales;  // A thread's two columns have the same ones.
      P::kRowGroups;           // Groups of rows, or 0. B's `batch` then counts those.
      requires P::kRowGroups == 0 || requires { P::group_end(p, key); };
      P::kHasAScales;  // Float32, one for each row and step.
      requires !P::kHasAScales || requires { P::a_scale_address(p, batch, row, key); };
    };

/// A "slice" is the K of one MMA: 32 bytes of each row of A.
template <class P>
struct StreamingShape {
  using Element = typename P::Element;
  static constexpr int kTileN = 64 * P::kWarpgroups, kConsumerThreads = 128 * P::kWarpgroups;
  static constexpr int kSliceK = 32 / sizeof(Element), kSlices = P::kStepK / kSliceK;
  static constexpr int kSteps = ceil_div(P::kK, P::kStepK);
  static constexpr int kBitsB = kIsNibbles<P::kFormat>              ? 4
                                : P::kFormat == Format::Unquantized ? 8 * sizeof(Element)
                                                                    : 8;

  // A stage holds A in boxes whose lines have 128 bytes, and then B. Both are swizzled as by TMA.
  static constexpr int kLineBytesA = kSlices * 32, kLineBytesB = P::kStepK * kBitsB / 8;
  static constexpr int kBoxBytesA = P::kTileM * 128, kBytesA = P::kTileM * kLineBytesA,
                       kBytesB = kTileN * kLineBytesB, kStageBytes = kBytesA + kBytesB;

  static FLY_INLINE u32 offset_in_a(u32 line, u32 chunk) {
    return chunk / 8 * kBoxBytesA + line * 128 + (chunk % 8 ^ line % 8) * 16;
  }
  static FLY_INLINE u32 offset_in_b(u32 line, u32 chunk) {
    return kBytesA + line * kLineBytesB +
           (chunk ^ line * kLineBytesB / 128 % (kLineBytesB / 16)) * 16;
  }
};

/// A block's share of the work.
template <class P>
struct StreamingTile {
  using Shape = StreamingShape<P>;

  Index batch, b_batch, m0, m_end, n0;
  int first_step, steps;

  /// Groups make it read what other kernels write. Whole warps must call it.
  FLY_INLINE explicit StreamingTile(const typename P::Params& p) {
    constexpr int kClusterN = P::kBlocksN * Shape::kTileN;
    const Index tile = blockIdx.x / (P::kSplitK * P::kBlocksN),
                tiles_n = ceil_div<Index>(P::n(p), kClusterN);
    const int split = blockIdx.x % P::kSplitK;
    first_step = Shape::kSteps * split / P::kSplitK;
    steps = Shape::kSteps * (split + 1) / P::kSplitK - first_step;
    if constexpr (P::kRowGroups > 0) {
      batch = 0, n0 = remainder(tile, tiles_n) * kClusterN;
      find_in_groups(p, quotient(tile, tiles_n));
    } else {
      const Index tiles_m = ceil_div<Index>(P::m(p), P::kTileM);
      const Coord at = rasterise(remainder(tile, tiles_m * tiles_n), tiles_m, tiles_n);
      batch = b_batch = quotient(tile, tiles_m * tiles_n);
      m0 = at.m * P::kTileM, m_end = P::m(p), n0 = at.n * kClusterN;
    }
    n0 += blockIdx.x % P::kBlocksN * Shape::kTileN;
    m_end = minimum<Index>(m_end, m0 + P::kTileM);
  }

  /// The grid has blocks for the most tiles that any grouping can need.
  FLY_INLINE bool is_surplus() const { return m0 >= m_end; }

 private:
  /// Each group starts a new row of tiles, and each lane counts those of a few groups. The rows
  /// past the last group are one more, which takes no steps.
  FLY_INLINE void find_in_groups(const typename P::Params& p, Index tile_m) {
    constexpr int kPerLane = ceil_div(P::kRowGroups + 1, 32);
    const int first_group = threadIdx.x % 32 * kPerLane;
    Index ends[kPerLane + 1], tiles_before[kPerLane + 1] = {};
#pragma unroll
    for (int i = 0; i <= kPerLane; ++i) {
      const int group = first_group + i - 1;
      const i64 given = P::group_end(p, minimum(maximum(group, 0), P::kRowGroups - 1));
      ends[i] = group < 0                ? 0
                : group >= P::kRowGroups ? P::m(p)
                                         : Index(minimum<i64>(maximum<i64>(given, 0), P::m(p)));
      if (i > 0)
        tiles_before[i] = tiles_before[i - 1] +
                          ceil_div<Index>(maximum<Index>(ends[i] - ends[i - 1], 0), P::kTileM);
    }
    Index carry = 0;
    const Index own_tile =
        tile_m + tiles_before[kPerLane] -
        inclusive_scan<32>(tiles_before[kPerLane], carry, [](Index a, Index b) { return a + b; });
    b_batch = m0 = m_end = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (own_tile < tiles_before[i] || own_tile >= tiles_before[i + 1]) continue;
      b_batch = first_group + i, m_end = ends[i + 1];
      m0 = ends[i] + (own_tile - tiles_before[i]) * P::kTileM;
    }
    const int finder = __ffs(__ballot_sync(kFullMask, m_end > 0)) - 1;
    b_batch = shuffle(b_batch, finder), m0 = shuffle(m0, finder), m_end = shuffle(m_end, finder);
    if (b_batch == P::kRowGroups) b_batch = 0, steps = 0;
  }
};

}  // namespace fly

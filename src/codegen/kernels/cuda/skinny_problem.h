// What the skinny GEMM needs of its problem, and how it divides the work. See skinny_gemm.h.
#pragma once

#include "cuda/dequantize.h"
#include "cuda/epilogue.h"
#include "cuda/hopper.h"

namespace fly {

template <class P>
concept SkinnyGemmProblem =
    GemmShape<P> && WithPrologue<P> && WithEpilogue<P> && WithQuantizedB<P> &&
    (P::kHasPrologue || ThreadLoaded<typename P::A, typename P::Params>) &&
    (P::kUsesTma ? TmaLoadedB<typename P::B, typename P::Params>  // In boxes of 16 columns.
                 : ThreadLoaded<typename P::B, typename P::Params>) &&
    requires(const typename P::Params& p, Index batch, u32 warp) {
      P::kMaxM;               // The largest M of any call: at most 16.
      P::kK;                  // K is static, and whole chunks of A and B.
      P::kTiles;              // A block's tiles, each of 16 columns.
      P::kSplitK;             // How many warps split each tile's K.
      P::kStages;             // Of each warp's pipeline.
      P::kEarlyStages;        // Those that are filled before the PDL wait.
      P::kUsesTma;            // For B. Otherwise `cp.async`.
      P::kElementsPerChunkB;  // In the units of B's tensor map: words, for int4.
      P::kKOutermost;         // A warp takes a step of all its tiles before the next step.
      P::kAIsResident;        // All of A is in shared memory. If not, K must be outermost.
      P::kUsesFixedPoint;     // The engine of skinny_fixed_point.h.
      P::kStreamsScales;      // See skinny_scales.h.
      P::kScalesRunAlongN;    // In memory, as [groups, N].
      P::kLookups;            // How many indices data gives for each batch, such as its expert.
      // Puts them in shared memory, where all other hooks find them.
      requires P::kLookups == 0 || requires { P::look_up(p, batch); };
      // Asks L2 for weights of the next kernel, if any, by `prefetch_slices`.
      P::prefetch_next_weights(p, warp);
    };

/// In one step, a warp takes 8 chunks of B from each of a tile's 16 columns. The four threads of a
/// quad share two columns, and each takes two chunks of both.
template <class P>
struct SkinnyShape {
  static constexpr int kThreadChunks = 2, kStepChunks = 4 * kThreadChunks;
  /// How many chunks of A span the same K as one of B.
  static constexpr int kExpansion = kIsNibbles<P::kFormat> ? 2 * sizeof(typename P::Element)
                                    : P::kFormat == Format::Unquantized ? 1
                                                                        : 2;
  /// In all of K.
  static constexpr int kChunksA = P::kK * sizeof(typename P::Element) / 16,
                       kChunksB = kChunksA / kExpansion;
  /// What all splits of K take in one step.
  static constexpr int kRoundChunks = kStepChunks * P::kSplitK;
  static constexpr int kSteps = ceil_div(kChunksB, kRoundChunks);
  static constexpr bool kHasRaggedK = kChunksB % kRoundChunks != 0;
  /// The chunks of B in a quantization group.
  static constexpr int kGroupChunks = P::kGroups > 0 ? kChunksB / P::kGroups : kStepChunks;
  static constexpr bool kStepIsInOneGroup = kGroupChunks % kStepChunks == 0;

  static constexpr int kWarps = P::kThreads / 32, kWarpsN = kWarps / P::kSplitK;
  /// The tiles whose accumulators a warp holds at a time.
  static constexpr int kLiveTiles = P::kKOutermost ? P::kTiles / kWarpsN : 1;
  static constexpr int kBlockN = P::kTiles * 16;
  /// An MMA takes 8 rows of A.
  static constexpr int kMmasM = ceil_div(P::kMaxM, 8);

  /// acc[j][i] is in row j * 8 + lane % 4 * 2 + i % 2, and in the thread's column i / 2.
  using TileAcc = typename P::Acc[kMmasM][4];

  // This block's place. Neighbouring blocks take different batches.
  static FLY_INLINE Index batch(const typename P::Params& p) {
    return remainder(blockIdx.x, P::batches(p));
  }
  static FLY_INLINE Index n0(const typename P::Params& p) {
    return quotient(blockIdx.x, P::batches(p)) * kBlockN;
  }
};

/// Where a warp is in its work: at a step of the tile `tile + live_tile`.
template <class P>
struct SkinnyCursor {
  using Shape = SkinnyShape<P>;

  int tile, split, step = 0, live_tile = 0;

  FLY_INLINE void advance() {
    if (++live_tile < Shape::kLiveTiles) return;
    live_tile = 0;
    if (++step == Shape::kSteps) step = 0, tile += Shape::kWarpsN * Shape::kLiveTiles;
  }

  // These count B's chunks along K: the step's first, and this thread's i-th.
  FLY_INLINE u32 first_chunk() const { return (step * P::kSplitK + split) * Shape::kStepChunks; }
  FLY_INLINE u32 chunk(int i) const { return first_chunk() + i * 4 + threadIdx.x % 4; }
  FLY_INLINE bool has_chunk(int i) const {
    return !Shape::kHasRaggedK || chunk(i) < Shape::kChunksB;
  }
};

/// The two columns that a thread has in one tile, counted from the block's first.
struct ThreadColumns {
  int n[2];
};

}  // namespace fly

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
    requires(const typename P::Params& p, u32 warp) {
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
      P::kScalesRunAlongN;    // In memory, as [groups, N].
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

/// The quantization parameters of all groups of the block's columns, in shared memory.
template <class P>
class DequantizerTable {
  using Shape = SkinnyShape<P>;
  /// Odd, against bank conflicts.
  static constexpr int kPitch = P::kGroups == 0 ? 0 : P::kGroups | 1;

 public:
  static constexpr int kBytes = Shape::kBlockN * kPitch * sizeof(Dequantizer<P>);

  const CodeTable<P> codes;

  FLY_INLINE DequantizerTable(const typename P::Params& p, char* memory)
      : codes(p), entries_(reinterpret_cast<Dequantizer<P>*>(memory)) {}

  /// Fills in `columns` columns from `n0` on, with many loads in flight. A thread's loads return in
  /// order, so `overlap` is called after the first of them have been issued.
  template <class Overlap>
  FLY_INLINE void load(const typename P::Params& p, Index n0, u32 columns, Overlap overlap) const {
    if constexpr (P::kGroups > 0) {
      constexpr int kMaxInFlight = 10;
      constexpr int kIterations = ceil_div(Shape::kBlockN * P::kGroups, P::kThreads),
                    kInFlight = kIterations < kMaxInFlight ? kIterations : kMaxInFlight;
      const auto load_from = [&](u32 first, auto between) {
        typename P::QuantInputs inputs[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const auto [n, group] = place_of(first + i * P::kThreads);
          inputs[i] = P::load_quant_inputs(p, 0, minimum<Index>(n0 + n, P::n(p) - 1),
                                           minimum<u32>(group, P::kGroups - 1));
        }
        between();
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const auto [n, group] = place_of(first + i * P::kThreads);
          if (n < columns && group < P::kGroups)
            entries_[n * kPitch + group] = Dequantizer<P>(P::quant_params(p, inputs[i]));
        }
      };
      load_from(threadIdx.x, overlap);
#pragma unroll 1
      for (int iteration = kInFlight; iteration < kIterations; iteration += kInFlight)
        load_from(iteration * P::kThreads + threadIdx.x, [] {});
    } else {
      overlap();
    }
  }

  /// The groups of one column.
  FLY_INLINE const Dequantizer<P>* of_column(int n) const { return entries_ + n * kPitch; }

  /// For this thread's i-th chunk of a step.
  FLY_INLINE Dequantizer<P> of_chunk(int n, const SkinnyCursor<P>& at, int i) const {
    const u32 group =
        (Shape::kStepIsInOneGroup ? at.first_chunk() : at.chunk(i)) / Shape::kGroupChunks;
    return entries_[n * kPitch +
                    (Shape::kHasRaggedK ? minimum<u32>(group, P::kGroups - 1) : group)];
  }

 private:
  struct Place {
    u32 n, group;
  };

  /// Entries count in the order of memory, so that their loads coalesce.
  static FLY_INLINE Place place_of(u32 entry) {
    if constexpr (P::kScalesRunAlongN) return {entry % Shape::kBlockN, entry / Shape::kBlockN};
    return {entry / P::kGroups, entry % P::kGroups};
  }

  Dequantizer<P>* entries_;
};

}  // namespace fly

// The skinny GEMM's A in shared memory, in its own type.
#pragma once

#include "cuda/skinny_pipeline.h"

namespace fly {

/// Either all of A is resident, or each warp has a buffer for the part that its next step needs.
template <class P>
class SharedA {
  using Params = typename P::Params;
  using Shape = SkinnyShape<P>;
  using Cursor = SkinnyCursor<P>;
  static constexpr int kExpansion = Shape::kExpansion;
  static constexpr int kRowChunks =
      P::kAIsResident ? Shape::kChunksA : Shape::kStepChunks * kExpansion;
  static constexpr int kPitch = ceil_div(kRowChunks, 8) * 128 + 32;  ///< Against bank conflicts.

 public:
  static constexpr int kBytes = (P::kAIsResident ? 1 : Shape::kWarps) * P::kMaxM * kPitch;

  /// The chunks that span the same K as this thread's chunks of B, in row lane / 4 of each MMA.
  using Fragments = Pack<u32, 4>[Shape::kThreadChunks * kExpansion][Shape::kMmasM];

  FLY_INLINE SharedA(char* memory, u32 warp)
      : memory_(memory + (P::kAIsResident ? 0 : warp * P::kMaxM * kPitch)) {}

  /// Takes a run from the prologue.
  template <class Run>
  FLY_INLINE void put(int m, Index k, const Run& values) const {
    const u32 byte = k * sizeof(typename P::Element);
    store(memory_ + swizzled(m, byte / 16) + byte % 16, values);
  }

  /// Loads all of A, or the first step's part, and calls `overlap` while that is in flight.
  template <class Overlap>
  FLY_INLINE void load_from_global(const Params& p, const Cursor& start, Overlap overlap) const {
    if constexpr (P::kAIsResident) {
      for (u32 i = threadIdx.x; i < P::m(p) * kRowChunks; i += P::kThreads) {
        load_chunk<typename P::A>(p, memory_ + swizzled(i / kRowChunks, i % kRowChunks),
                                  Shape::batch(p), i / kRowChunks, i % kRowChunks, true);
      }
    } else {
      load_step(p, start);
    }
    cp_async_commit();
    overlap();
    cp_async_wait<0>();
  }

  /// Reads one step, and starts loading the next unless A is resident. Rows past M repeat the last,
  /// and the epilogue drops their results.
  FLY_INLINE void read_step(const Params& p, Fragments& to, const Cursor& at) const {
    if constexpr (!P::kAIsResident)
      WarpPipeline<P>::template wait_for_other_copies<Shape::kLiveTiles>();
    const char* step = memory_ + (P::kAIsResident ? at.first_chunk() * kExpansion * 16 : 0);
#pragma unroll
    for (int n = 0; n < Shape::kThreadChunks * kExpansion * Shape::kMmasM; ++n) {
      const int i = n / Shape::kMmasM / kExpansion, part = n / Shape::kMmasM % kExpansion,
                j = n % Shape::kMmasM;
      // This is swizzled(j * 8 + m, (i * 4 + lane % 4) * kExpansion + part), spelled so that the
      // addresses differ by constants and need few registers.
      const int m = minimum<Index>(threadIdx.x % 32 / 4, P::m(p) - 1 - j * 8);
      const char* chunk = step + j * 8 * kPitch + i * kExpansion * 64 +
                          swizzled(m, threadIdx.x % 4 * kExpansion + (part ^ i * (kExpansion / 2)));
      to[i * kExpansion + part][j] = load<4>(reinterpret_cast<const u32*>(chunk), at.has_chunk(i));
    }
    if constexpr (!P::kAIsResident) {
      __syncwarp();
      if (at.step + 1 < Shape::kSteps)
        load_step(p, {.tile = at.tile, .split = at.split, .step = at.step + 1});
    }
  }

 private:
  /// The threads of a quad read chunks `kExpansion` apart, which this puts in different banks.
  static FLY_INLINE int swizzled(int m, u32 chunk) {
    return m * kPitch + (chunk ^ (chunk / 8 % kExpansion)) * 16;
  }

  /// Into the warp's own buffer.
  FLY_INLINE void load_step(const Params& p, const Cursor& at) const {
    const u32 own_m = threadIdx.x % 32 / kRowChunks, own_chunk = threadIdx.x % kRowChunks,
              chunk = at.first_chunk() * kExpansion + own_chunk;
    char* const own = memory_ + swizzled(own_m, own_chunk);
#pragma unroll 4
    for (int first = 0; first < P::kMaxM; first += 32 / kRowChunks) {
      if (first + own_m < P::m(p))
        load_chunk<typename P::A>(p, own + first * kPitch, Shape::batch(p), first + own_m, chunk,
                                  !Shape::kHasRaggedK || chunk < Shape::kChunksA);
    }
  }

  char* memory_;
};

}  // namespace fly

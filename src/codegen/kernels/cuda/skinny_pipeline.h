// The ring in shared memory through which one warp streams weights, with no barrier between warps.
//
// A slot holds one step: 128 bytes of each of 16 columns, swizzled. On sm_90 the copy engine fills
// it, which leaves the warp free and its other loads undelayed. Otherwise each thread copies the
// runs that it will read.
#pragma once

#include "cuda/hopper.h"

namespace fly {

/// All warps of a grid ask the L2 cache for one piece in `Every`, so that each block of the kernel
/// that reads them finds the same share there.
template <int Every>
FLY_INLINE void prefetch_pieces(const void* start, u64 bytes, u32 warp) {
  constexpr u64 kPiece = 2048, kPitch = Every * kPiece;
  const u64 first = ceil_div<u64>(reinterpret_cast<u64>(start), 16) * 16;
  if (is_elected()) {
#pragma unroll 1
    for (u32 i = warp * gridDim.x + blockIdx.x; i < bytes / kPitch;
         i += blockDim.x / 32 * gridDim.x)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first + i * kPitch),
                   "n"(int(kPiece)));
  }
  __syncwarp();
}

template <class P>
class WeightRing {
  using Params = typename P::Params;
  using Right = typename P::Right;
  static constexpr int kSlotBytes = 16 * 128;

 public:
  static constexpr int kBytes = P::kThreads / 32 * P::kAhead * kSlotBytes;

  FLY_INLINE explicit WeightRing(u32 warp) : warp_(warp) {
    if constexpr (P::kUsesCopyEngine) {
      if (threadIdx.x % 32 < P::kAhead) full(threadIdx.x % 32).start(1);
      fence_barriers();
    }
  }

  /// Which of the tile's columns this thread has in the first or second half of a tensor core's
  /// rows.
  static FLY_INLINE int column(const Params& p, Index tile, int half) {
    if constexpr (P::kUsesCopyEngine) return Right::column_of(p, tile, line(half));
    return line(half);
  }

  /// The tile starts at the column `tile`, and the step at the run `run` of `runs`.
  FLY_INLINE void fill(const Params& p, u32 slot, Index tile, u32 run, u32 runs, bool exists) {
    if constexpr (P::kUsesCopyEngine || P::kUsesDigits) __syncwarp();
    if constexpr (P::kUsesCopyEngine) {
      if (!exists || !is_elected()) return;
      full(slot).arrive_expecting(kSlotBytes);
      Right::copy(p,
                  {.to = shared_address(start_of(slot)),
                   .barrier = full(slot).address(),
                   .is_read_once = true},
                  0, tile, run * P::kCodesPerRun);
    } else {
#pragma unroll
      for (int n = 0; exists && n < 4; ++n) {
        const u32 own = run + n % 2 * 4 + threadIdx.x % 4;
        fetch_run<Right>(p, place(slot, n / 2, n % 2), 0,
                         minimum<Index>(tile + line(n / 2), P::columns(p) - 1), own, own < runs);
      }
      commit_copies();
    }
  }

  FLY_INLINE void wait(Turn<P::kAhead> turn) {
    if constexpr (P::kUsesCopyEngine) {
      full(turn.slot).wait(turn.parity);
    } else {
      wait_for_copies<P::kAhead - 1>();
      if constexpr (P::kUsesDigits) __syncwarp();
    }
  }

  /// Waits for the copies that the warp's threads asked for before the last `Fills` fills.
  template <int Fills>
  static FLY_INLINE void wait_for_others() {
    if constexpr (P::kUsesCopyEngine) commit_copies();
    wait_for_copies<P::kUsesCopyEngine ? 0 : Fills - 1>();
    __syncwarp();
  }

  /// This thread's first or second run of a line.
  FLY_INLINE Pack<u32, 4> run(u32 slot, int half, int i) const {
    return load<4>(reinterpret_cast<const u32*>(place(slot, half, i)));
  }

  /// What this thread names to `ldmatrix`, for the warp to get a pair of runs of each line.
  FLY_INLINE char* line_of_pair(u32 slot, int pair) const {
    const u32 lane = threadIdx.x % 32, own = line(lane / 8 % 2, lane % 8);
    return start_of(slot) + own * 128 + ((pair * 2 + lane / 16) ^ own % 8) * 16;
  }

 private:
  /// Neighbouring groups of four threads take lines that the swizzle puts in different banks.
  static FLY_INLINE u32 line(int half, u32 group = threadIdx.x % 32 / 4) {
    return half * 8 + group / 2 + group % 2 * 4;
  }

  FLY_INLINE char* place(u32 slot, int half, int i) const {
    return start_of(slot) + line(half) * 128 + ((i * 4 + threadIdx.x % 4) ^ line(0)) * 16;
  }

  FLY_INLINE char* start_of(u32 slot) const {
    return dynamic_shared_memory() + (warp_ * P::kAhead + slot) * kSlotBytes;
  }

  FLY_INLINE Barrier& full(u32 slot) const {
    __shared__ Barrier barriers[P::kThreads / 32][P::kAhead];
    return barriers[warp_][slot];
  }

  u32 warp_;
};

}  // namespace fly

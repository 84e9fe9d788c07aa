// The skinny GEMM's pipeline for B. Each warp has its own, and is both its producer and its
// consumer, so warps never wait for each other.
//
// A stage holds one step: 128 bytes of each of 16 columns, with the 128-byte swizzle. TMA fills it
// if it can, which keeps the weights from delaying the warp's other loads. With `cp.async`, each
// thread copies the chunks that `chunk` later gives it.
#pragma once

#include "cuda/skinny_problem.h"

namespace fly {

/// The grid's warps together prefetch one 2 KiB slice in `Every` into L2. The slices are spread
/// over the whole buffer, so that each block of the kernel that reads it gains alike.
template <int Every>
FLY_INLINE void prefetch_slices(const void* buffer, u64 bytes, u32 warp) {
  constexpr u64 kSliceBytes = 2048, kPitch = Every * kSliceBytes;
  const u64 first = ceil_div<u64>(reinterpret_cast<u64>(buffer), 16) * 16;
  if (elect_one()) {
#pragma unroll 1
    for (u32 i = warp * gridDim.x + blockIdx.x; i < bytes / kPitch;
         i += blockDim.x / 32 * gridDim.x)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first + i * kPitch),
                   "n"(int(kSliceBytes)));
  }
  __syncwarp();
}

/// It lies at the start of dynamic shared memory.
template <class P>
class WarpPipeline {
  using Params = typename P::Params;
  using B = typename P::B;
  using Shape = SkinnyShape<P>;
  static constexpr int kStageBytes = 16 * 128;
  /// `ldmatrix` reads chunks that other lanes copied.
  static constexpr bool kReadsAcrossLanes = P::kUsesFixedPoint;

 public:
  /// For all warps.
  static constexpr int kBytes = Shape::kWarps * P::kStages * kStageBytes;

  FLY_INLINE explicit WarpPipeline(u32 warp) : warp_(warp) {
    if constexpr (P::kUsesTma) {
      if (threadIdx.x % 32 < P::kStages) full(threadIdx.x % 32).init(1);
      fence_mbarrier_init();
    }
  }

  /// This thread's first or second column, within the tile that starts at `n0`.
  static FLY_INLINE int column(const Params& p, Index n0, int half) {
    if constexpr (P::kUsesTma) return B::column_of(p, n0, line(half));
    return line(half);
  }

  /// Starts loading the step from `first_chunk` on, of the tile at `n0`. If the warp has no such
  /// tile, it still commits a `cp.async` group, so that `wait` can count them.
  FLY_INLINE void fill(const Params& p, u32 stage, Index n0, u32 first_chunk, bool has_tile) {
    if constexpr (P::kUsesTma || kReadsAcrossLanes) __syncwarp();
    if constexpr (P::kUsesTma) {
      if (!has_tile || !elect_one()) return;
      full(stage).arrive_expect_tx(kStageBytes);
      B::tma_load(p,
                  {.address = shared_address(start_of(stage)),
                   .mbarrier = full(stage).address(),
                   .evict_first = true},
                  Shape::batch(p), n0, first_chunk * P::kElementsPerChunkB);
    } else {
#pragma unroll
      for (int i = 0; has_tile && i < 4; ++i) {
        const u32 own = first_chunk + i % 2 * 4 + threadIdx.x % 4;
        load_chunk<B>(p, address(stage, i / 2, i % 2), Shape::batch(p),
                      minimum<Index>(n0 + line(i / 2), P::n(p) - 1), own, own < Shape::kChunksB);
      }
      cp_async_commit();
    }
  }

  FLY_INLINE void wait(PipelineState<P::kStages> state) {
    if constexpr (P::kUsesTma) {
      full(state.stage).wait(state.phase);
    } else {
      cp_async_wait<P::kStages - 1>();
      if constexpr (kReadsAcrossLanes) __syncwarp();
    }
  }

  /// Comes between a thread's last read of a stage and the `fill` that reuses it.
  static FLY_INLINE void release() {
    if constexpr (P::kUsesTma) fence_proxy_async();
  }

  /// Waits for the warp's other `cp.async` copies, which were issued before the last `Fills` fills.
  template <int Fills>
  static FLY_INLINE void wait_for_other_copies() {
    if constexpr (P::kUsesTma) cp_async_commit();
    cp_async_wait<P::kUsesTma ? 0 : Fills - 1>();
    __syncwarp();
  }

  /// This thread's i-th chunk of its first or second column.
  FLY_INLINE Pack<u32, 4> chunk(u32 stage, int half, int i) const {
    return load<4>(reinterpret_cast<const u32*>(address(stage, half, i)));
  }

  /// This lane's address for an `ldmatrix` of the `k`-th 32 bytes of all 16 columns.
  FLY_INLINE char* ldmatrix_address(u32 stage, int k) const {
    const u32 lane = threadIdx.x % 32, own = line(lane / 8 % 2, lane % 8);
    return start_of(stage) + own * 128 + ((k * 2 + lane / 16) ^ own % 8) * 16;
  }

 private:
  /// The line of a stage that is row `half * 8 + quad` of the MMA. Neighbouring quads, which load
  /// together, are four lines apart, where the swizzle puts their chunks in different banks.
  static FLY_INLINE u32 line(int half, u32 quad = threadIdx.x % 32 / 4) {
    return half * 8 + quad / 2 + quad % 2 * 4;
  }

  FLY_INLINE char* address(u32 stage, int half, int i) const {
    return start_of(stage) + line(half) * 128 + ((i * 4 + threadIdx.x % 4) ^ line(0)) * 16;
  }

  FLY_INLINE char* start_of(u32 stage) const {
    return dynamic_shared_memory() + (warp_ * P::kStages + stage) * kStageBytes;
  }

  FLY_INLINE Mbarrier& full(u32 stage) const {
    __shared__ Mbarrier mbarriers[Shape::kWarps][P::kStages];
    return mbarriers[warp_][stage];
  }

  u32 warp_;
};

}  // namespace fly

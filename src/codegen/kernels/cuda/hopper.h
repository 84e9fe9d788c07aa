// The building blocks that sm_90 added: TMA, mbarrier pipelines, clusters and `wgmma`.
#pragma once

#include "cuda/tile.h"

namespace fly {

constexpr int kWarpgroupThreads = 128;

/// A `CUtensorMap`, which the runtime encodes for each launch.
struct alignas(64) TensorMap {
  u64 words[16];
};

/// A phase completes once all arrivals have come, and all bytes that they said to expect.
class Mbarrier {
 public:
  FLY_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  FLY_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  FLY_INLINE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  FLY_INLINE void expect_tx(int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  /// Makes the phase also wait for this thread's `cp.async` copies so far.
  FLY_INLINE void expect_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  /// One arrival for the whole warp, at this mbarrier in each block of a cluster of `Blocks`.
  template <int Blocks = 1>
  FLY_INLINE void arrive_as_warp() {
    const u32 lane = threadIdx.x % 32;
    if (lane >= Blocks) return;
    if constexpr (Blocks == 1) return arrive();
    asm volatile(
        "{.reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [at];}" ::"r"(address()),
        "r"(lane)
        : "memory");
  }

  /// Waits until the phase of this parity has completed. After `init`, phase 1 counts as completed.
  FLY_INLINE void wait(u32 phase) {
#if __CUDA_ARCH__ >= 900
#define FLY_WAIT "try_wait"
#else
#define FLY_WAIT "test_wait"
#endif
    asm volatile("{.reg .pred done; again: mbarrier." FLY_WAIT
                 ".parity.shared.b64 done, [%0], %1;"
                 "@!done bra again;}" ::"r"(address()),
                 "r"(phase)
                 : "memory");
#undef FLY_WAIT
  }

  FLY_INLINE u32 address() const { return shared_address(this); }

 private:
  u64 state_;
};

/// A position in a circular pipeline. The phase flips each time that it wraps around.
template <int Stages>
struct PipelineState {
  u32 stage = 0, phase = 0;

  FLY_INLINE PipelineState operator++(int) {
    const PipelineState before = *this;
    if (++stage == Stages) stage = 0, phase ^= 1;
    return before;
  }
};

/// Where a TMA load puts its box, and the mbarrier that counts its bytes.
struct TmaDestination {
  u32 address, mbarrier;
  bool multicast = false;    ///< To both blocks of a cluster of 2.
  bool evict_first = false;  ///< For what is read once, and should not displace anything from L2.

  FLY_INLINE TmaDestination after(u32 bytes) const {
    return {address + bytes, mbarrier, multicast, evict_first};
  }
};

/// An operand that TMA brings into shared memory.
template <class Operand, class Params>
concept TmaLoaded =
    requires(const Params& p, TmaDestination to, Index batch, Index line, Index element) {
      // Loads the box that starts at that element of that line, with zeros where out of bounds.
      Operand::tma_load(p, to, batch, line, element);
    };

/// The B of a GEMM, by TMA. Two GEMMs that an epilogue combines (gate and up) alternate column by
/// column in N, but a box holds the columns of one and then those of the other.
template <class B, class Params>
concept TmaLoadedB = TmaLoaded<B, Params> && requires(const Params& p, Index n0, int line) {
  B::kConstant;               // The program never writes it, so it may be read before `pdl_wait`.
  B::kTransposed;             // It is N-major.
  B::column_of(p, n0, line);  // The column, less `n0`, in that line of the box that starts at `n0`.
};

/// Whether a GEMM has so few rows that it reads its weights once, and DRAM sets its pace.
template <class P>
FLY_INLINE bool streams_weights(const typename P::Params& p) {
  return P::B::kConstant && P::batches(p) * P::m(p) <= 64;
}

/// The full and empty mbarriers between one producer thread and some consumer warps.
template <int Stages>
struct Pipeline {
  using State = PipelineState<Stages>;

  Mbarrier full[Stages], empty[Stages];

  /// The count includes the consumers of other blocks that this one multicasts to.
  FLY_INLINE void init(int consumer_warps, int producer_threads = 1) {
    for (int stage = 0; stage < Stages; ++stage)
      full[stage].init(producer_threads), empty[stage].init(consumer_warps);
  }

  FLY_INLINE void producer_wait(State state) { empty[state.stage].wait(state.phase ^ 1); }
  /// Stage 0 is at `memory`.
  FLY_INLINE TmaDestination destination(State state, const char* memory, int stage_bytes) const {
    return {shared_address(memory) + state.stage * stage_bytes, full[state.stage].address()};
  }
  /// Waits until the stage is empty, and expects it to be filled, or to get `loaded_bytes`.
  FLY_INLINE TmaDestination producer_acquire(State state, const char* memory, int stage_bytes,
                                             int loaded_bytes = 0) {
    producer_wait(state);
    full[state.stage].arrive_expect_tx(loaded_bytes > 0 ? loaded_bytes : stage_bytes);
    return destination(state, memory, stage_bytes);
  }
  /// Keeps the block alive while consumers of another block may still arrive at its mbarriers.
  FLY_INLINE void producer_tail(State next) {
    for (int i = 0; i < Stages; ++i) producer_wait(next++);
  }

  FLY_INLINE void consumer_wait(State state) { full[state.stage].wait(state.phase); }
  /// Tells the producers of a cluster of `Blocks` that this warp has finished with the stage.
  template <int Blocks = 1>
  FLY_INLINE void consumer_release(u32 stage) {
    empty[stage].template arrive_as_warp<Blocks>();
  }
};

/// TMA and `wgmma` reach shared memory through the async proxy, and ordinary loads through the
/// generic one. Barriers do not order one against the other, so TMA could overwrite a stage under a
/// load that is still in flight. Each thread that has loaded from a stage calls this before it lets
/// the stage be refilled. The other direction needs none: a TMA load's completion implies a fence.
FLY_INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

FLY_INLINE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

template <class Params>
FLY_INLINE void prefetch_tensor_maps(const Params& p) {
  if (threadIdx.x < sizeof(p.maps) / sizeof(TensorMap))
    asm volatile("prefetch.tensormap [%0];" ::"l"(&p.maps[threadIdx.x]));
}

// `cluster_sync` in two halves, with other work between them.
FLY_INLINE void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
FLY_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// Stores two floats at `to` in the cluster's block 0, and counts their bytes on its `mbarrier`.
FLY_INLINE void st_async_to_rank_0(f32* to, f32 a, f32 b, const Mbarrier& mbarrier) {
  asm volatile(
      "{.reg .b32 to, at; mapa.shared::cluster.u32 to, %0, 0; mapa.shared::cluster.u32 at, %1, 0;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%2, %3}, [at];}" ::"r"(
          shared_address(to)),
      "r"(mbarrier.address()), "f"(a), "f"(b)
      : "memory");
}

FLY_INLINE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// For sm_120, ptxas turns a load into `shared::cluster` into a call. `shared::cta` avoids that, but
// needs CUDA 12.8, which only the later chips are sure to have.
#if __CUDA_ARCH__ >= 1000
#define FLY_OWN_BLOCK "cta"
#else
#define FLY_OWN_BLOCK "cluster"
#endif

FLY_INLINE void tma_load_4d(const TensorMap& map, TmaDestination to, i32 x, i32 y, i32 z, i32 w) {
#define FLY_TMA(to) "cp.async.bulk.tensor.4d.shared::" to ".global.mbarrier::complete_tx::bytes"
#define FLY_BOX "r"(to.address), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(to.mbarrier)
  if (to.multicast) {
    constexpr u16 kBothBlocks = 0b11;
    asm volatile(
        FLY_TMA("cluster") ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::FLY_BOX,
        "h"(kBothBlocks)
        : "memory");
  } else if (to.evict_first) {
    asm volatile(
        FLY_TMA(FLY_OWN_BLOCK) ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::FLY_BOX,
        "l"(evict_first_policy())
        : "memory");
  } else {
    asm volatile(FLY_TMA(FLY_OWN_BLOCK) " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::FLY_BOX
                 : "memory");
  }
#undef FLY_BOX
#undef FLY_TMA
#undef FLY_OWN_BLOCK
}

/// Loads the pixels that one tap reads for consecutive positions of a window. `start` is the first
/// channel, the first position's corner from the innermost side on, and its image.
template <int Sides>
FLY_INLINE void tma_load_im2col(const TensorMap& map, TmaDestination to,
                                const i32 (&start)[Sides + 2], const i32 (&tap)[Sides]) {
#define FLY_FORM(rank, cast, starts, taps, mask)                                                 \
  asm volatile("cp.async.bulk.tensor." rank                                                      \
               ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes" cast                \
               " [%0], [%1, {%3, %4, " starts "}], [%2], {" taps "}" mask ";" ::"r"(to.address), \
               "l"(&map), "r"(to.mbarrier), "r"(start[0]), "r"(start[1]), "r"(start[2]),         \
               "r"(start[Sides]), "r"(start[Sides + 1]), "h"(u16(tap[0])),                       \
               "h"(u16(tap[Sides / 2])), "h"(u16(tap[Sides - 1])), "h"(u16(0b11))                \
               : "memory")
#define FLY_TMA(rank, starts, taps)                               \
  if (to.multicast) {                                             \
    FLY_FORM(rank, ".multicast::cluster", starts, taps, ", %11"); \
  } else {                                                        \
    FLY_FORM(rank, "", starts, taps, "");                         \
  }
  if constexpr (Sides == 1) {
    FLY_TMA("3d", "%5", "%8")
  } else if constexpr (Sides == 2) {
    FLY_TMA("4d", "%5, %7", "%8, %9")
  } else {
    FLY_TMA("5d", "%5, %6, %7", "%8, %9, %10")
  }
#undef FLY_TMA
#undef FLY_FORM
}

// The shuffle tells the compiler that these are warp-uniform, so it can use uniform registers.
FLY_INLINE int warpgroup_index() { return shuffle(int(threadIdx.x / kWarpgroupThreads), 0); }
FLY_INLINE u32 warp_index() { return shuffle(threadIdx.x / 32, 0); }

/// The same number, which ptxas then keeps in a register of each thread. It would compute it again
/// in each step, or take it for uniform.
FLY_INLINE u32 kept(u32 value) { return shuffle(value, threadIdx.x % 32); }

/// A vote of a whole warpgroup, which synchronises at this named barrier.
FLY_INLINE bool warpgroup_all(int barrier, bool holds) {
  u32 all = holds;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %0, 0; bar.red.and.pred p, %1, 128, p; selp.u32 %0, 1, 0, p;}"
      : "+r"(all)
      : "r"(barrier)
      : "memory");
  return __all_sync(kFullMask, all);  // Tells the compiler that it is warp-uniform.
}

/// True in one lane. Unlike a test of the lane's index, it lets operands stay in uniform registers.
FLY_INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one;}"
               : "=r"(elected)::"memory");
  return elected != 0;
}

template <int Registers>
FLY_INLINE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
FLY_INLINE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// Makes `wgmma`'s descriptors for a tile whose lines of `SwizzleBytes` (128 or 64) TMA has
/// swizzled. `LeadingBytes` matters only to an MN-major tile that is wider than a line: it is the
/// distance between its boxes.
template <int SwizzleBytes, int LeadingBytes = 16>
struct SmemDescriptor {
  u32 address;

  /// From bit 0: the address, from 16: the leading offset, from 32: the stride between groups of 8
  /// lines, all in units of 16 bytes. From 62: the swizzle mode.
  FLY_INLINE u64 at(int bytes) const {
    constexpr u32 kHigh = 8 * SwizzleBytes / 16 | (SwizzleBytes == 128 ? 1U : 2U) << 30;
    return u64(kHigh) << 32 | (address % (1 << 18) / 16 + (bytes / 16 | LeadingBytes / 16 << 16));
  }
};

// The `wgmma` instructions themselves are generated hooks, since their operand lists depend on N.
FLY_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FLY_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
FLY_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Emits nothing, but keeps the compiler from moving uses of these registers across this point.
template <class T, int N>
FLY_INLINE void fence_registers(T (&registers)[N][4]) {
#pragma unroll
  for (int n = 0; n < 4 * N; ++n) {
    if constexpr (kSame<T, f32>) {
      asm volatile("" : "+f"(registers[n / 4][n % 4])::"memory");
    } else {
      asm volatile("" : "+r"(registers[n / 4][n % 4])::"memory");
    }
  }
}

/// `stmatrix.x4`, the inverse of `ldmatrix`.
template <bool Transposed>
FLY_INLINE void stmatrix(char* row, const u32 (&from)[4]) {
#define FLY_STORE(form)                                                                           \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form ".shared.b16 [%0], {%1, %2, %3, %4};"         \
               :                                                                                  \
               : "r"(shared_address(row)), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) \
               : "memory")
  if constexpr (Transposed) {
    FLY_STORE(".trans");
  } else {
    FLY_STORE("");
  }
#undef FLY_STORE
}

}  // namespace fly

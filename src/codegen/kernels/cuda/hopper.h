// What the kernels for sm_90 share: the copy engine, barriers in shared memory, and `wgmma`.
//
// An operand hook has `copy(p, transfer, batch, line, start)`, which asks the copy engine for a box
// of lines from the element `start` on. What lies outside the operand arrives as zeros.
#pragma once

#include "cuda/tile.h"

namespace fly {

constexpr int kGroupThreads = 128;

struct alignas(64) TensorMap {
  u64 words[16];
};

/// It opens each time that all arrivals, and all bytes that they announced, have come.
class Barrier {
 public:
  FLY_INLINE void start(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  FLY_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  FLY_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Arrives once for this warp, here or in each block of a cluster of `Blocks`.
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

  /// Waits for an even or an odd opening. At first, an odd one counts as past.
  FLY_INLINE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred open; again: mbarrier.try_wait.parity.shared.b64 open, [%0], %1;"
        "@!open bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  FLY_INLINE u32 address() const { return shared_address(this); }

 private:
  u64 state_;
};

/// A place in a ring of `Slots`.
template <int Slots>
struct Turn {
  u32 slot = 0, parity = 0;

  /// Moves on, and returns where it was.
  FLY_INLINE Turn take() {
    const Turn before = *this;
    if (++slot == Slots) slot = 0, parity ^= 1;
    return before;
  }
};

/// Where the copy engine puts a box, and whom it tells.
struct Transfer {
  u32 to, barrier;
  bool to_both = false;  ///< Blocks of a cluster of two.
  bool is_read_once = false;

  FLY_INLINE Transfer after(u32 bytes) const {
    return {to + bytes, barrier, to_both, is_read_once};
  }
};

/// The barriers of a ring that one thread fills, and that warps drain.
template <int Slots>
struct Pipeline {
  Barrier full[Slots], empty[Slots];

  FLY_INLINE void start(int warps) {
    for (int slot = 0; slot < Slots; ++slot) full[slot].start(1), empty[slot].start(warps);
  }

  /// Waits until the slot is free for these many bytes. The ring starts at `memory`.
  FLY_INLINE Transfer claim(Turn<Slots> turn, const char* memory, int bytes) {
    wait_until_empty(turn);
    full[turn.slot].arrive_expecting(bytes);
    return {shared_address(memory) + turn.slot * bytes, full[turn.slot].address()};
  }
  FLY_INLINE void wait_until_full(Turn<Slots> turn) { full[turn.slot].wait(turn.parity); }
  FLY_INLINE void wait_until_empty(Turn<Slots> turn) { empty[turn.slot].wait(turn.parity ^ 1); }

  /// A block must not end while another of its cluster may still arrive at its barriers.
  FLY_INLINE void outlive_arrivals(Turn<Slots> next) {
    for (int i = 0; i < Slots; ++i) wait_until_empty(next.take());
  }
};

FLY_INLINE void fence_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// Ends the start of all barriers, in a cluster of `Blocks`. Every thread calls it.
template <int Blocks, class Params>
FLY_INLINE void publish_barriers(const Params& p) {
  if (threadIdx.x < sizeof(p.maps) / sizeof(TensorMap))
    asm volatile("prefetch.tensormap [%0];" ::"l"(&p.maps[threadIdx.x]));
  fence_barriers();
  meet<Blocks>();
}

// The same in two halves, with other work between them.
FLY_INLINE void announce_barriers() {
  fence_barriers();
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
FLY_INLINE void await_barriers() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// Stores two numbers in the shared memory of a cluster's first block, and tells its barrier.
FLY_INLINE void send_to_first_block(f32* to, f32 a, f32 b, const Barrier& barrier) {
  asm volatile(
      "{.reg .b32 to, at; mapa.shared::cluster.u32 to, %0, 0; mapa.shared::cluster.u32 at, %1, 0;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%2, %3}, [at];}" ::"r"(
          shared_address(to)),
      "r"(barrier.address()), "f"(a), "f"(b)
      : "memory");
}

/// The policy for what is read once. It then pushes neither activations nor code out of L2.
FLY_INLINE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

FLY_INLINE void copy_box(const TensorMap& map, Transfer how, i32 x, i32 y, i32 z, i32 w) {
#define FLY_COPY "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define FLY_BOX "r"(how.to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(how.barrier)
  if (how.to_both) {
    asm volatile(FLY_COPY ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::FLY_BOX,
                 "h"(u16(3))
                 : "memory");
  } else if (how.is_read_once) {
    asm volatile(FLY_COPY ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::FLY_BOX,
                 "l"(evict_first())
                 : "memory");
  } else {
    asm volatile(FLY_COPY " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::FLY_BOX : "memory");
  }
#undef FLY_BOX
#undef FLY_COPY
}

/// The index of this thread's group of four warps, in a form that is known to be the warp's own.
FLY_INLINE int warp_group() { return exchange(int(threadIdx.x / kGroupThreads), 0); }

/// The same for this thread's warp.
FLY_INLINE u32 own_warp() { return exchange(threadIdx.x / 32, 0); }

/// Whether it holds in all threads of a group, which meet at this numbered barrier.
FLY_INLINE bool all_in_group(int barrier, bool holds) {
  u32 all = holds;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %0, 0; bar.red.and.pred p, %1, 128, p; selp.u32 %0, 1, 0, p;}"
      : "+r"(all)
      : "r"(barrier)
      : "memory");
  return __all_sync(kWholeWarp, all);  // So that it is known to be the same in the whole warp.
}

/// True in one thread of the warp, whose operands can then stay in the warp's own registers.
FLY_INLINE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one;}"
               : "=r"(elected)::"memory");
  return elected != 0;
}

template <int Count>
FLY_INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
FLY_INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

/// How `wgmma` finds a matrix whose lines of `LineBytes` the copy engine has swizzled. A transposed
/// matrix that is wider than a line goes on `ChunkBytes` further.
template <int LineBytes, int ChunkBytes = 16>
struct Matrix {
  u32 address;

  FLY_INLINE u64 at(int bytes) const {
    constexpr u32 kHigh = 8 * LineBytes / 16 | (LineBytes == 128 ? 1U : 2U) << 30;
    return u64(kHigh) << 32 | (address % (1 << 18) / 16 + (bytes / 16 | ChunkBytes / 16 << 16));
  }
};

// Products run behind the thread's back, in batches, from `begin_products` to `end_products`.
FLY_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FLY_INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int StillRunning>
FLY_INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(StillRunning) : "memory");
}

/// Keeps the compiler from moving work on these registers past this point.
template <class T, int N>
FLY_INLINE void hold(T (&registers)[N][4]) {
#pragma unroll
  for (int n = 0; n < 4 * N; ++n) {
    if constexpr (kSame<T, f32>) {
      asm volatile("" : "+f"(registers[n / 4][n % 4])::"memory");
    } else {
      asm volatile("" : "+r"(registers[n / 4][n % 4])::"memory");
    }
  }
}

/// The inverse of `load_matrices`.
template <bool Transposed>
FLY_INLINE void store_matrices(char* line, const u32 (&from)[4]) {
#define FLY_STORE(form)                                                                            \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form ".shared.b16 [%0], {%1, %2, %3, %4};"          \
               :                                                                                   \
               : "r"(shared_address(line)), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) \
               : "memory")
  if constexpr (Transposed) {
    FLY_STORE(".trans");
  } else {
    FLY_STORE("");
  }
#undef FLY_STORE
}

}  // namespace fly

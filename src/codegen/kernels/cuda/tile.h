// The building blocks of GEMM and attention on sm_80 and later: `cp.async`, `ldmatrix`, `mma.sync`,
// barriers and tile rasterisation.
//
// A "line" of an operand is a row of it as it lies in memory: a row of A, a column of B, a key. A
// "chunk" is 16 bytes of a line. A "step" is one iteration of a main loop, and a "stage" is the
// shared memory that a software pipeline fills for one step.
#pragma once

#include "cuda/common.h"

namespace fly {

/// Where a chunk lies in global memory. What follows its first `bytes` counts as zeros.
struct Source {
  const void* address;
  int bytes;
};

/// An operand that threads bring into shared memory, chunk by chunk.
template <class Operand, class Params>
concept ThreadLoaded = requires(const Params& p, Index batch, Index line, Index chunk) {
  Operand::kConstant;    // The program never writes it, so it may be read before `pdl_wait`.
  Operand::kLooksUp;     // `source` reads an index, so it must be given a chunk that exists.
  Operand::kTransposed;  // M- or N-major: `line` counts along K, and `chunk` along M or N.
  Operand::kCopies;      // Its chunks are contiguous and aligned, as `cp.async` needs.
  // The chunk's `Source`.
  requires !Operand::kCopies || requires { Operand::source(p, batch, line, chunk); };
  // The chunk's values in a `Pack`, by whatever loads and arithmetic it takes.
  Operand::gather(p, batch, line, chunk);
};

/// The sizes and types of C[batch, M, N] = A[batch, M, K] B[batch, N, K]^T.
template <class P>
concept GemmShape = requires(const typename P::Params& p) {
  typename P::Element;  // Of A, and of B unless that is quantized.
  typename P::Acc;      // The accumulators' type.
  P::kThreads;          // In a block.
  P::batches(p);        // This and the next three may depend on the call's sizes.
  P::m(p);
  P::n(p);  // GEMMs that share A lie side by side in it.
  P::k(p);
};

/// A GEMM whose A may be computed in the kernel, by a prologue such as a norm or a quantization.
template <class P>
concept WithPrologue = requires(const typename P::Params& p, Index row, int thread, bool publishes,
                                typename P::RowValues& row_values, void (*callback)(...)) {
  P::kHasPrologue;
  P::kThreadsPerRow;  // How many threads compute one row together.
  // Computes one row, and calls `pdl_wait` on the way. The first callback gets each run of it, as
  // `(k, pack)`. The second is called once the row's loads are in flight. Other results go to
  // `row_values` for the epilogue, and to global memory if this block `publishes` them.
  requires !P::kHasPrologue ||
               requires { P::prologue(p, row, thread, publishes, row_values, callback, callback); };
};

FLY_INLINE u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

FLY_INLINE char* dynamic_shared_memory() {
  extern __shared__ __align__(1024) char memory[];  // The 128-byte swizzle repeats after 1024.
  return memory;
}

/// For the size of two things that use the same shared memory at different times.
constexpr int larger(int a, int b) { return a > b ? a : b; }

FLY_INLINE void cp_async_word(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}
FLY_INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending>
FLY_INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}
FLY_INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// A barrier for all threads of a cluster of `Blocks`, which may be a single block.
template <int Blocks>
FLY_INLINE void cluster_sync() {
  if constexpr (Blocks > 1) {
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
  } else {
    __syncthreads();
  }
}

/// Distributed shared memory: the same variable in the block `rank` of a cluster of `Blocks`.
template <int Blocks, class T>
FLY_INLINE T* map_shared_rank(T* own, int rank) {
  if constexpr (Blocks > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
  return own;
}

// Barrier 0 is `__syncthreads`'s.
FLY_INLINE void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
FLY_INLINE void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// The part of K that a tile sums over.
struct KRange {
  Index begin, end;
};

/// A K range from bounds in units of `Unit`. They come from memory, so they are
/// clamped to a range that is within K and not empty.
template <int Unit>
FLY_INLINE KRange clamped_k_range(u32 begin, u32 end, Index k) {
  const Index units = ceil_div<Index>(k, Unit), first = minimum<u64>(begin, units - 1);
  return {first * Unit, minimum(maximum<Index>(minimum<u64>(end, units), first + 1) * Unit, k)};
}

struct Coord {
  Index m, n;
};

/// Tile rasterisation. Consecutive tiles go down a group of 8 tile rows and then on along N, so
/// that those that run together share A and B in L2.
FLY_INLINE Coord rasterise(Index tile, Index tiles_m, Index tiles_n) {
  constexpr int kGroupM = 8;
  const Index first_m = quotient(tile, kGroupM * tiles_n) * kGroupM,
              height = minimum<Index>(kGroupM, tiles_m - first_m),
              in_group = tile - first_m * tiles_n;
  return {first_m + remainder(in_group, height), quotient(in_group, height)};
}

/// Brings one chunk into shared memory: by `cp.async` if the operand allows it, and otherwise at
/// once, through registers. A chunk that is not `in_bounds` becomes zeros.
template <class Operand, class Params>
FLY_INLINE void load_chunk(const Params& p, char* to, Index batch, Index line, Index chunk,
                           bool in_bounds) {
  if constexpr (Operand::kCopies) {
    if (Operand::kLooksUp && !in_bounds) line = chunk = 0;
    const Source from = Operand::source(p, batch, line, chunk);
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from.address), "r"(in_bounds ? from.bytes : 0)
                 : "memory");
  } else {
    using Chunk = decltype(Operand::gather(p, batch, line, chunk));
    store(to, in_bounds ? Operand::gather(p, batch, line, chunk) : Chunk{});
  }
}

/// `ldmatrix.x4`. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool Transposed>
FLY_INLINE void ldmatrix(u32 (&to)[4], const char* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row)));
  }
}

/// Splits float32 numbers: `high` keeps the nearest TF32 number, and `low` gets the rest. The high
/// part of an infinity is 1 with its sign, since it must not meet the other operand's low part.
/// From 2^11 on, a low part may overflow a product by itself, so there it keeps the number's sign.
FLY_INLINE void split_tf32(u32 (&high)[4], u32 (&low)[4]) {
  constexpr u32 kHalfUlp = 0x1000, kKept = 0xffffe000;
  constexpr f32 kRoundsUp = 1 + 0x1.8p-12F;  // By about half a TF32 ulp, since an MMA truncates.
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const f32 whole = __uint_as_float(high[i]);
    f32 nearest = __uint_as_float((high[i] + (::fabsf(whole) < 0x1p11F ? kHalfUlp : 0)) & kKept);
    if (::fabsf(nearest) == infinity()) nearest = ::copysignf(1.0F, whole);
    high[i] = __float_as_uint(nearest);
    low[i] = __float_as_uint((whole - nearest) * kRoundsUp);
  }
}

/// c += a b, by an m16n8 `mma.sync` over 32 bytes of K. `f32` means TF32, and `u8` an unsigned `a`
/// with a signed `b`. c[i] is in row lane / 4 + i / 2 * 8 and column lane % 4 * 2 + i % 2.
template <class Element, class Acc>
FLY_INLINE void mma(Acc (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define FLY_MMA(c, form, kind)                                                                    \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<Element, bf16>) {
    FLY_MMA(c, "m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (kSame<Element, f16>) {
    FLY_MMA(c, "m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (kSame<Element, f32>) {
    FLY_MMA(c, "m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  } else if constexpr (kSame<Element, e4m3>) {
    f32 partial[4] = {};  // Tensor cores accumulate fp8 in reduced precision, so promote each MMA.
    FLY_MMA(partial, "m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
#pragma unroll
    for (int i = 0; i < 4; ++i) c[i] += partial[i];
  } else if constexpr (kSame<Element, u8>) {
    FLY_MMA(c, "m16n8k32.row.col.s32.u8.s8.s32", "+r");
  } else {
    FLY_MMA(c, "m16n8k32.row.col.s32.s8.s8.s32", "+r");
  }
#undef FLY_MMA
}

}  // namespace fly

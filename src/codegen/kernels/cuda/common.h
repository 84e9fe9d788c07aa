// What every CUDA kernel includes: vectors in registers, overlap, and work across threads.
#pragma once

#include "cuda/math.h"
#include "scalar.h"

namespace fly {

// Index arithmetic, for operands that are known not to be negative.
FLY_INLINE Index quotient(Wrapping<Index> a, Wrapping<Index> b) { return Index(a / b); }
FLY_INLINE Index rest(Wrapping<Index> a, Wrapping<Index> b) { return Index(a % b); }

/// The same, given 2^62 / b rounded up.
FLY_INLINE Index quotient(Wrapping<Index> a, Wrapping<Index> b, u64 reciprocal) {
  if constexpr (sizeof(Index) == 8) return quotient(a, b);
  return Index((u64(a) * u32(reciprocal >> 32) + __umulhi(a, u32(reciprocal))) >> 30);
}
FLY_INLINE Index rest(Wrapping<Index> a, Wrapping<Index> b, u64 reciprocal) {
  return Index(a - quotient(a, b, reciprocal) * b);
}

// A kernel may start while the one ahead still runs. Until it has waited, it writes nothing, and
// reads only memory that the program never writes.
FLY_INLINE void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FLY_INLINE void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class T>
FLY_INLINE Wide<T> read(const T* from, Index offset) {
  return widen(from[offset]);
}
template <class T>
FLY_INLINE void write(T* to, Index offset, Wide<T> value) {
  to[offset] = narrow<T>(value);
}

/// Neighbouring elements as they lie in memory. Positions must be known after unrolling.
template <class T, int N>
struct Pack {
  static constexpr int kBytes = sizeof(T) * N;
  u32 words[(kBytes + 3) / 4];

  FLY_INLINE Wide<T> operator[](int i) const {
    if constexpr (sizeof(T) == 8) {
      return reinterpret<T>(u64(words[2 * i + 1]) << 32 | words[2 * i]);
    } else if constexpr (sizeof(T) == 4) {
      return reinterpret<T>(words[i]);
    } else if constexpr (kSame<T, bf16>) {
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000);
    } else if constexpr (sizeof(T) == 2) {
      return widen(reinterpret<T>(u16(words[i / 2] >> (i % 2 * 16))));
    } else if constexpr (kIsFloat8<T>) {
      return widen(T{u8(words[i / 4] >> (i % 4 * 8))});
    } else {
      return T(u8(words[i / 4] >> (i % 4 * 8)));
    }
  }
};

template <class T, int N>
FLY_INLINE Pack<T, N> pack(const Wide<T> (&values)[N]) {
  Pack<T, N> packed{};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (sizeof(T) == 8) {
      packed.words[2 * i] = u32(reinterpret<u64>(values[i]));
      packed.words[2 * i + 1] = u32(reinterpret<u64>(values[i]) >> 32);
    } else if constexpr (sizeof(T) == 4) {
      packed.words[i] = reinterpret<u32>(values[i]);
    } else if constexpr (kIsHalf<T>) {
      if (i % 2 == 0) packed.words[i / 2] = pair_of<T>(values[i], values[N > 1 ? i | 1 : i]);
    } else if constexpr (kSame<T, e4m3>) {
      if (i % 2 == 0)
        packed.words[i / 4] |= e4m3_pair(values[i], values[N > 1 ? i | 1 : i]) << (i % 4 * 8);
    } else if constexpr (kSame<T, e5m2>) {
      packed.words[i / 4] |= Float8<T>::encode(values[i]) << (i % 4 * 8);
    } else {
      using Bits = Choose<sizeof(T) == 2, u16, u8>;
      packed.words[i * sizeof(T) / 4] |= u32(Bits(values[i])) << (i * sizeof(T) % 4 * 8);
    }
  }
  return packed;
}

/// Zeros unless `wanted`. The address is a multiple of the pack's size, or of 16.
template <int N, class T>
FLY_INLINE Pack<T, N> load(const T* from, bool wanted = true) {
  constexpr int kBytes = Pack<T, N>::kBytes;
  Pack<T, N> packed{};
  u32* to = packed.words;
  if (!wanted) return packed;
  if constexpr (kBytes <= 4) {
    to[0] = *reinterpret_cast<const Choose<kBytes == 1, u8, Choose<kBytes == 2, u16, u32>>*>(from);
  } else if constexpr (kBytes == 8) {
    const uint2 v = *reinterpret_cast<const uint2*>(from);
    to[0] = v.x, to[1] = v.y;
  } else {
#pragma unroll
    for (int i = 0; i < kBytes / 16; ++i) {
      const uint4 v = reinterpret_cast<const uint4*>(from)[i];
      to[4 * i] = v.x, to[4 * i + 1] = v.y, to[4 * i + 2] = v.z, to[4 * i + 3] = v.w;
    }
  }
  return packed;
}

template <class T, int N>
FLY_INLINE void store(void* to, const Pack<T, N>& packed) {
  constexpr int kBytes = Pack<T, N>::kBytes;
  const u32* from = packed.words;
  if constexpr (kBytes <= 4) {
    *static_cast<Choose<kBytes == 1, u8, Choose<kBytes == 2, u16, u32>>*>(to) = from[0];
  } else if constexpr (kBytes == 8) {
    *static_cast<uint2*>(to) = {from[0], from[1]};
  } else {
#pragma unroll
    for (int i = 0; i < kBytes / 16; ++i)
      static_cast<uint4*>(to)[i] = {from[4 * i], from[4 * i + 1], from[4 * i + 2], from[4 * i + 3]};
  }
}

// The same for a run whose wanted lanes lie together, but may not be all of them.
template <int N, class T, class Wanted>
FLY_INLINE Pack<T, N> load_ragged(const T* from, Wanted wanted) {
  if (wanted(0) && wanted(N - 1)) return load<N>(from);
  Wide<T> values[N];
#pragma unroll
  for (int lane = 0; lane < N; ++lane) values[lane] = wanted(lane) ? widen(from[lane]) : 0;
  return pack<T>(values);
}

/// If `is_straight`, the lanes' offsets count up from `start`, which may be anywhere in a word.
template <int N, class T, class Wanted, class Offset>
FLY_INLINE Pack<T, N> load_unaligned(const T* from, Index start, bool is_straight, Wanted wanted,
                                     Offset offset) {
  constexpr int kWords = Pack<T, N>::kBytes / 4, kPerWord = 4 / sizeof(T);
  if (is_straight && wanted(0) && wanted(N - 1)) {
    const u32* words = reinterpret_cast<const u32*>(from) + quotient(start, kPerWord);
    Pack<T, N> packed;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      packed.words[i] = __funnelshift_r(words[i], words[i + 1], u32(start) * sizeof(T) * 8);
    return packed;
  }
  Wide<T> values[N];
#pragma unroll
  for (int lane = 0; lane < N; ++lane) values[lane] = wanted(lane) ? read(from, offset(lane)) : 0;
  return pack<T>(values);
}

template <class T, int N, class Wanted>
FLY_INLINE void store_ragged(T* to, const Pack<T, N>& packed, Wanted wanted) {
  if (wanted(0) && wanted(N - 1)) return store(to, packed);
#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    if (wanted(lane)) write(to, lane, packed[lane]);
  }
}

constexpr u32 kWholeWarp = 0xffffffff;

/// The value of the thread `source` of this warp.
template <class T>
FLY_INLINE T exchange(T value, int source) {
  return T(__shfl_sync(kWholeWarp, Choose<sizeof(T) < 4, i32, T>(value), source));
}
template <class T>
FLY_INLINE Found<T> exchange(Found<T> found, int source) {
  return {exchange(found.value, source), exchange(found.index, source)};
}

/// Joins the values of a team of `Threads`, and gives all of them the same result. They are
/// neighbours, or a warp apart. Every thread of the block calls `post`, and then `collect`, with a
/// barrier between unless the team lies in one warp. Each `Slot` has shared memory of its own.
template <class T, int Threads, bool AcrossWarps, int Slot>
struct Team {
  static constexpr int kWarps = AcrossWarps ? Threads : Threads / 32;

  template <class Join>
  static FLY_INLINE T post(T value, Join join) {
#pragma unroll
    for (int step = 1; !AcrossWarps && step < (Threads < 32 ? Threads : 32); step *= 2)
      value = join(value, exchange(value, threadIdx.x % 32 ^ step));
    if constexpr (kWarps > 1) {
      if (AcrossWarps || threadIdx.x % 32 == 0)
        partial()[threadIdx.x / (AcrossWarps ? 1 : 32)] = value;
    }
    return value;
  }

  template <class Join>
  static FLY_INLINE T collect(T value, Join join) {
    if constexpr (kWarps > 1) {
      const T* own = partial() + (AcrossWarps ? threadIdx.x % 32 : threadIdx.x / Threads * kWarps);
      T values[2 * kWarps - 1];  // A tree, level by level.
#pragma unroll
      for (int i = 0; i < kWarps; ++i) values[i] = own[i * (AcrossWarps ? 32 : 1)];
#pragma unroll
      for (int i = 0; i < kWarps - 1; ++i)
        values[kWarps + i] = join(values[2 * i], values[2 * i + 1]);
      value = values[2 * kWarps - 2];
    }
    return value;
  }

 private:
  static FLY_INLINE T* partial() {
    __shared__ __align__(16) T memory[AcrossWarps ? Threads * 32 : 32];
    return memory;
  }
};

template <int Threads, int Slot, class T, class Join>
FLY_INLINE T join_neighbours(T value, Join join) {
  using Own = Team<T, Threads, false, Slot>;
  value = Own::post(value, join);
  if constexpr (Threads > 32) __syncthreads();
  return Own::collect(value, join);
}

/// One step of a scan by each `Threads` neighbours: a warp or a whole block. `carry` joins all
/// earlier steps, before and after.
template <int Threads, class T, class Join>
FLY_INLINE T scan_neighbours(T value, T& carry, Join join) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T before = exchange(value, lane - step);
    if (lane >= step) value = join(before, value);
  }
  if constexpr (Threads == 32) {
    value = join(carry, value);
    carry = exchange(value, 31);
  } else {
    __shared__ T totals[Threads / 32];
    __syncthreads();
    if (lane == 31) totals[warp] = value;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Threads / 32; ++i) {
      if (i == warp) value = join(carry, value);
      carry = join(carry, totals[i]);
    }
  }
  return value;
}

}  // namespace fly

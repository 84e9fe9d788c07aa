// What every CUDA kernel includes: PDL, vector loads and stores, and reductions across threads.
//
// A "run" is a few consecutive elements that one thread handles as a vector. In this file its
// "lanes" are those elements.
#pragma once

#include "cuda/math.h"
#include "scalar.h"

namespace fly {

// Index arithmetic, for operands that are known not to be negative.
FLY_INLINE Index quotient(Wrapping<Index> a, Wrapping<Index> b) { return Index(a / b); }
FLY_INLINE Index remainder(Wrapping<Index> a, Wrapping<Index> b) { return Index(a % b); }

/// The same without a division: a / b = (a * reciprocal) >> 62 for a, b < 2^31, where the host
/// gives reciprocal = ceil(2^62 / b).
FLY_INLINE Index quotient(Wrapping<Index> a, Wrapping<Index> b, u64 reciprocal) {
  if constexpr (sizeof(Index) == 8) return quotient(a, b);
  return Index((u64(a) * u32(reciprocal >> 32) + __umulhi(a, u32(reciprocal))) >> 30);
}
FLY_INLINE Index remainder(Wrapping<Index> a, Wrapping<Index> b, u64 reciprocal) {
  return Index(a - quotient(a, b, reciprocal) * b);
}

// Programmatic dependent launch (PDL) starts a kernel while the previous one still runs. Every path
// must call `pdl_wait`. Until then it writes nothing, and reads only what the program never writes.
FLY_INLINE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FLY_INLINE void pdl_wait() {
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

/// A run in registers, packed as it is in memory. Indices must be constants after unrolling.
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

/// A predicated vector load, which gives zeros unless `wanted`. `from` is aligned to the pack's
/// size, or to 16 bytes if the pack is larger.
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

/// Each lane gets the element that `kElements` names for it, or 0 for -1.
template <int... kElements, class T, int N>
FLY_INLINE Pack<T, sizeof...(kElements)> permuted(const Pack<T, N>& from) {
  constexpr int kFrom[] = {kElements...}, kSize = sizeof(T), kPart = kSize < 4 ? kSize : 4;
  Pack<T, sizeof...(kElements)> packed{};
#pragma unroll
  for (int to = 0; to < packed.kBytes; to += kPart) {  // In bytes.
    const int at = kFrom[to / kSize] * kSize + to % kSize;
    if (at >= 0)
      packed.words[to / 4] |= (from.words[at / 4] >> at % 4 * 8 & ~0U >> (32 - kPart * 8))
                              << to % 4 * 8;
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

/// Loads the lanes for which `wanted(lane)` holds, which must be consecutive, and zeros the others.
template <int N, class T, class Wanted>
FLY_INLINE Pack<T, N> load_ragged(const T* from, Wanted wanted) {
  if (wanted(0) && wanted(N - 1)) return load<N>(from);
  Wide<T> values[N];
#pragma unroll
  for (int lane = 0; lane < N; ++lane) values[lane] = wanted(lane) ? widen(from[lane]) : 0;
  return pack<T>(values);
}

/// Loads lane i from `offset(i)`. If `is_contiguous`, that is `start + i`, so whole words are
/// loaded and funnel-shifted into place, wherever in a word `start` lies.
template <int N, class T, class Wanted, class Offset>
FLY_INLINE Pack<T, N> load_unaligned(const T* from, Index start, bool is_contiguous, Wanted wanted,
                                     Offset offset) {
  constexpr int kWords = Pack<T, N>::kBytes / 4, kPerWord = 4 / sizeof(T);
  if (is_contiguous && wanted(0) && wanted(N - 1)) {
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

constexpr u32 kFullMask = 0xffffffff;

/// The value that lane `source` of this warp holds.
template <class T>
FLY_INLINE T shuffle(T value, int source) {
  return T(__shfl_sync(kFullMask, Choose<sizeof(T) < 4, i32, T>(value), source));
}
template <class T>
FLY_INLINE Found<T> shuffle(Found<T> found, int source) {
  return {shuffle(found.value, source), shuffle(found.index, source)};
}

/// An all-reduce within each team of `Threads`: consecutive threads, or with `AcrossWarps` the same
/// lane of consecutive warps. Every thread of the block calls `begin` and then `end`, with a
/// `__syncthreads` between them unless a team lies in one warp. Reductions that share that barrier
/// need different `Id`s, which give them different shared memory.
template <class T, int Threads, bool AcrossWarps, int Id>
struct AllReduce {
  static constexpr int kWarps = AcrossWarps ? Threads : Threads / 32;

  /// Reduces within the warp, and writes the warp's result to shared memory.
  template <class Combine>
  static FLY_INLINE T begin(T value, Combine combine) {
#pragma unroll
    for (int step = 1; !AcrossWarps && step < (Threads < 32 ? Threads : 32); step *= 2)
      value = combine(value, shuffle(value, threadIdx.x % 32 ^ step));
    if constexpr (kWarps > 1) {
      if (AcrossWarps || threadIdx.x % 32 == 0)
        partial()[threadIdx.x / (AcrossWarps ? 1 : 32)] = value;
    }
    return value;
  }

  /// Combines the results of the team's warps.
  template <class Combine>
  static FLY_INLINE T end(T value, Combine combine) {
    if constexpr (kWarps > 1) {
      const T* own = partial() + (AcrossWarps ? threadIdx.x % 32 : threadIdx.x / Threads * kWarps);
      T tree[2 * kWarps - 1];  // The leaves first, and the root last.
#pragma unroll
      for (int i = 0; i < kWarps; ++i) tree[i] = own[i * (AcrossWarps ? 32 : 1)];
#pragma unroll
      for (int i = 0; i < kWarps - 1; ++i) tree[kWarps + i] = combine(tree[2 * i], tree[2 * i + 1]);
      value = tree[2 * kWarps - 2];
    }
    return value;
  }

 private:
  static FLY_INLINE T* partial() {
    __shared__ __align__(16) T memory[AcrossWarps ? Threads * 32 : 32];
    return memory;
  }
};

/// Both halves of an `AllReduce` over each `Threads` consecutive threads.
template <int Threads, class T, class Combine>
FLY_INLINE T all_reduce(T value, Combine combine) {
  using Reduction = AllReduce<T, Threads, false, 0>;
  value = Reduction::begin(value, combine);
  if constexpr (Threads > 32) __syncthreads();
  return Reduction::end(value, combine);
}

/// Scans one element per thread over a warp (`Threads` = 32) or over the whole block. `carry` is
/// the total of earlier calls, and grows by this call's elements.
template <int Threads, class T, class Combine>
FLY_INLINE T inclusive_scan(T value, T& carry, Combine combine) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T before = shuffle(value, lane - step);
    if (lane >= step) value = combine(before, value);
  }
  if constexpr (Threads == 32) {
    value = combine(carry, value);
    carry = shuffle(value, 31);
  } else {
    __shared__ T totals[Threads / 32];
    __syncthreads();
    if (lane == 31) totals[warp] = value;
    __syncthreads();
    constexpr int kWarps = Threads / 32;
    T through = totals[lane % kWarps];
#pragma unroll
    for (int step = 1; step < kWarps; step *= 2) {
      const T before = shuffle(through, lane - step);
      if (lane >= step) through = combine(before, through);
    }
    through = combine(carry, through);
    const T earlier = shuffle(through, warp - 1);
    value = combine(warp > 0 ? earlier : carry, value);
    carry = shuffle(through, kWarps - 1);
  }
  return value;
}

}  // namespace fly

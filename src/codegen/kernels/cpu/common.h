// What every CPU kernel includes.
#pragma once

// These two passes turn selects into branches, which keep a loop from being vectorized.
#ifndef __clang__
#pragma GCC optimize("no-tree-pre", "no-thread-jumps")
#endif

#include "cpu/math.h"
#include "scalar.h"

// Precedes a loop whose iterations are independent, so that it is vectorized. `omp simd` would not
// do: under it GCC keeps small structs in memory, and gives up. Nor does GCC vectorize a short loop
// that it has already unrolled.
#ifdef __clang__
#define FLY_LANES _Pragma("clang loop vectorize(assume_safety)")
#else
#define FLY_LANES _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif

namespace fly {

constexpr int kCacheLineBytes = 64;

// Index arithmetic, for operands that are known not to be negative.
FLY_INLINE i64 quotient(u64 a, u64 b) { return i64(a / b); }
FLY_INLINE i64 remainder(u64 a, u64 b) { return i64(a % b); }

/// How much of `total` lies in the tile that begins at `start`. A constant, wherever it can be.
FLY_INLINE int tile_extent(i64 total, i64 start, int tile) {
  if (__builtin_constant_p(total) && (total % tile == 0 || total < tile))
    return total < tile ? total : tile;
  return minimum<i64>(tile, total - start);
}

#define FLY_INLINE_LAMBDA __attribute__((always_inline))

/// Calls `visit(first, length, repeated)` for pieces of `count`. Whole ones have a length that the
/// compiler knows, which lets a reduction's accumulators stay in registers. The remainder goes in
/// pieces of `Tail`, unless that is 0. The last one then ends at `count`, and its first `repeated`
/// elements have been visited before.
template <int Length, int Tail, class Visit>
FLY_INLINE void for_each_piece(i64 count, Visit visit) {
  const i64 whole = count / Length * Length;
#pragma GCC unroll 1
  for (i64 first = 0; first < whole; first += Length) visit(first, Length, 0);
  if (Tail == 0 || count < Tail) {
    if (whole < count) visit(whole, count - whole, 0);
    return;
  }
#pragma GCC unroll 1
  for (i64 next = whole; next < count; next += Tail) {
    const i64 first = minimum<i64>(next, count - Tail);
    visit(first, Tail, i32(next - first));
  }
}

/// A bool stays a byte, since GCC does not vectorize a select between two `bool`s.
template <class T>
FLY_INLINE Choose<kSame<T, bool>, u8, Wide<T>> read(const T* from, i64 offset) {
  if constexpr (kSame<T, bool>) {
    return reinterpret_cast<const u8*>(from)[offset];
  } else if constexpr (!kSame<T, Wide<T>>) {
    return widen(T{reinterpret_cast<const decltype(T::bits)*>(from)[offset]});
  } else {
    return from[offset];
  }
}

template <class T>
FLY_INLINE void write(T* to, i64 offset, Wide<T> value) {
  if constexpr (!kSame<T, Wide<T>>) {
    reinterpret_cast<decltype(T::bits)*>(to)[offset] = narrow<T>(value).bits;
  } else {
    to[offset] = value;
  }
}

/// The same number, of which the compiler then knows nothing.
FLY_INLINE i32 opaque(i32 value) {
  asm("" : "+r"(value));
  return value;
}

/// What a loop over padding reads. Loading the kernel maps its pages. A masked load with no lane
/// set would not, and takes hundreds of cycles on a page that is not mapped.
template <class T>
static const T* const kZeros = [] {
  alignas(64) static T all[8192];
  const auto* bytes = reinterpret_cast<const volatile char*>(all);
  for (u64 i = 0; i < sizeof all; i += kCacheLineBytes) static_cast<void>(+bytes[i]);
  return all;
}();

FLY_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

/// Into L1. The elements need not exist.
template <class T>
FLY_INLINE void prefetch(const T* first, i64 count) {
#pragma GCC unroll 1
  for (i64 i = 0; i < count; i += kCacheLineBytes / sizeof(T)) __builtin_prefetch(first + i);
}

/// A reduction's accumulators, one for each lane of a vectorized loop.
template <class T, int Lanes>
struct LaneReducer {
  T values[Lanes];

  FLY_INLINE explicit LaneReducer(T start) {
    // A loop that stores zeros would become `rep stos`, which is slow to start.
#pragma GCC unroll 64
    for (int i = 0; i < Lanes; ++i) values[i] = start;
  }

  /// Adds the other's sums, and clears it.
  FLY_INLINE void take(LaneReducer<f32, Lanes>& other) {
    FLY_LANES
    for (int i = 0; i < Lanes; ++i) values[i] += other.values[i], other.values[i] = 0;
  }

  /// `InVectors` is for accumulators that vectors wrote. After scalar stores, a vector load stalls.
  template <bool InVectors, int Half = Lanes / 2, class Combine>
  FLY_INLINE T reduce(Combine combine) {
    if constexpr (Half == 0) {
      return values[0];
    } else {
      const auto join = [&](int i)
                            FLY_INLINE_LAMBDA { values[i] = combine(values[i], values[i + Half]); };
      if constexpr (InVectors) {
        FLY_LANES
        for (int i = 0; i < Half; ++i) join(i);
      } else {
        for (int i = 0; i < Half; ++i) join(i);
      }
      return reduce<InVectors, Half / 2>(combine);
    }
  }
};

/// The same for argmax and argmin. Each lane must get its elements in order. The first NaN wins.
template <bool Largest, class T, int Lanes>
struct LaneArgReducer {
  static constexpr i64 kNone = i64(1) << 62;
  LaneReducer<T, Lanes> best;
  LaneReducer<i64, Lanes> indices{kNone};

  FLY_INLINE explicit LaneArgReducer(T start) : best(start) {}

  FLY_INLINE void update(int lane, T value, i64 index) {
    const T old_value = best.values[lane];
    const i64 old_index = indices.values[lane];
    const bool wins = (old_index == kNone) | (Largest ? value > old_value : value < old_value) |
                      ((value != value) & (old_value == old_value));
    best.values[lane] = wins ? value : old_value;
    indices.values[lane] = wins ? index : old_index;
  }

  /// The least index of the lanes that hold the extreme.
  template <bool InVectors>
  FLY_INLINE i64 reduce() {
    const T extreme = LaneReducer<T, Lanes>(best).template reduce<InVectors>(
        [](T a, T b) { return Largest ? maximum(a, b) : minimum(a, b); });
    FLY_LANES
    for (int i = 0; i < Lanes; ++i) {
      const T own = best.values[i];
      indices.values[i] = (own == extreme) | (own != own) ? indices.values[i] : kNone;
    }
    return indices.template reduce<InVectors>([](i64 a, i64 b) { return minimum(a, b); });
  }
};

}  // namespace fly

// What every CPU kernel includes.
#pragma once

// These two passes turn choices between values into branches, which keep a loop scalar.
#ifndef __clang__
#pragma GCC optimize("no-tree-pre", "no-thread-jumps")
#endif

#include "cpu/math.h"
#include "scalar.h"

// Precedes a loop whose turns are independent, so that it becomes vector code. Under `omp simd`,
// GCC keeps each small struct in memory, and then gives up. Nor would it join a short loop again
// once unrolled.
#ifdef __clang__
#define FLY_LANES _Pragma("clang loop vectorize(assume_safety)")
#else
#define FLY_LANES _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif

namespace fly {

// Index arithmetic, for operands that are known not to be negative.
FLY_INLINE i64 quotient(u64 a, u64 b) { return i64(a / b); }
FLY_INLINE i64 remainder(u64 a, u64 b) { return i64(a % b); }

/// How much of `total` lies in the tile that begins at `start`. A constant, wherever it can be.
FLY_INLINE int part_of(i64 total, i64 start, int tile) {
  if (__builtin_constant_p(total) && (total % tile == 0 || total < tile))
    return total < tile ? total : tile;
  return minimum<i64>(tile, total - start);
}

/// A truth value stays a byte, since GCC makes no vector code of a choice between two `bool`s.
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

/// Asks for elements that will soon be needed. They need not exist.
template <class T>
FLY_INLINE void fetch(const T* first, i64 count) {
#pragma GCC unroll 1
  for (i64 i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(first + i);
}

/// A reduction's running results, one for each lane of a loop.
template <class T, int Lanes>
struct Totals {
  T values[Lanes];

  FLY_INLINE explicit Totals(T start) {
    for (T& value : values) value = start;
  }

  template <int Half = Lanes / 2, class Join>
  FLY_INLINE T joined(Join join) {
    if constexpr (Half == 0) {
      return values[0];
    } else {
      for (int i = 0; i < Half; ++i) values[i] = join(values[i], values[i + Half]);
      return joined<Half / 2>(join);
    }
  }
};

/// The same for one that finds an index. Each lane must meet its elements in order.
template <bool Largest, class T, int Lanes>
struct Finds {
  static constexpr i64 kNone = i64(1) << 62;
  Totals<T, Lanes> best;
  Totals<i64, Lanes> indices{kNone};

  FLY_INLINE explicit Finds(T start) : best(start) {}

  FLY_INLINE void offer(int lane, T value, i64 index) {
    const T known = best.values[lane];
    const i64 place = indices.values[lane];
    const bool wins = (place == kNone) | (Largest ? value > known : value < known) |
                      ((value != value) & (known == known));
    best.values[lane] = wins ? value : known;
    indices.values[lane] = wins ? index : place;
  }

  FLY_INLINE i64 joined() const {
    Found<T> found = {best.values[0], indices.values[0]};
#pragma GCC unroll 1
    for (int i = 1; i < Lanes; ++i)
      found = better<Largest>(found, {best.values[i], indices.values[i]});
    return found.index;
  }
};

}  // namespace fly

// What every CPU kernel includes.
#pragma once

#include "cpu_math.h"
#include "scalar.h"

namespace fly {

// Index arithmetic, for operands that are known not to be negative.
FLY_INLINE i64 quotient(u64 a, u64 b) { return i64(a / b); }
FLY_INLINE i64 rest(u64 a, u64 b) { return i64(a % b); }

template <class T>
FLY_INLINE Wide<T> read(const T* from, i64 offset) {
  if constexpr (kSame<T, bool>) {
    return reinterpret_cast<const u8*>(from)[offset] != 0;
  } else if constexpr (kIsHalf<T>) {
    return widen(T{reinterpret_cast<const u16*>(from)[offset]});
  } else {
    return from[offset];
  }
}

template <class T>
FLY_INLINE void write(T* to, i64 offset, Wide<T> value) {
  if constexpr (kIsHalf<T>) {
    reinterpret_cast<u16*>(to)[offset] = narrow<T>(value).bits;
  } else {
    to[offset] = value;
  }
}

}  // namespace fly

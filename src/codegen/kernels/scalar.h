// Operations on single elements, with PyTorch's meaning. A device's own math header comes first.
#pragma once

#include "float8.h"
#include "types.h"

namespace fly {

/// Integers wrap, which only unsigned ones do by definition.
template <class T>
using Wrapping = Choose<kIsFloat<T>, T, Choose<sizeof(T) == 8, u64, u32>>;

template <class T>
FLY_INLINE T add(T a, T b) {
  return T(Wrapping<T>(a) + Wrapping<T>(b));
}
template <class T>
FLY_INLINE T sub(T a, T b) {
  return T(Wrapping<T>(a) - Wrapping<T>(b));
}
template <class T>
FLY_INLINE T mul(T a, T b) {
  return T(Wrapping<T>(a) * Wrapping<T>(b));
}
template <class T>
FLY_INLINE T negate(T a) {
  return T(-Wrapping<T>(a));
}
template <class T>
FLY_INLINE T absolute(T a) {
  return a < 0 ? negate(a) : a;
}

template <class T>
FLY_INLINE bool is_minus_one(T a) {
  return a < 0 && a == T(-1);
}

// Integer division by zero gives 0, and never traps.
template <class T>
FLY_INLINE T divide(T a, T b) {
  if constexpr (kIsFloat<T>) return a / b;
  return b == 0 ? T(0) : is_minus_one(b) ? negate(a) : T(a / b);
}

template <class T>
FLY_INLINE T truncated_rest(T a, T b) {
  return b == 0 || is_minus_one(b) ? T(0) : T(a % b);
}

template <class T>
FLY_INLINE T floored_rest(T a, T b) {
  const T rest = truncated_rest(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}

template <class T>
FLY_INLINE T floor_divide(T a, T b) {
  const T rest = truncated_rest(a, b);
  const T borrow = rest != 0 && (rest < 0) != (b < 0) ? 1 : 0;
  if constexpr (kIsFloat<T>) {
    const T quotient = round((a - rest) / b - borrow);
    return b == 0 ? a / b : quotient != 0 ? quotient : copysign(T(0), a / b);
  }
  return T(divide(a, b) - borrow);
}

// A NaN wins.
template <class T>
FLY_INLINE T minimum(T a, T b) {
  return (a < b) | (a != a) ? a : b;
}
template <class T>
FLY_INLINE T maximum(T a, T b) {
  return (a > b) | (a != a) ? a : b;
}

template <class T>
FLY_INLINE T log_add_exp(T a, T b) {
  const T gap = a == b ? T(0) : absolute(a - b);  // Equal infinities have no difference.
  return maximum(a, b) + log1p(exp(-gap));
}

template <class T>
FLY_INLINE T power(T base, T exponent) {
  if (exponent < 0)
    return base == 1 ? T(1) : is_minus_one(base) ? T((exponent & 1) != 0 ? -1 : 1) : T(0);
  T result = 1;
  for (u64 rest = exponent; rest != 0; rest >>= 1) {
    if ((rest & 1) != 0) result = mul(result, base);
    base = mul(base, base);
  }
  return result;
}

template <class T>
FLY_INLINE T bit_and(T a, T b) {
  return T(a & b);
}
template <class T>
FLY_INLINE T bit_or(T a, T b) {
  return T(a | b);
}
template <class T>
FLY_INLINE T bit_xor(T a, T b) {
  return T(a ^ b);
}
template <class T>
FLY_INLINE T bit_not(T a) {
  return T(~a);
}
FLY_INLINE bool bit_not(bool a) { return !a; }

template <class T>
FLY_INLINE T shift_left(T a, T by) {
  return Wrapping<T>(by) < sizeof(T) * 8 ? T(Wrapping<T>(a) << by) : T(0);
}
template <class T>
FLY_INLINE T shift_right(T a, T by) {
  return Wrapping<T>(by) < sizeof(T) * 8 ? T(a >> by) : T(a < 0 ? -1 : 0);
}

template <class T>
FLY_INLINE T widen(T stored) {
  return stored;
}

/// `value` must already be a value of `T`.
template <class T>
FLY_INLINE T narrow(Wide<T> value) {
  if constexpr (kSame<T, bf16>) {
    return {u16(reinterpret<u32>(value) >> 16)};
  } else if constexpr (kSame<T, f16>) {
    return to_f16(value);
  } else if constexpr (kIsFloat8<T>) {
    return {u8(Float8<T>::encode(value))};
  } else {
    return value;
  }
}

template <class To, class From>
FLY_INLINE Wide<To> cast(From value) {
  if constexpr (kSame<To, bool>) {
    return value != 0;
#ifndef __CUDACC_RTC__
  } else if constexpr (kSame<From, bool>) {  // GCC does not vectorize the plain conversion.
    return value ? Wide<To>(1) : Wide<To>(0);
  } else if constexpr (kIsHalf<To> && sizeof(From) == 1) {  // Either half holds any byte.
    return f32(value);
#endif
  } else if constexpr (kIsFloat8<To>) {
    return round_to_float8<To>(f32(value));
  } else if constexpr (kSame<To, bf16>) {
    return round_to_bf16(f32(value));
  } else if constexpr (kSame<To, f16>) {
#ifdef __CUDACC_RTC__
    return widen(to_f16(f32(value)));
#else
    return round_to_f16(f32(value));
#endif
  } else if constexpr (kIsFloat<From> && !kIsFloat<To> && sizeof(To) < 4) {
    return To(i32(value));
#ifdef __CUDACC_RTC__
  } else if constexpr (kSame<To, f32> && sizeof(From) < 4) {
    return to_f32(value);
#else
  } else if constexpr (kSame<From, f64> && kSame<To, i32>) {  // It saturates, as on a GPU.
    return value != value ? 0 : i32(minimum(maximum(value, -0x1p31), 0x1p31 - 1));
#endif
  } else {
    return To(value);
  }
}

template <class To, class From>
FLY_INLINE Wide<To> bitcast(Wide<From> value) {
  return widen(reinterpret<To>(narrow<From>(value)));
}

/// Two rounds of a 64-bit mixer, with the key between them.
template <class T>
FLY_INLINE T random_uniform(i64 key, i64 counter) {
  u64 bits = u64(counter) * 0x9e3779b97f4a7c15;
  for (int round = 0; round < 2; ++round) {
    bits += u64(key);
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    bits ^= bits >> 31;
  }
  return sizeof(T) == 4 ? T(i32(bits >> 40)) * T(0x1p-24) : T(i64(bits >> 11)) * T(0x1p-53);
}

// Kernels never trap. They report a fault, and go on with something harmless.
FLY_INLINE i64 checked(i64 index, i64 extent, bool matters, volatile i32* fault) {
#ifndef __CUDACC_RTC__
  asm("" : "+r"(index));  // GCC 12 would vectorize a gather at a bool's value with true as -1.
#endif
  if (u64(index) < u64(extent)) return index;
  if (matters) *fault = 1;
  return 0;
}

/// `count` counts elements of a tensor that the kernel indexes, so its low bits are all of it.
FLY_INLINE Index clamped(i64 count, Index extent) {
  return Index(minimum(Wrapping<Index>(count), Wrapping<Index>(extent - 1)));
}

/// An integer is a divisor, which must not be zero.
template <class T>
FLY_INLINE bool require(T holds, volatile i32* fault) {
  if (holds == 0) *fault = kSame<T, bool> ? 2 : 3;
  return holds != 0;
}

/// An element and where it was found.
template <class T>
struct Found {
  T value;
  i64 index;
};

/// A NaN wins, and then the earlier of equals.
template <bool Largest, class T>
FLY_INLINE Found<T> better(Found<T> a, Found<T> b) {
  const bool a_nan = a.value != a.value, b_nan = b.value != b.value;
  if (a.value == b.value || (a_nan && b_nan)) return a.index < b.index ? a : b;
  return a_nan || (!b_nan && (a.value > b.value) == Largest) ? a : b;
}

/// The `rank`-th smallest key, found bit by bit. `count_below` says how many keys are less than a
/// bound.
template <class Key, class Count>
FLY_INLINE Key key_of_rank(i64 rank, Count count_below) {
  constexpr Wrapping<Key> kSign = Wrapping<Key>(1) << (sizeof(Key) * 8 - 1);
  Wrapping<Key> found = 0;
  for (Wrapping<Key> bit = kSign; bit != 0; bit >>= 1) {
    if (count_below(Key((found | bit) ^ kSign)) <= rank) found |= bit;
  }
  return Key(found ^ kSign);
}

}  // namespace fly

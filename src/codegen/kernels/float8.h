// Conversions of the two 8-bit floats. e4m3 has no infinity, and only its last code is a NaN.
#pragma once

#include "types.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#define FLY_CONVERTS_E4M3
#endif

namespace fly {

template <class T>
struct Float8 {
  static constexpr bool kIsFinite = kSame<T, e4m3>;
  static constexpr int kFraction = kIsFinite ? 3 : 2, kDropped = 23 - kFraction;
  static constexpr f32 kLargest = kIsFinite ? 448.0F : 57344.0F;
  static constexpr f32 kLeastNormal = kIsFinite ? 0x1p-6F : 0x1p-14F;
  static constexpr f32 kLeast = kLeastNormal / (1 << kFraction);
  /// What a float's exponent has more than this type's, in its place.
  static constexpr u32 kRebias = (kIsFinite ? 120U : 112U) << 23;

  static FLY_INLINE f32 decode(u32 code) {
    const u32 magnitude = code & 0x7f, moved = magnitude << kDropped;
    const u32 large = magnitude >= (kIsFinite ? 0x7f : 0x7c) ? moved | 0x7f800000 : moved + kRebias;
    const u32 small = reinterpret<u32>(f32(i32(magnitude)) * kLeast);
    return reinterpret<f32>((code & 0x80) << 24 | (magnitude < (1U << kFraction) ? small : large));
  }

  /// `x` must be a value of the type.
  static FLY_INLINE u32 encode(f32 x) {
    const u32 bits = reinterpret<u32>(x), magnitude = bits & 0x7fffffff;
    const f32 size = reinterpret<f32>(magnitude);
    const u32 special = kIsFinite ? 0x7f : magnitude >> kDropped & 0x7f;
    const u32 large = size <= kLargest ? (magnitude - kRebias) >> kDropped : special;
    // Next to this, a float's last place is `kLeast`.
    constexpr f32 kCounter = kLeast * 0x1p23F;
    const u32 small = reinterpret<u32>(size + kCounter) - reinterpret<u32>(kCounter);
    return (bits >> 24 & 0x80) | (size < kLeastNormal ? small : large);
  }

  /// To the nearest, and the even one of two. Beyond its range, e4m3 gives its largest value.
  static FLY_INLINE f32 nearest(f32 x) {
    const u32 sign = reinterpret<u32>(x) & 0x80000000;
    const f32 given = reinterpret<f32>(reinterpret<u32>(x) ^ sign);
    const f32 limit = kIsFinite ? kLargest : 65536.0F, size = given < limit ? given : limit;
    // Beside this, a float's last place is that of `size` in the type.
    const u32 binade = reinterpret<u32>(size < kLeastNormal ? kLeastNormal : size) & 0x7f800000;
    const f32 rounder = reinterpret<f32>(binade + (kDropped << 23));
    const f32 rounded = (size + rounder) - rounder;
    const u32 number = reinterpret<u32>(rounded > kLargest ? infinity() : rounded);
    return reinterpret<f32>(sign | (x != x ? 0x7fffffff : number));
  }
};

/// Two floats, rounded, in the low half of a word.
FLY_INLINE u32 e4m3_pair(f32 low, f32 high) {
#ifdef FLY_CONVERTS_E4M3
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  // The instruction drops the sign of a NaN.
  return pair | (__byte_perm(reinterpret<u32>(low), reinterpret<u32>(high), 0x73) & 0x8080);
#else
  using Own = Float8<e4m3>;
  return Own::encode(Own::nearest(low)) | Own::encode(Own::nearest(high)) << 8;
#endif
}

FLY_INLINE f32 widen(e4m3 x) {
#ifdef FLY_CONVERTS_E4M3
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(x.bits)));
  return copysign(widen(f16{u16(halves)}), reinterpret<f32>(u32(x.bits) << 24));
#else
  return Float8<e4m3>::decode(x.bits);
#endif
}

FLY_INLINE f32 widen(e5m2 x) { return Float8<e5m2>::decode(x.bits); }

// No instruction gives e5m2's infinities.
template <class T>
FLY_INLINE f32 round_to_float8(f32 x) {
#ifdef FLY_CONVERTS_E4M3
  if constexpr (kSame<T, e4m3>) return widen(e4m3{u8(e4m3_pair(x, 0.0F))});
#endif
  return Float8<T>::nearest(x);
}

}  // namespace fly

// Arithmetic and conversions for the CPU, without branches or calls, so that loops are vectorized.
#pragma once

#include "cpu/elementary.h"

namespace fly {

// Against a constant, as in ReLU, each is one instruction. Else only a NaN takes a branch.
FLY_INLINE f32 minimum(f32 a, f32 b) {
  const f32 least = b < a ? b : a;
  return b != b ? b : least;
}
FLY_INLINE f32 maximum(f32 a, f32 b) {
  const f32 most = b > a ? b : a;
  return b != b ? b : most;
}

FLY_INLINE f32 divide_approx(f32 a, f32 b) { return a / b; }
FLY_INLINE i32 count_bits(i32 x) { return __builtin_popcount(x); }

FLY_INLINE f32 widen(bf16 x) { return reinterpret<f32>(u32(x.bits) << 16); }

/// To nearest even: adding half an ulp less 1, plus the last kept bit, carries when it must.
FLY_INLINE f32 round_to_bf16(f32 x) {
  const u32 bits = reinterpret<u32>(x);
  return reinterpret<f32>(x != x ? 0x7fc00000 : (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000);
}

// f16 has 13 fewer bits of mantissa than f32, and an exponent bias that is less by 127 - 15.
constexpr u32 kF16Rebias = 112U << 23;
/// The bits, as f32, of 2^-14 and 2^16, between which lie the normal numbers of f16.
constexpr u32 kF16MinNormal = 113U << 23, kF16Overflow = 143U << 23;
constexpr u32 kF16Infinity = 0x7c00, kF16Nan = 0x7e00;

FLY_INLINE f32 widen(f16 x) {
  const u32 magnitude = x.bits & 0x7fffU, sign = u32(x.bits & 0x8000U) << 16;
  // The exponent of an infinity or a NaN goes from 31 to 255. A subnormal is magnitude * 2^-24.
  const u32 normal = (magnitude << 13) + (magnitude >= kF16Infinity ? 2 * kF16Rebias : kF16Rebias);
  return reinterpret<f32>(
      sign | (magnitude < 0x400 ? reinterpret<u32>(f32(i32(magnitude)) * 0x1p-24F) : normal));
}

FLY_INLINE f32 round_to_f16(f32 x) {
  const u32 binade = reinterpret<u32>(x) & 0x7f800000;
  const u32 bounded = (binade < kF16MinNormal)  ? kF16MinNormal
                      : (binade > kF16Overflow) ? kF16Overflow
                                                : binade;
  // Its ulp is that of x in f16, so adding and subtracting it rounds x.
  const f32 rounder = reinterpret<f32>(bounded + (13U << 23));
  const f32 size = (absolute(x) + rounder) - rounder;
  return copysign(size > 65504.0F ? infinity() : size, x);
}

FLY_INLINE f16 to_f16(f32 x) {
  const u32 bits = reinterpret<u32>(x), magnitude = bits & 0x7fffffff;
  const u32 normal = (magnitude - kF16Rebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // The ulp of 0.5 is 2^-24, as is that of a subnormal f16.
  const u32 subnormal = reinterpret<u32>(absolute(x) + 0.5F) - reinterpret<u32>(0.5F);
  const u32 finite = (magnitude < kF16MinNormal) ? subnormal
                     : (normal > kF16Infinity)   ? kF16Infinity
                                                 : normal;
  return {u16(((bits >> 16) & 0x8000) | (x != x ? kF16Nan : finite))};
}

}  // namespace fly

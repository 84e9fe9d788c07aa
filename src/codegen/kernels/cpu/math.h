// Elementary functions for the CPU. The common ones have no branches or calls, so loops over them
// become vector code. The others are the C library's.
#pragma once

#include "types.h"

namespace fly {

#define FLY_FOR_F64(name, library) \
  FLY_INLINE f64 name(f64 x) { return __builtin_##library(x); }
#define FLY_UNARY(name, library) \
  FLY_FOR_F64(name, library)     \
  FLY_INLINE f32 name(f32 x) { return __builtin_##library##f(x); }
#define FLY_BINARY(name, library)                                         \
  FLY_INLINE f64 name(f64 x, f64 y) { return __builtin_##library(x, y); } \
  FLY_INLINE f32 name(f32 x, f32 y) { return __builtin_##library##f(x, y); }
#include "library_functions.inc"
FLY_FOR_F64(exp, exp)
FLY_FOR_F64(log, log)
FLY_FOR_F64(tanh, tanh)
FLY_FOR_F64(erf, erf)

#ifdef __FMA__
FLY_INLINE f32 multiply_add(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
FLY_INLINE f64 multiply_add(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
#else
template <class T>
FLY_INLINE T multiply_add(T a, T b, T c) {
  return a * b + c;
}
#endif

/// The coefficients ascend.
template <class... Rest>
FLY_INLINE f32 polynomial(f32 x, f32 constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return constant;
  } else {
    return multiply_add(polynomial(x, rest...), x, constant);
  }
}

FLY_INLINE f32 exp(f32 x) {
  constexpr f32 kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  x = x < -104.0F ? -104.0F : x;
  x = x > 89.0F ? 89.0F : x;
  const f32 shifted = multiply_add(x, 1.44269504F, kRounder), n = shifted - kRounder;
  const f32 r = multiply_add(n, -1.42860682e-6F, multiply_add(n, -0.693145752F, x));
  const f32 near_one =
      polynomial(r, 1.0F, 1.0F, 0.5F, 0.16666577F, 0.0416664649F, 0.00836318012F, 0.00139336515F);
  // Two factors, so that results near either end of the range are still right.
  const i32 exponent = i32(reinterpret<u32>(shifted) - reinterpret<u32>(kRounder)),
            half = exponent >> 1;
  return near_one * reinterpret<f32>(u32(half + 127) << 23) *
         reinterpret<f32>(u32(exponent - half + 127) << 23);
}

FLY_INLINE f32 log(f32 x) {
  constexpr u32 kRootHalf = 0x3f3504f3;
  const bool is_tiny = x < 0x1p-126F;
  const u32 bits = reinterpret<u32>(is_tiny ? x * 0x1p23F : x) - kRootHalf;
  const f32 n = f32((i32(bits) >> 23) - (is_tiny ? 23 : 0)),
            m = reinterpret<f32>((bits & 0x7fffff) + kRootHalf);
  const f32 s = (m - 1.0F) / (m + 1.0F);
  const f32 result = multiply_add(
      n, 0.693147181F, s * polynomial(s * s, 2.0F, 0.666666853F, 0.399886995F, 0.295832467F));
  const f32 special = x == 0 ? -infinity() : x < 0 ? __builtin_nanf("") : x;
  return (x > 0) & (x < infinity()) ? result : special;
}

FLY_INLINE f32 tanh(f32 x) {
  const f32 near = x * polynomial(x * x, 1.0F, -0.333333291F, 0.133327854F, -0.0538529869F,
                                  0.021005984F, -0.00610837952F);
  const f32 far = copysign(1.0F - 2.0F / (exp(2.0F * absolute(x)) + 1.0F), x);
  return absolute(x) < 0.62F ? near : far;
}

FLY_INLINE f32 erf(f32 x) {
  const f32 size = absolute(x), square = x * x;
  const f32 ratio = polynomial(square, 1.12837911F, 0.190406963F, 0.0527487919F, 0.00376563938F,
                               0.000284883427F, 2.05008632e-06F) /
                    polynomial(square, 1.0F, 0.502076507F, 0.114109322F, 0.0149692614F,
                               0.00116254133F, 3.80917409e-05F);
  const f32 result = size * ratio;
  return copysign((size > 3.92F) | (result > 1.0F) ? 1.0F : result, x);
}

template <class T>
FLY_INLINE T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}
template <class T>
FLY_INLINE T rsqrt(T x) {
  return 1 / sqrt(x);
}
FLY_INLINE f32 divide_approx(f32 a, f32 b) { return a / b; }
FLY_INLINE i32 count_bits(i32 x) { return __builtin_popcount(x); }

FLY_INLINE f32 widen(bf16 x) { return reinterpret<f32>(u32(x.bits) << 16); }

FLY_INLINE f32 round_to_bf16(f32 x) {
  const u32 bits = reinterpret<u32>(x);
  return reinterpret<f32>(x != x ? 0x7fc00000 : (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000);
}

FLY_INLINE f32 widen(f16 x) {
  const u32 magnitude = x.bits & 0x7fffU, sign = u32(x.bits & 0x8000U) << 16;
  const u32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224U << 23 : 112U << 23);
  return reinterpret<f32>(
      sign | (magnitude < 0x400 ? reinterpret<u32>(f32(i32(magnitude)) * 0x1p-24F) : normal));
}

FLY_INLINE f32 round_to_f16(f32 x) {
  // Beside this, a float's last place is that of `x` as a half.
  const u32 binade = reinterpret<u32>(x) & 0x7f800000;
  const u32 bounded = binade<(113U << 23) ? 113U << 23 : binade>(143U << 23) ? 143U << 23 : binade;
  const f32 rounder = reinterpret<f32>(bounded + (13U << 23));
  const f32 size = (absolute(x) + rounder) - rounder;
  return copysign(size > 65504.0F ? infinity() : size, x);
}

FLY_INLINE f16 to_f16(f32 x) {
  const u32 bits = reinterpret<u32>(x), magnitude = bits & 0x7fffffff;
  const u32 normal = (magnitude - (112U << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Next to 0.5, a float's last place is a subnormal half's.
  const u32 subnormal = reinterpret<u32>(absolute(x) + 0.5F) - reinterpret<u32>(0.5F);
  const u32 finite = magnitude < (113U << 23) ? subnormal : normal > 0x7c00 ? 0x7c00 : normal;
  return {u16(((bits >> 16) & 0x8000) | (x != x ? 0x7e00 : finite))};
}

}  // namespace fly

// Elementary functions for the CPU. The common ones have no branches or calls, so loops over them
// are vectorized. The others are the C library's.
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

// Against a constant, as in ReLU, each is one instruction. Else only a NaN takes a branch.
FLY_INLINE f32 minimum(f32 a, f32 b) {
  const f32 least = b < a ? b : a;
  return b != b ? b : least;
}
FLY_INLINE f32 maximum(f32 a, f32 b) {
  const f32 most = b > a ? b : a;
  return b != b ? b : most;
}

#if defined(__FMA__) || defined(__aarch64__)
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

constexpr f32 kLog2E = 1.44269504F;
/// Its ulp is 1, so bits(x + kRoundingMagic) = bits(kRoundingMagic) + round(x) for |x| < 2^22.
constexpr f32 kRoundingMagic = 0x1.8p23F;

/// exp(x) = 2^n exp(r), where n = round(x log2 e), and r = x - n ln 2 is within ln 2 / 2 of 0.
FLY_INLINE f32 exp(f32 x) {
  constexpr f32 kLn2High = 0.693145752F, kLn2Low = 1.42860682e-6F;  // n * kLn2High is exact.
  // Beyond these, the result rounds to 0 or to infinity.
  x = x < -104.0F ? -104.0F : x;
  x = x > 89.0F ? 89.0F : x;
  const f32 shifted = multiply_add(x, kLog2E, kRoundingMagic), n = shifted - kRoundingMagic;
  const f32 r = multiply_add(n, -kLn2Low, multiply_add(n, -kLn2High, x));
  const f32 near_one =
      polynomial(r, 1.0F, 1.0F, 0.5F, 0.16666577F, 0.0416664649F, 0.00836318012F, 0.00139336515F);
  // 2^n in two factors, each a normal number even where 2^n is not.
  const i32 exponent = i32(reinterpret<u32>(shifted) - reinterpret<u32>(kRoundingMagic)),
            half = exponent >> 1;
  return near_one * reinterpret<f32>(u32(half + 127) << 23) *
         reinterpret<f32>(u32(exponent - half + 127) << 23);
}

/// log(x) = n ln 2 + 2 atanh(s), where x = 2^n m with m in [sqrt(1/2), sqrt(2)), and
/// s = (m - 1) / (m + 1).
FLY_INLINE f32 log(f32 x) {
  constexpr u32 kRootHalf = 0x3f3504f3;  // The bits of sqrt(1/2).
  constexpr f32 kLn2 = 0.693147181F;
  const bool is_subnormal = x < 0x1p-126F;
  const u32 bits = reinterpret<u32>(is_subnormal ? x * 0x1p23F : x) - kRootHalf;
  const f32 n = f32((i32(bits) >> 23) - (is_subnormal ? 23 : 0)),
            m = reinterpret<f32>((bits & 0x7fffff) + kRootHalf);
  const f32 s = (m - 1.0F) / (m + 1.0F);
  const f32 result =
      multiply_add(n, kLn2, s * polynomial(s * s, 2.0F, 0.666666853F, 0.399886995F, 0.295832467F));
  const f32 special = x == 0 ? -infinity() : x < 0 ? __builtin_nanf("") : x;
  return (x > 0) & (x < infinity()) ? result : special;
}

/// tanh|x| = 1 - 2 / (exp(2|x|) + 1). Near 0 that cancels, so there it is an odd polynomial.
FLY_INLINE f32 tanh(f32 x) {
  const f32 near = x * polynomial(x * x, 1.0F, -0.333333291F, 0.133327854F, -0.0538529869F,
                                  0.021005984F, -0.00610837952F);
  const f32 far = copysign(1.0F - 2.0F / (exp(2.0F * absolute(x)) + 1.0F), x);
  return absolute(x) < 0.62F ? near : far;
}

/// x times a rational function of x^2. Past 3.92, erf rounds to 1.
FLY_INLINE f32 erf(f32 x) {
  const f32 size = absolute(x), square = x * x;
  const f32 ratio = polynomial(square, 1.12837911F, 0.190406963F, 0.0527487919F, 0.00376563938F,
                               0.000284883427F, 2.05008632e-06F) /
                    polynomial(square, 1.0F, 0.502076507F, 0.114109322F, 0.0149692614F,
                               0.00116254133F, 3.80917409e-05F);
  const f32 result = size * ratio;
  return copysign((size > 3.92F) | (result > 1.0F) ? 1.0F : result, x);
}

/// As `exp`, but beside the 1 a tiny power needs no care, and a huge one may be infinite.
FLY_INLINE f32 sigmoid(f32 x) {
  constexpr f32 kMagic = kRoundingMagic + 127;  // Leaves n's biased exponent in the low bits.
  x = x < -88.8F ? -88.8F : x;
  x = x > 80.0F ? 80.0F : x;
  const f32 shifted = multiply_add(x, -kLog2E, kMagic),
            r = multiply_add(shifted - kMagic, 0.693147181F, x);
  const f32 near_one = polynomial(r, 1.0F, -1.0F, 0.5F, -0.16666577F, 0.0416664649F,
                                  -0.00836318012F, 0.00139336515F);
  return 1 / multiply_add(near_one, reinterpret<f32>(reinterpret<u32>(shifted) << 23), 1.0F);
}
FLY_INLINE f64 sigmoid(f64 x) { return 1 / (1 + exp(-x)); }
template <class T>
FLY_INLINE T rsqrt(T x) {
  return 1 / sqrt(x);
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

// Elementary functions and conversions for CUDA.
#pragma once

#include "types.h"

namespace fly {

#define FLY_UNARY(name, library)                      \
  FLY_INLINE f64 name(f64 x) { return ::library(x); } \
  FLY_INLINE f32 name(f32 x) { return ::library##f(x); }
#define FLY_BINARY(name, library)                               \
  FLY_INLINE f64 name(f64 x, f64 y) { return ::library(x, y); } \
  FLY_INLINE f32 name(f32 x, f32 y) { return ::library##f(x, y); }
#include "library_functions.inc"
FLY_UNARY(exp, exp)
FLY_UNARY(log, log)
FLY_UNARY(tanh, tanh)
FLY_UNARY(erf, erf)
FLY_UNARY(rsqrt, rsqrt)

FLY_INLINE f32 multiply_add(f32 a, f32 b, f32 c) { return ::fmaf(a, b, c); }
FLY_INLINE f64 multiply_add(f64 a, f64 b, f64 c) { return ::fma(a, b, c); }
FLY_INLINE i32 count_bits(i32 x) { return __popc(x); }

/// Flushes subnormal results to 0.
FLY_INLINE f32 fast_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FLY_INLINE f32 fast_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr f32 kLog2E = 1.44269504F;
FLY_INLINE f32 sigmoid(f32 x) { return fast_reciprocal(1.0F + fast_exp2(x * -kLog2E)); }
FLY_INLINE f64 sigmoid(f64 x) { return 1 / (1 + exp(-x)); }

/// For GELU, in half the instructions of `erff`, and within 3e-7. With t = |x|, erfc(t) is
/// 2^(t q(t)), where q is a minimax fit that falls without bound.
FLY_INLINE f32 one_plus_erf(f32 x) {
  const f32 t = ::fabsf(x);
  f32 q = -4.5299348e-05F;
  constexpr f32 kCoefficients[] = {4.4507967e-4F, -1.4882314e-3F, -7.763402e-4F, 2.8254958e-2F,
                                   -0.1484821F,   -0.9184163F,    -1.6279086F};
#pragma unroll
  for (const f32 coefficient : kCoefficients) q = multiply_add(q, t, coefficient);
  const f32 erfc = fast_exp2(q * t);
  return x < 0 ? erfc : 2 - erfc;
}

/// kRoundingMagic + clamp(round(x), -ZeroPoint, High - ZeroPoint), without the slow conversion
/// unit. A NaN gives the lowest, whose code 0 it would be cast to.
template <int ZeroPoint, int High>
FLY_INLINE f32 rounded_within_codes(f32 x) {
  return ::fminf(::fmaxf(x, -ZeroPoint), High - ZeroPoint) + kRoundingMagic;
}

template <int ZeroPoint, int High>
FLY_INLINE u8 quantized(f32 x) {
  return u8(__float_as_uint(rounded_within_codes<ZeroPoint, High>(x)) + ZeroPoint);
}

template <int ZeroPoint, int High>
FLY_INLINE f32 quantized_as_f32(f32 x) {
  return rounded_within_codes<ZeroPoint, High>(x) - (kRoundingMagic - ZeroPoint);
}

/// Within 2 ulp. That never changes how a quotient of two bf16 numbers rounds to bf16.
FLY_INLINE f32 divide_approx(f32 a, f32 b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FLY_INLINE f32 minimum(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FLY_INLINE f32 maximum(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// Rounds two floats into one f16x2 or bf16x2 register.
template <class Half>
FLY_INLINE u32 pair_of(f32 low, f32 high) {
  u32 pair;
  if constexpr (kSame<Half, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// I2F from 32 bits has four times the throughput of I2F from 8 or 16. Inline PTX keeps the
/// compiler from choosing a narrower one.
FLY_INLINE f32 to_f32(i32 x) {
  f32 real;
  asm("cvt.rn.f32.s32 %0, %1;" : "=f"(real) : "r"(x));
  return real;
}

FLY_INLINE f32 round_to_bf16(f32 x) { return __uint_as_float(pair_of<bf16>(0.0F, x)); }
FLY_INLINE f16 to_f16(f32 x) { return {u16(pair_of<f16>(x, 0.0F))}; }
FLY_INLINE f32 widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

FLY_INLINE f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

}  // namespace fly

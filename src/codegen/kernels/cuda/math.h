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

/// An angle, as whole quarter turns and a rest of about pi / 4 at most. The library's `sinf`
/// reduces a large one in local memory, which is several times slower in a GEMM's epilogue.
struct ReducedAngle {
  f32 rest;
  u32 quadrant;  ///< Modulo 4.

  static FLY_INLINE ReducedAngle of(f32 x) {
    return ::fabsf(x) >= 0x1p15F ? payne_hanek(x) : cody_waite(x);
  }

  /// Of the angle and that many more quarter turns, within 3 ulp. Both series are minimax fits.
  FLY_INLINE f32 sin(u32 more) const {
    const f32 square = rest * rest;
    const auto series = [&](f32 sum, auto... coefficients) {
      return ((sum = multiply_add(sum, square, coefficients)), ...);
    };
    // The sum with 0 keeps the sign of a zero.
    const f32 sine = multiply_add(series(-0.00019511457F, 0.008332133F, -0.16666654F, 0.0F), rest,
                                  rest),
              cosine = series(2.4428786e-05F, -0.0013887278F, 0.041666646F, -0.5F, 1.0F);
    const u32 turned = quadrant + more;
    return __uint_as_float(__float_as_uint(turned % 2 == 0 ? sine : cosine) ^ turned / 2 << 31);
  }

 private:
  static FLY_INLINE ReducedAngle cody_waite(f32 x) {
    constexpr f32 kTwoOverPi = 0.63661975F;
    constexpr f32 kPiecesOfHalfPi[] = {0x1.921fb4p0F, 0x1.4442dp-24F, 0x1.846988p-48F};
    const f32 rounded = multiply_add(x, kTwoOverPi, kRoundingMagic);
#pragma unroll
    for (const f32 piece : kPiecesOfHalfPi) x = multiply_add(rounded - kRoundingMagic, -piece, x);
    return {x, __float_as_uint(rounded)};
  }

  /// Of 1 / (2 pi), only the 96 bits from x's last place on matter. Earlier ones add whole turns.
  static FLY_INLINE ReducedAngle payne_hanek(f32 x) {
    static const u32 kInverseTurn[] = {0,          0x28be60db, 0x9391054a, 0x7f09d5f4,
                                       0x7d4d3770, 0x36d8a566, 0x4f10e410, 0x7f9458ea};
    constexpr u32 kExponentOfIntegers = 127 + 23;
    const u32 bits = __float_as_uint(x), first = (bits >> 23 & 0xff) - kExponentOfIntegers + 32;
    const auto word = [&](int i) -> u64 {
      return __funnelshift_l(kInverseTurn[first / 32 + i + 1], kInverseTurn[first / 32 + i], first);
    };
    const u64 mantissa = (bits & 0x7fffff) | 0x800000;
    const u64 size = (mantissa * word(0) << 32) + mantissa * word(1) + (mantissa * word(2) >> 32);
    const u64 turns = x < 0 ? 0 - size : size, eighth = u64(1) << 61;  // In units of 2^-64.
    const f32 rest = f32(i64(turns << 2)) * 0x1.921fb6p-64F;
    return {multiply_add(x, 0.0F, rest), u32((turns + eighth) >> 62)};  // NaN for an infinity.
  }
};

FLY_INLINE f32 sin(f32 x) { return ReducedAngle::of(x).sin(0); }
FLY_INLINE f32 cos(f32 x) { return ReducedAngle::of(x).sin(1); }
FLY_INLINE f64 sin(f64 x) { return ::sin(x); }
FLY_INLINE f64 cos(f64 x) { return ::cos(x); }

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

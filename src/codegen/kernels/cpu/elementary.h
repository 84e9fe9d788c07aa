// Elementary functions for the CPU. Those that are written out have no branches or calls, so loops
// over them are vectorized, and are within 6 ulps. The others are the C library's.
#pragma once

#include "types.h"

namespace fly {

// The f32 ones are templates, and so give way to the overloads below.
#define FLY_UNARY(name, library)                                \
  FLY_INLINE f64 name(f64 x) { return __builtin_##library(x); } \
  template <int = 0>                                            \
  FLY_INLINE f32 name(f32 x) {                                  \
    return __builtin_##library##f(x);                           \
  }
#define FLY_BINARY(name, library)                                         \
  FLY_INLINE f64 name(f64 x, f64 y) { return __builtin_##library(x, y); } \
  template <int = 0>                                                      \
  FLY_INLINE f32 name(f32 x, f32 y) {                                     \
    return __builtin_##library##f(x, y);                                  \
  }
#include "library_functions.inc"
FLY_UNARY(tanh, tanh)
FLY_UNARY(erf, erf)
FLY_UNARY(sin, sin)
FLY_UNARY(cos, cos)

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
template <class T, class... Rest>
FLY_INLINE T polynomial(T x, T constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return constant;
  } else {
    return multiply_add(polynomial(x, rest...), x, constant);
  }
}

/// The sum of `Coefficient(i)` x^i, for i below `Terms`.
template <int Terms, auto Coefficient, int I = 0, class T>
FLY_INLINE T series(T x) {
  constexpr T kOwn = Coefficient(I);
  if constexpr (I + 1 == Terms) {
    return kOwn;
  } else {
    return multiply_add(series<Terms, Coefficient, I + 1>(x), x, kOwn);
  }
}
constexpr f64 inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }

constexpr f32 kLog2E = 1.44269504F, kLn2 = 0.693147181F;
constexpr f64 kPi = 3.141592653589793;
/// The high part's product with an exponent is exact.
constexpr f64 kWideLn2High = 0x1.62e42feep-1, kWideLn2Low = 0x1.a39ef35793c76p-33;

/// A NaN stays.
template <class T>
FLY_INLINE T bounded(T x, T low, T high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

/// exp(r) 2^n, where `shifted` is n + kRoundingMagic, and r is within ln 2 / 2 of 0.
FLY_INLINE f32 scaled_exp(f32 r, f32 shifted) {
  const f32 near_one =
      polynomial(r, 1.0F, 1.0F, 0.5F, 0.16666577F, 0.0416664649F, 0.00836318012F, 0.00139336515F);
  // 2^n in two factors, each a normal number even where 2^n is not.
  const i32 exponent = i32(reinterpret<u32>(shifted) - reinterpret<u32>(kRoundingMagic)),
            half = exponent >> 1;
  return near_one * reinterpret<f32>(u32(half + 127) << 23) *
         reinterpret<f32>(u32(exponent - half + 127) << 23);
}

/// x - n ln 2.
FLY_INLINE f32 less_ln2s(f32 x, f32 n) {
  constexpr f32 kLn2High = 0.693145752F, kLn2Low = 1.42860682e-6F;  // n * kLn2High is exact.
  return multiply_add(n, -kLn2Low, multiply_add(n, -kLn2High, x));
}

/// exp(x) = 2^n exp(x - n ln 2), where n = round(x log2 e).
FLY_INLINE f32 exp(f32 x) {
  // Beyond these, the result rounds to 0 or to infinity. Intel's processors take a hundred cycles
  // over an underflow, which each masked score of a softmax would be.
  const bool vanishes = x < -104.0F;
  x = vanishes ? 0 : x > 89.0F ? 89.0F : x;
  const f32 shifted = multiply_add(x, kLog2E, kRoundingMagic),
            result = scaled_exp(less_ln2s(x, shifted - kRoundingMagic), shifted);
  return vanishes ? 0 : result;
}

FLY_INLINE f64 exp(f64 x) {
  x = bounded(x, -746.0, 710.0);
  const auto rounded = [](f64 y) { return y + kWideRoundingMagic - kWideRoundingMagic; };
  const auto two_to = [](f64 n) {
    return reinterpret<f64>(reinterpret<u64>(n + (kWideRoundingMagic + 1023)) << 52);
  };
  const f64 n = rounded(x * 1.4426950408889634), half = rounded(n / 2);
  const f64 r = multiply_add(n, -kWideLn2Low, multiply_add(n, -kWideLn2High, x));
  return series<14, inverse_factorial>(r) * two_to(half) * two_to(n - half);
}

FLY_INLINE f32 exp2(f32 x) {
  x = bounded(x, -151.0F, 129.0F);
  const f32 shifted = x + kRoundingMagic;
  return scaled_exp((x - (shifted - kRoundingMagic)) * kLn2, shifted);
}

/// expm1(x) = 2^n expm1(r) + 2^n - 1, with n and r as in `exp`. Halves keep 2^128 finite.
FLY_INLINE f32 expm1(f32 x) {
  x = bounded(x, -20.0F, 89.0F);
  const f32 shifted = multiply_add(x, kLog2E, kRoundingMagic), n = shifted - kRoundingMagic,
            r = less_ln2s(x, n);
  const f32 small = multiply_add(r * r,
                                 series<6, [](int i) { return inverse_factorial(i + 2); }>(r), r),
            half = reinterpret<f32>((reinterpret<u32>(shifted) + 126) << 23);
  return n == 0 ? copysign(small, x) : 2 * multiply_add(half, small, half - 0.5F);
}

/// `result` where x is positive and finite, and otherwise what any logarithm gives.
template <class T>
FLY_INLINE T with_log_limits(T x, T result) {
  const T special = x == 0 ? -infinity() : x < 0 ? __builtin_nanf("") : x;
  return (x > 0) & (x < infinity()) ? result : special;
}

/// x = 2^n m, with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 atanh((m - 1) / (m + 1)).
struct Logarithm {
  f32 n, of_m;

  FLY_INLINE explicit Logarithm(f32 x) {
    constexpr u32 kRootHalf = 0x3f3504f3;  // The bits of sqrt(1/2).
    const bool is_subnormal = x < 0x1p-126F;
    const u32 bits = reinterpret<u32>(is_subnormal ? x * 0x1p23F : x) - kRootHalf;
    const f32 m = reinterpret<f32>((bits & 0x7fffff) + kRootHalf), s = (m - 1.0F) / (m + 1.0F);
    n = f32((i32(bits) >> 23) - (is_subnormal ? 23 : 0));
    of_m = s * polynomial(s * s, 2.0F, 0.666666853F, 0.399886995F, 0.295832467F);
  }
};

FLY_INLINE f32 log(f32 x) {
  const Logarithm parts(x);
  return with_log_limits(x, multiply_add(parts.n, kLn2, parts.of_m));
}
FLY_INLINE f32 log2(f32 x) {
  const Logarithm parts(x);
  return with_log_limits(x, multiply_add(parts.of_m, kLog2E, parts.n));
}
/// The sum is in f64, so that powers of ten give whole numbers.
FLY_INLINE f32 log10(f32 x) {
  const Logarithm parts(x);
  return with_log_limits(x, f32(parts.n * 0.3010299956639812 + parts.of_m * 0.4342944819032518));
}

/// As `Logarithm`. With f = m - 1 and s = f / (2 + f), 2 atanh(s) = f - s (f - 2 (s^2/3 + ...)).
FLY_INLINE f64 log(f64 x) {
  constexpr u64 kRootHalf = 0x3fe6a09e667f3bcd, kOne = u64(1023) << 52;
  const bool is_subnormal = x < 0x1p-1022;
  const u64 bits = reinterpret<u64>(is_subnormal ? x * 0x1p52 : x) + (kOne - kRootHalf);
  const f64 n = reinterpret<f64>(reinterpret<u64>(kWideRoundingMagic) + (bits >> 52)) -
                (is_subnormal ? kWideRoundingMagic + 1075 : kWideRoundingMagic + 1023),
            f = reinterpret<f64>((bits << 12 >> 12) + kRootHalf) - 1, s = f / (2 + f);
  const f64 tail = s * s * series<10, [](int i) { return 2.0 / (2 * i + 3); }>(s * s);
  return with_log_limits(
      x, multiply_add(n, kWideLn2High, f + multiply_add(s, tail - f, n * kWideLn2Low)));
}

/// The last term makes up for the rounding of 1 + x.
FLY_INLINE f32 log1p(f32 x) {
  const f32 sum = 1 + x;
  const Logarithm parts(sum);
  const f32 result = multiply_add(parts.n, kLn2, parts.of_m + (x - (sum - 1)) / sum);
  return sum == 1 ? x : with_log_limits(sum, result);
}

/// In f64, since exp multiplies its argument's error by as much as 100.
FLY_INLINE f32 power(f32 x, f32 y) {
  const f32 size = absolute(x), magnitude = f32(exp(y * log(f64(size))));
  const bool is_whole = round(y) == y, is_odd = is_whole & (round(y / 2) * 2 != y);
  const bool is_one = (y == 0) | (x == 1) | ((size == 1) & (absolute(y) == infinity())),
             is_complex = (x < 0) & (size < infinity()) & !is_whole;
  const f32 result = is_odd ? copysign(magnitude, x) : magnitude;
  return is_one ? 1.0F : is_complex ? __builtin_nanf("") : result;
}

/// An angle of any size, as the turns by which |x| passes the nearest whole one. 1 / (2 pi) is cut
/// into pieces of 29 bits, whose products with a float are exact, and so are their fractions.
struct Turns {
  f64 t;

  FLY_INLINE explicit Turns(f32 x) {
    const f64 size = absolute(x);
    const auto fraction = [](f64 y) { return y - round(y); };
    const auto sum = [&](auto... pieces) { return (... + fraction(size * pieces)); };
    t = fraction(
        sum(0x1.45f306dp-3, 0x1.9391054p-32, 0x1.4fe13abp-61, 0x1.d1f534dp-90, 0x1.b81b6c5p-119) +
        size * 0x1.5993c439041fep-150);
  }
  FLY_INLINE f64 sin() const { return near_sin(absolute(t) > 0.25 ? copysign(0.5, t) - t : t); }
  FLY_INLINE f64 cos() const { return near_sin(0.25 - absolute(t)); }

  /// Of at most a quarter turn.
  template <int Terms = 7>
  static FLY_INLINE f64 near_sin(f64 turns) {
    const f64 r = 2 * kPi * turns;
    return r * series<Terms, [](int i) { return inverse_factorial(2 * i + 1); }>(-r * r);
  }
};

FLY_INLINE f32 sin(f32 x) { return copysign(1.0F, x) * f32(Turns(x).sin()); }
FLY_INLINE f32 cos(f32 x) { return f32(Turns(x).cos()); }
FLY_INLINE f32 tan(f32 x) { return sin(x) / cos(x); }

/// A polynomial gives the angle to the nearest axis.
FLY_INLINE f32 atan2(f32 y, f32 x) {
  const f32 height = absolute(y), width = absolute(x);
  const bool is_steep = height > width;
  const f32 quotient = (is_steep ? width : height) / (is_steep ? height : width),
            z = height != width ? quotient
                : height == 0   ? 0.0F
                                : 1.0F;
  const f32 near =
      z * polynomial(z * z, 1.0F, -0.333330721F, 0.199926198F, -0.142036438F, 0.106409334F,
                     -0.0750429258F, 0.042691499F, -0.016068615F, 0.00284988643F);
  const f32 acute = is_steep ? f32(kPi / 2) - near : near;
  return copysign(reinterpret<i32>(x) < 0 ? f32(kPi) - acute : acute, y);
}
FLY_INLINE f32 atan(f32 x) { return atan2(x, 1.0F); }
FLY_INLINE f32 asin(f32 x) { return atan2(x, sqrt((1 - x) * (1 + x))); }
FLY_INLINE f32 acos(f32 x) { return atan2(sqrt((1 - x) * (1 + x)), x); }

FLY_INLINE f32 hypot(f32 x, f32 y) {
  const bool is_infinite = (absolute(x) == infinity()) | (absolute(y) == infinity());
  const f32 result = f32(sqrt(f64(x) * x + f64(y) * y));
  return is_infinite ? infinity() : result;
}

/// fmod, exactly. Each step takes 28 bits of the quotient, whose product with y fits an f64.
FLY_INLINE f32 truncated_rest(f32 x, f32 y) {
  const f64 divisor = absolute(y), inverse = 1 / divisor;
  f64 rest = absolute(x);
  const auto reduce = [&](auto... scales) {
    ((rest -= round(rest * (inverse * (1 / scales))) * (divisor * scales)), ...);
  };
  reduce(0x1p252, 0x1p224, 0x1p196, 0x1p168, 0x1p140, 0x1p112, 0x1p84, 0x1p56, 0x1p28, 1.0);
  const f32 result = copysign(f32(rest < 0 ? rest + divisor : rest), x);
  return absolute(x) < absolute(y) ? x : result;
}

/// h = exp(|x| / 2) is finite wherever the results are.
FLY_INLINE f32 cosh(f32 x) {
  const f32 h = exp(absolute(x) / 2);
  return multiply_add(h / 2, h, 0.5F / (h * h));
}
FLY_INLINE f32 sinh(f32 x) {
  const f32 h = exp(absolute(x) / 2), far = multiply_add(h / 2, h, -0.5F / (h * h)),
            near = x * series<7, [](int i) { return inverse_factorial(2 * i + 1); }>(x * x);
  return absolute(x) < 2 ? near : copysign(far, x);
}

/// Past this, asinh(x) and acosh(x) are log(x) + ln 2, and x^2 may not be finite.
constexpr f32 kFarArgument = 0x1p26F;
FLY_INLINE f32 asinh(f32 x) {
  const f32 a = absolute(x), near = a + a * a / (1 + sqrt(1 + a * a));
  return copysign(log1p(a > kFarArgument ? a : near) + (a > kFarArgument ? kLn2 : 0), x);
}
FLY_INLINE f32 acosh(f32 x) {
  const f32 near = x - 1 + sqrt((x - 1) * (absolute(x) + 1));
  return log1p(x > kFarArgument ? x : near) + (x > kFarArgument ? kLn2 : 0);
}
FLY_INLINE f32 atanh(f32 x) {
  const f32 a = absolute(x), result = log1p(2 * a / (1 - a)) / 2;
  return absolute(x) < 0x1p-12F ? x : copysign(result, x);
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

/// For a >= 0, erfc(a) is exp(-a^2) times a polynomial in t = 2 / (2 + a). Past 10.1 it is 0.
FLY_INLINE f32 erfc(f32 x) {
  const f32 a = bounded(absolute(x), 0.0F, 10.1F), t = 2 / (2 + a);
  // a^2 = high^2 + (a - high)(a + high), and high has so few bits that its square is exact.
  const f32 high = reinterpret<f32>(reinterpret<u32>(a) & 0xfffff000);
  const f32 tail =
      t *
      polynomial(t - 0.5F, 0.510791361F, 0.687160909F, 0.558943033F, 0.145743608F, -0.172022521F,
                 -0.10296341F, 0.0973734036F, 0.0464869104F, -0.0677315518F, 0.0119817099F) *
      exp((high - a) * (a + high)) * exp(-high * high);
  return x < 0 ? 2 - tail : tail;
}

/// Stirling's series at z = a + 8, where Gamma(a) = Gamma(z) / (a (a + 1) ... (a + 7)). A negative
/// x is reflected, by Gamma(x) Gamma(1 - x) = pi / sin(pi x). It is in f64, since these terms
/// cancel.
FLY_INLINE f32 lgamma(f32 x) {
  constexpr f64 kLogRootOf2Pi = 0.91893853320467274;
  const f64 wide = x, a = wide < 0 ? 1 - wide : wide, z = a + 8, r = 1 / z;
  // B(2k) / (2k (2k - 1)), where B are the Bernoulli numbers.
  const f64 tail = polynomial(r * r, 1. / 12, -1. / 360, 1. / 1260, -1. / 1680, 1. / 1188,
                              -691. / 360360, 1. / 156);
  const f64 stirling = (z - 0.5) * log(z) - z + kLogRootOf2Pi + r * tail;
  const f64 rising = a * (a + 1) * (a + 2) * (a + 3) * (a + 4) * (a + 5) * (a + 6) * (a + 7);
  const f64 sine = Turns::near_sin<11>(absolute(wide - round(wide)) / 2);
  const f64 gap = stirling - log(wide < 0 ? rising / (sine / kPi) : rising);
  const f32 result = f32(wide < 0 ? -gap : gap);
  return (x == 1) | (x == 2) ? 0.0F : absolute(x) == infinity() ? infinity() : result;
}

/// As `exp`, but beside the 1 a tiny power needs no care, and a huge one may be infinite.
FLY_INLINE f32 sigmoid(f32 x) {
  constexpr f32 kMagic = kRoundingMagic + 127;  // Leaves n's biased exponent in the low bits.
  x = bounded(x, -88.8F, 80.0F);
  const f32 shifted = multiply_add(x, -kLog2E, kMagic), r = multiply_add(shifted - kMagic, kLn2, x);
  const f32 near_one = polynomial(r, 1.0F, -1.0F, 0.5F, -0.16666577F, 0.0416664649F,
                                  -0.00836318012F, 0.00139336515F);
  return 1 / multiply_add(near_one, reinterpret<f32>(reinterpret<u32>(shifted) << 23), 1.0F);
}
FLY_INLINE f64 sigmoid(f64 x) { return 1 / (1 + exp(-x)); }
template <class T>
FLY_INLINE T rsqrt(T x) {
  return 1 / sqrt(x);
}

}  // namespace fly

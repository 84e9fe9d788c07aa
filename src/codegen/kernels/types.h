// Element types, for kernels on any device. Kernels include no system headers, which keeps them
// quick to compile.
#pragma once

#ifdef __CUDACC_RTC__
#define FLY_INLINE __forceinline__
#else
#define FLY_INLINE inline __attribute__((always_inline))
#endif

namespace fly {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// These exist only in memory. In registers they are floats that hold such a value.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};

/// Its ulp is 1, so bits(x + kRoundingMagic) = bits(kRoundingMagic) + round(x) for |x| < 2^22.
constexpr f32 kRoundingMagic = 0x1.8p23F;
constexpr f64 kWideRoundingMagic = 0x1.8p52;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool Condition, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool Condition, class A, class B>
using Choose = typename Choice<Condition, A, B>::Type;

template <class T>
constexpr bool kIsHalf = kSame<T, f16> || kSame<T, bf16>;
template <class T>
constexpr bool kIsFloat8 = kSame<T, e4m3> || kSame<T, e5m2>;
template <class T>
constexpr bool kIsFloat = kSame<T, f32> || kSame<T, f64>;
/// The type that holds a `T` in a register.
template <class T>
using Wide = Choose<kIsHalf<T> || kIsFloat8<T>, f32, T>;

template <class To, class From>
FLY_INLINE To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
#ifdef __CUDACC_RTC__
  union {
    From from;
    To to;
  } both{from};
  return both.to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

FLY_INLINE f32 infinity() { return reinterpret<f32>(0x7f800000); }

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace fly

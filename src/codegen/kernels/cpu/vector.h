// SIMD vectors, and the dot-product instruction that each CPU level has for each type.
#pragma once

#include "cpu/common.h"

namespace fly {

// `x - V{}` is the idiom that broadcasts a scalar. Unlike `+`, it keeps the sign of a zero.

template <class T, int Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));  // NOLINT(modernize-use-using)
};
template <class T, int Bytes>
using Vector = typename VectorOf<T, Bytes>::Type;

template <int... I>
struct Sequence {};
template <int N, int... I>
struct Iota : Iota<N - 1, N - 1, I...> {};
template <int... I>
struct Iota<0, I...> : Sequence<I...> {};

// Neither needs its address to be aligned.
template <class V>
FLY_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
FLY_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <int Distance, class V, class Combine, int... I>
FLY_INLINE V butterfly(V lanes, Combine combine, Sequence<I...> all) {
  if constexpr (Distance == 0) {
    return lanes;
  } else {
    const V partners = __builtin_shufflevector(lanes, lanes, (I ^ Distance)...);
    return butterfly<Distance / 2>(combine(lanes, partners), combine, all);
  }
}

/// A horizontal reduction, by a function of two vectors.
template <class V, class Combine>
FLY_INLINE auto reduce_lanes(V lanes, Combine combine) {
  constexpr int kLanes = sizeof(V) / sizeof(lanes[0]);
  return butterfly<kLanes / 2>(lanes, combine, Iota<kLanes>())[0];
}

template <class V>
FLY_INLINE auto reduce_add(V lanes) {
  return reduce_lanes(lanes, [](V a, V b) { return a + b; });
}

/// a * b + c, with one rounding where the CPU has that.
template <class V>
FLY_INLINE V fused_multiply_add(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kIsF32 = sizeof(a[0]) == 4;
#ifdef __FMA__
  if constexpr (kIsF32) asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  if constexpr (!kIsF32) asm("vfmadd231pd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#elif defined(__aarch64__) && !defined(FLY_EMULATES_AMX)
  if constexpr (kIsF32) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  if constexpr (!kIsF32) asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  return a * b + c;
#endif
}

#ifdef __aarch64__
constexpr bool kIsArm = true;
#else
constexpr bool kIsArm = false;
#endif
#ifdef __ARM_FEATURE_MATMUL_INT8
constexpr bool kHasInt8Matrices = true;
#else
constexpr bool kHasInt8Matrices = false;
#endif

/// What every GEMM and attention template needs of its problem.
template <class P>
concept DotProblem = requires {
  typename P::Params;
  typename P::Packed;  // What operands are converted to before they are multiplied.
  typename P::Acc;     // The accumulators' type.
  P::kVectorBytes;     // 16, 32 (AVX2) or 64 (AVX-512).
  P::kUsesTiles;       // Of AMX. A row of one is a vector.
};

/// Dot products of `P::Packed` numbers. A "word" is the neighbours along K that one lane of the
/// instruction takes: four of int8 (VNNI), two of int16 or bf16, or one of a wider type.
template <DotProblem P>
struct Dot {
  using Packed = typename P::Packed;
  using Acc = typename P::Acc;
  using Word = Choose<sizeof(Acc) == 8, u64, u32>;
  using AccVector = Vector<Acc, P::kVectorBytes>;
  using Words = Vector<Word, P::kVectorBytes>;

  static constexpr int kLanes = P::kVectorBytes / sizeof(Acc);
  static constexpr int kPerWord = sizeof(Acc) / sizeof(Packed);
  /// VNNI multiplies unsigned by signed bytes, so it takes b + 128, and accumulators start at minus
  /// the `compensation`: sum(a * b) = sum(a * (b + 128)) - 128 * sum(a). Without VNNI, bytes are
  /// widened to int16, since `vpmaddubsw` saturates.
  static constexpr bool kOffsetsB = kSame<Packed, i8> && !kIsArm && !P::kUsesTiles;
  static constexpr bool kUsesInt8Matrices = kSame<Packed, i8> && kHasInt8Matrices;
  /// Lines are padded with zeros to a multiple of the words that one instruction takes.
  static constexpr int kPaddingWords = P::kUsesTiles ? kLanes : kUsesInt8Matrices ? 2 : 1;

  static FLY_INLINE Words with_offset(Words b) { return kOffsetsB ? b ^ 0x80808080 : b; }

  /// 128 * sum(a)
  static FLY_INLINE Word compensation(const Packed* a, int count) {
    AccVector acc = {};
    int at = 0;
    for (; at + kLanes * kPerWord <= count; at += kLanes * kPerWord)
      accumulate(acc, with_offset(Words{}), load<Words>(a + at));
    Word total = reduce_add(Words(acc));
#pragma GCC unroll 1
    for (; at < count; ++at) total += 128 * a[at];
    return total;
  }

  static FLY_INLINE void accumulate(AccVector& acc, Words b, Words a) {
    if constexpr (kIsFloat<Packed> && kPerWord == 1) {
      acc = fused_multiply_add(AccVector(b), AccVector(a), acc);
#ifdef __aarch64__
    } else if constexpr (kSame<Packed, i8>) {
      asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(acc) : "w"(b), "w"(a));
#else
    } else if constexpr (kSame<Packed, i8>) {
      asm("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(b), "v"(a));
    } else if constexpr (kSame<Packed, bf16>) {
      asm("vdpbf16ps %2, %1, %0" : "+v"(acc) : "v"(b), "v"(a));
    } else if constexpr (kSame<Packed, i16> && P::kVectorBytes == 64) {
      asm("vpdpwssd %2, %1, %0" : "+v"(acc) : "v"(b), "v"(a));
    } else if constexpr (kSame<Packed, i16>) {
      AccVector pairs;
      asm("vpmaddwd %3, %2, %1\nvpaddd %1, %0, %0" : "+x"(acc), "=&x"(pairs) : "x"(b), "x"(a));
#endif
    } else {
      acc = AccVector(Words(acc) + b * a);
    }
  }

  /// Pads a line of `count` elements.
  static FLY_INLINE void pad(Packed* line, int count) {
    for (int i = 0; i < kPaddingWords * kPerWord - 1; ++i) line[count + i] = {};
  }
};

}  // namespace fly

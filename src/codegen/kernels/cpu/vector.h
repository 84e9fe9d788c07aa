// Vectors, and the one multiplying instruction that each processor has for each type.
#pragma once

#include "cpu/common.h"

namespace fly {

template <class T, int Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));  // NOLINT(modernize-use-using)
};
template <class T, int Bytes>
using Vector = typename VectorOf<T, Bytes>::Type;

template <int... I>
struct Numbers {};
template <int N, int... I>
struct UpTo : UpTo<N - 1, N - 1, I...> {};
template <int... I>
struct UpTo<0, I...> : Numbers<I...> {};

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

template <int Distance, class V, class Join, int... I>
FLY_INLINE V fold_lanes(V lanes, Join join, Numbers<I...> all) {
  if constexpr (Distance == 0) {
    return lanes;
  } else {
    const V partners = __builtin_shufflevector(lanes, lanes, (I ^ Distance)...);
    return fold_lanes<Distance / 2>(join(lanes, partners), join, all);
  }
}

/// All lanes joined into one, by a function of two vectors.
template <class V, class Join>
FLY_INLINE auto fold(V lanes, Join join) {
  constexpr int kLanes = sizeof(V) / sizeof(lanes[0]);
  return fold_lanes<kLanes / 2>(lanes, join, UpTo<kLanes>())[0];
}

template <class V>
FLY_INLINE auto sum_of(V lanes) {
  return fold(lanes, [](V a, V b) { return a + b; });
}

/// Sums of products of `P::Packed` numbers. A *word* is as many neighbours along the depth as one
/// lane of the processor's dot product takes.
template <class P>
struct Dot {
  using Packed = typename P::Packed;
  using Sum = typename P::Sum;
  using Word = Choose<sizeof(Sum) == 8, u64, u32>;
  using Sums = Vector<Sum, P::kVectorBytes>;
  using Words = Vector<Word, P::kVectorBytes>;

  static constexpr int kLanes = P::kVectorBytes / sizeof(Sum);
  static constexpr int kPerWord = sizeof(Sum) / sizeof(Packed);
  /// VNNI multiplies unsigned by signed bytes. So the right operand is taken 128 too high, and each
  /// sum starts that much too low. Without VNNI bytes are widened, since `vpmaddubsw` saturates.
  static constexpr bool kShifted = kSame<Packed, i8>;

  static FLY_INLINE Words shifted(Words right) { return kShifted ? right ^ 0x80808080 : right; }

  /// What the shift adds to each sum with these elements of the left operand.
  static FLY_INLINE Word excess(const Packed* left, int count) {
    Sums sums = {};
    int at = 0;
    for (; at + kLanes * kPerWord <= count; at += kLanes * kPerWord)
      add(sums, shifted(Words{}), load<Words>(left + at));
    Word total = sum_of(Words(sums));
#pragma GCC unroll 1
    for (; at < count; ++at) total += 128 * left[at];
    return total;
  }

  static FLY_INLINE void add(Sums& sums, Words right, Words left) {
    if constexpr (kSame<Packed, i8>) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
    } else if constexpr (kSame<Packed, bf16>) {
      asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
    } else if constexpr (kSame<Packed, i16> && P::kVectorBytes == 64) {
      asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
    } else if constexpr (kSame<Packed, i16>) {
      Sums pairs;
      asm("vpmaddwd %3, %2, %1\nvpaddd %1, %0, %0"
          : "+x"(sums), "=&x"(pairs)
          : "x"(right), "x"(left));
    } else if constexpr (kSame<Packed, f32> && P::kVectorBytes > 16) {
      asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
    } else if constexpr (kSame<Packed, f64> && P::kVectorBytes > 16) {
      asm("vfmadd231pd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
    } else if constexpr (kIsFloat<Packed>) {
      sums += Sums(right) * Sums(left);
    } else {
      sums = Sums(Words(sums) + right * left);
    }
  }

  /// Fills up the last word of a line of `count` elements with zeros.
  static FLY_INLINE void pad(Packed* line, int count) {
    for (int i = 0; i < kPerWord - 1; ++i) line[count + i] = {};
  }
};

}  // namespace fly

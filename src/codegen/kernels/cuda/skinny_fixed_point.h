// One or two rows times 4-bit weights on the integer tensor cores, with next to no decoding.
//
// Each step of a row, 256 elements, becomes whole numbers of 22 bits with one exponent. Their three
// bytes take three of a tensor core's eight columns, which so few rows would leave empty. A byte of
// codes is `low + 16 * high`. So it meets a sixteenth of the high code's element as it is, and its
// low half meets the other element less that. Zeros and offsets need only each group's total.
#pragma once

#include "cuda/dequantize.h"
#include "cuda/skinny_pipeline.h"

namespace fly {

template <class P>
class Digits {
  static constexpr int kPlanePitch = P::kDepth + 16;
  /// Parts of a step that have factors of their own.
  static constexpr int kParts = P::kDepth / P::kGroups % 256 == 0 ? 1 : 2,
                       kPartsInRow = P::kDepth / 256 * kParts;

  /// A thread has the two low digits of a row's sums, or the high one.
  struct Share {
    f32 unit, total;
  };

 public:
  FLY_INLINE explicit Digits(char* memory) : memory_(memory) {}

  /// A whole warp calls it, with one step of a row.
  FLY_INLINE void put(int row, u32 column, const Pack<typename P::Element, 8>& values) const {
    f32 largest = 0x1p-95F;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = maximum(largest, ::fabsf(values[i]));
    const u32 exponent = __reduce_max_sync(kWholeWarp, __float_as_uint(largest)) >> 23;
    const f32 steps = __uint_as_float((274 - exponent) << 23),
              unit = __uint_as_float(exponent == 255 ? 0x7fc00000 : (exponent - 20) << 23);

    // Adding this leaves the number in the low bytes, which are then each too large by a constant.
    constexpr u32 kBias = 0x4b408080;
    u32 numbers[2][4], total = 0 - 68 * kBias;
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      const int element = byte % 2 * 4 + byte / 2;
      const u32 low = __float_as_uint(multiply_add(values[element], steps, __uint_as_float(kBias))),
                high = __float_as_uint(
                    multiply_add(values[element + 2], steps * 0.0625F, __uint_as_float(kBias)));
      numbers[0][byte] = high, numbers[1][byte] = low - high + kBias;
      total += low + 16 * high;
    }
#pragma unroll
    for (int kind = 0; kind < 2; ++kind) {
      const u32* n = numbers[kind];
      const u32 first = __byte_perm(n[0], n[1], 0x5140), second = __byte_perm(n[2], n[3], 0x5140);
      const u32 digits[3] = {
          __byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632),
          __byte_perm(__byte_perm(n[0], n[1], 0x62), __byte_perm(n[2], n[3], 0x62), 0x5410) +
              0x40404040};
#pragma unroll
      for (int digit = 0; digit < 3; ++digit)
        *reinterpret_cast<u32*>(plane(row, digit) + column / 256 * 256 + kind * 128 +
                                threadIdx.x % 32 * 4) = digits[digit] ^ 0x80808080;
    }
    const u32 part = kParts == 1 ? kWholeWarp : 0xffff << (threadIdx.x & 16);
    const f32 sum = to_f32(i32(__reduce_add_sync(part, total))) * unit;
    if (threadIdx.x % (32 / kParts) == 0)
      store(shares(row, column / (256 / kParts)), pack<f32, 4>({unit, sum, unit * 65536, 0}));
  }

  /// Adds one step to the thread's sums for its two columns, whose decoders are given.
  FLY_INLINE void multiply(f32 (&sums)[2], const WeightRing<P>& ring, u32 slot, u32 step,
                           const Decoder<P>* const (&decoders)[2]) const {
    const u32 lane = threadIdx.x % 32;
    const char* digits = plane(lane / 4 % P::kMostRows, minimum<u32>(lane % 4, 2)) + step * 256 +
                         lane / 16 * 128 + lane / 8 % 2 * 16;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      i32 whole[2][4] = {};
#pragma unroll
      for (int pair = part * 4 / kParts; pair < (part + 1) * 4 / kParts; ++pair) {
        u32 codes[4], left[4];
        load_matrices<false>(codes, ring.line_of_pair(slot, pair));
        load_matrices<false>(left, digits + pair * 32);
        multiply_tiles<u8>(whole[0], codes, left[0], left[1]);
#pragma unroll
        for (u32& word : codes) word &= 0x0f0f0f0f;
        multiply_tiles<u8>(whole[1], codes, left[2], left[3]);
      }
      const u32 own = step * kParts + part;
      const Pack<f32, 2> share = load<2>(&shares(lane / 2 % P::kMostRows, own)[lane % 2].unit);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Factors factors = decoders[half][own / (kPartsInRow / P::kGroups)].of_stored_codes();
        const i32 both =
            whole[0][2 * half] + whole[1][2 * half] +
            (whole[0][2 * half + 1] + whole[1][2 * half + 1]) * (lane % 2 == 0 ? 256 : 0);
        sums[half] = multiply_add(multiply_add(-factors.zero, share[1], to_f32(both) * share[0]),
                                  factors.scale, sums[half]);
        if constexpr (P::kHasOffsets)
          sums[half] = multiply_add(factors.offset, share[1], sums[half]);
      }
    }
  }

  /// Brings the sums to where a tensor core would have left them.
  static FLY_INLINE void collect(f32 (&to)[4], const f32 (&sums)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      to[2 * half] = sums[half] + __shfl_xor_sync(kWholeWarp, sums[half], 1);
      if (P::kMostRows > 1) to[2 * half + 1] = __shfl_xor_sync(kWholeWarp, to[2 * half], 2);
    }
  }

 private:
  FLY_INLINE char* plane(int row, int digit) const {
    return memory_ + (row * 3 + digit) * kPlanePitch;
  }
  FLY_INLINE Share* shares(int row, u32 part) const {
    return reinterpret_cast<Share*>(plane(P::kMostRows, 0)) + (row * kPartsInRow + part) * 2;
  }

  char* memory_;
};

}  // namespace fly

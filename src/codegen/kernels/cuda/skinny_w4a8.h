// Rows of int8 codes times 4-bit weights on the integer tensor cores.
//
// A thread holds what meets its two runs of weights in one step, for all the tiles that take it.
// Sums stay whole for as long as the weights' factors stay the same. Their zeros and offsets need
// only each row's total, which is its product with ones.
#pragma once

#include "cuda/dequantize.h"
#include "cuda/tile.h"

namespace fly {

/// `Parts` of the step have factors of their own.
template <int RowGroups, int Parts>
class LeftCodes {
  static constexpr int kRuns = 2 / Parts;

 public:
  FLY_INLINE explicit LeftCodes(const Pack<u32, 4> (&runs)[4][RowGroups]) {
    constexpr u32 kOnes = 0x01010101;
#pragma unroll
    for (int n = 0; n < Parts * RowGroups; ++n) {
      const int part = n / RowGroups, group = n % RowGroups;
      i32 total[4] = {};
#pragma unroll
      for (int word = part * kRuns * 4; word < (part + 1) * kRuns * 4; ++word) {
        const u32* eight = runs[word / 2][group].words + word % 2 * 2;
        u32(&own)[2] = by_nibble_[word][group];
        own[0] = __byte_perm(eight[0], eight[1], 0x5140);
        own[1] = __byte_perm(eight[0], eight[1], 0x7362);
        multiply_tiles<u8>(total, {kOnes, kOnes, kOnes, kOnes}, own[0], own[1]);
      }
      totals_[part][group][0] = to_f32(total[0]), totals_[part][group][1] = to_f32(total[1]);
    }
  }

  /// `codes(half, run)` and `factors(half, run)` are those of the thread's two columns.
  template <bool HasOffsets, class Codes, class FactorsOf>
  FLY_INLINE void multiply(f32 (&sums)[RowGroups][4], Codes codes, FactorsOf factors) const {
    constexpr u32 kLow = 0x0f0f0f0f;
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      i32 whole[RowGroups][4] = {};
#pragma unroll
      for (int run = part * kRuns; run < (part + 1) * kRuns; ++run) {
        const Pack<u32, 4> first = codes(0, run), second = codes(1, run);
#pragma unroll
        for (int n = 0; n < 4 * RowGroups; ++n) {
          const int word = n / RowGroups, group = n % RowGroups;
          const u32 a = first.words[word], b = second.words[word];
          const u32(&own)[2] = by_nibble_[run * 4 + word][group];
          multiply_tiles<u8>(whole[group], {a & kLow, b & kLow, a >> 4 & kLow, b >> 4 & kLow},
                             own[0], own[1]);
        }
      }
#pragma unroll
      for (int n = 0; n < 4 * RowGroups; ++n) {
        const int group = n / 4, i = n % 4;
        const Factors own = factors(i / 2, part * kRuns);
        const f32 total = totals_[part][group][i % 2];
        f32& sum = sums[group][i];
        sum = multiply_add(multiply_add(-own.zero, total, to_f32(whole[group][i])), own.scale, sum);
        if constexpr (HasOffsets) sum = multiply_add(own.offset, total, sum);
      }
    }
  }

 private:
  u32 by_nibble_[8][RowGroups][2];  ///< What meets the low and the high nibbles of each word.
  f32 totals_[Parts][RowGroups][2];
};

}  // namespace fly

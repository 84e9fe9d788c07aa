// The skinny GEMM's engine for int4 weights and int8 activations (W4A8), on integer tensor cores.
//
// Over a stretch of K within one quantization group, with the stored nibbles c,
//
//   sum(a * weight) = (sum(a * c) - zero_point * sum(a)) * scale + offset * sum(a).
//
// Both sums are exact in int32. sum(a) is an MMA with ones, and serves all tiles of a step.
#pragma once

#include "cuda/skinny_scales.h"
#include "cuda/skinny_shared_a.h"

namespace fly {

template <class P>
class W4A8Engine {
  using Shape = SkinnyShape<P>;
  using TileAcc = typename Shape::TileAcc;
  static constexpr int kMmasM = Shape::kMmasM;
  /// The parts of a step that lie in different groups, and a thread's chunks of B in each.
  static constexpr int kParts = Shape::kStepIsInOneGroup ? 1 : 2,
                       kPartChunks = Shape::kThreadChunks / kParts;

 public:
  using StorageA = SharedA<P>;

  FLY_INLINE W4A8Engine(const typename P::Params& p, const StorageA& a, const SkinnyCursor<P>& at) {
    constexpr u32 kOnes = 0x01010101;
    typename StorageA::Fragments chunks;
    a.read_step(p, chunks, at);
#pragma unroll
    for (int n = 0; n < kParts * kMmasM; ++n) {
      const int part = n / kMmasM, j = n % kMmasM;
      i32 sum[4] = {};
#pragma unroll
      for (int word = part * kPartChunks * 4; word < (part + 1) * kPartChunks * 4; ++word) {
        const u32* eight = chunks[word / 2][j].words + word % 2 * 2;
        u32(&own)[2] = a_[word][j];
        own[0] = __byte_perm(eight[0], eight[1], 0x5140);  // Elements 0, 4, 1, 5.
        own[1] = __byte_perm(eight[0], eight[1], 0x7362);  // Elements 2, 6, 3, 7.
        mma<u8>(sum, {kOnes, kOnes, kOnes, kOnes}, own[0], own[1]);
      }
      row_sums_[part][j][0] = to_f32(sum[0]), row_sums_[part][j][1] = to_f32(sum[1]);
    }
  }

  FLY_INLINE void multiply(TileAcc& acc, const WarpPipeline<P>& b, u32 stage,
                           const DequantizerTable<P>& table, const ThreadColumns& columns,
                           const SkinnyCursor<P>& at) const {
    constexpr u32 kLow = 0x0f0f0f0f;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      i32 dot[kMmasM][4] = {};
#pragma unroll
      for (int i = part * kPartChunks; i < (part + 1) * kPartChunks; ++i) {
        const Pack<u32, 4> first = b.chunk(stage, 0, i), second = b.chunk(stage, 1, i);
#pragma unroll
        for (int n = 0; n < 4 * kMmasM; ++n) {
          const int word = n / kMmasM, j = n % kMmasM;
          const u32 x = first.words[word], y = second.words[word];
          const u32(&own)[2] = a_[i * 4 + word][j];
          mma<u8>(dot[j], {x & kLow, y & kLow, x >> 4 & kLow, y >> 4 & kLow}, own[0], own[1]);
        }
      }
#pragma unroll
      for (int n = 0; n < 4 * kMmasM; ++n) {
        const int j = n / 4, i = n % 4;
        const QuantParams params =
            table.of_chunk(columns, i / 2, at, part * kPartChunks).for_nibbles();
        const f32 row_sum = row_sums_[part][j][i % 2];
        f32& total = acc[j][i];
        total = multiply_add(multiply_add(-params.zero_point, row_sum, to_f32(dot[j][i])),
                             params.scale, total);
        if constexpr (P::kHasOffsets) total = multiply_add(params.offset, row_sum, total);
      }
    }
  }

  static FLY_INLINE void finish(TileAcc&) {}

 private:
  /// For each of the thread's words of B, the activations of its low and of its high nibbles.
  u32 a_[Shape::kThreadChunks * 4][kMmasM][2];
  f32 row_sums_[kParts][kMmasM][2];
};

}  // namespace fly

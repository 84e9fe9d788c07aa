// The skinny GEMM's general engine. It dequantizes B to A's type in registers (W4A16, W8A16), or
// takes it as it is if both have one type.
#pragma once

#include "cuda/skinny_scales.h"
#include "cuda/skinny_shared_a.h"

namespace fly {

template <class P>
class DequantizingEngine {
  using Element = typename P::Element;
  using Shape = SkinnyShape<P>;
  using TileAcc = typename Shape::TileAcc;
  /// Scaling a few accumulators costs far less than scaling every weight. It needs one scale for
  /// all of an MMA's K, which comes from a quad's four chunks.
  static constexpr bool kScalesAcc =
      P::kHasScales && !P::kHasOffsets && Shape::kGroupChunks % 4 == 0;
  /// Scaling once a step saves registers, but chains all its MMAs, so it takes many warps to pay.
  static constexpr bool kScalesOncePerStep =
      Shape::kStepIsInOneGroup && P::kThreads > 256 && Shape::kMmasM > 1;

 public:
  using StorageA = SharedA<P>;

  FLY_INLINE DequantizingEngine(const typename P::Params& p, const StorageA& a,
                                const SkinnyCursor<P>& at) {
    a.read_step(p, a_, at);
  }

  FLY_INLINE void multiply(TileAcc& acc, const WarpPipeline<P>& b, u32 stage,
                           const Dequantizers<P>& table, const ThreadColumns& columns,
                           const SkinnyCursor<P>& at) const {
    TileAcc unscaled = {};
#pragma unroll
    for (int i = 0; i < Shape::kThreadChunks; ++i) {
      Pack<u32, 4> codes[2];
      Dequantizer<P> dequantizers[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        codes[half] = b.chunk(stage, half, i);
        if constexpr (P::kGroups > 0) dequantizers[half] = table.of_chunk(columns, half, at, i);
      }
      TileAcc& into = kScalesAcc ? unscaled : acc;
      // Each chunk of A makes two MMAs.
#pragma unroll
      for (int part = 0; part < Shape::kExpansion; ++part) {
        u32 weights[2][4];
#pragma unroll
        for (int r = 0; r < 8; ++r)
          weights[r / 4][r % 4] = dequantizers[r % 2].template weights<!kScalesAcc>(
              codes[r % 2].words, part * 4 + r / 2, table.codes);
#pragma unroll
        for (int j = 0; j < Shape::kMmasM; ++j) {
          const Pack<u32, 4>& a = a_[i * Shape::kExpansion + part][j];
          mma<Element>(into[j], weights[0], a.words[0], a.words[1]);
          mma<Element>(into[j], weights[1], a.words[2], a.words[3]);
        }
      }
      if constexpr (kScalesAcc) {
        if (kScalesOncePerStep && i + 1 < Shape::kThreadChunks) continue;
#pragma unroll
        for (int r = 0; r < Shape::kMmasM * 4; ++r) {
          typename P::Acc &partial = unscaled[r / 4][r % 4], &total = acc[r / 4][r % 4];
          total = multiply_add(partial, dequantizers[r % 4 / 2].accumulator_scale(), total);
          partial = 0;
        }
      }
    }
  }

  static FLY_INLINE void finish(TileAcc&) {}

 private:
  typename StorageA::Fragments a_;
};

}  // namespace fly

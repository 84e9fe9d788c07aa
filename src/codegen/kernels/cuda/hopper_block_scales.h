// The scales of a float8 GEMM whose A and B both have one for each block of K, for hopper_gemm.h.
#pragma once

#include "cuda/dequantize.h"
#include "cuda/hopper.h"

namespace fly {

template <class P>
concept WithBlockScales =
    WithQuantizedB<P> && requires(const typename P::Params& p, Index batch, Index row, Index step) {
      P::a_scale_address(p, batch, row, step);
      P::kLinesPerScale;  // So many consecutive lines of a stage's B share their scale.
    };

/// Those of a consumer thread's two rows and of its tile's columns, loaded one step ahead.
template <class P>
class BlockScales {
  static constexpr int kOfB = P::kTileN / P::kLinesPerScale;

 public:
  struct Products {
    f32 values[kOfB][2];

    /// For the accumulator acc[j][i].
    FLY_INLINE f32 at(int j, int i) const { return values[j * 8 / P::kLinesPerScale][i / 2]; }
  };

  /// The thread's first or second row, within the tile.
  static FLY_INLINE int own_row(int i) {
    return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i * 8;
  }

  FLY_INLINE BlockScales(const typename P::Params& p, Index batch, Index m0, Index n0)
      : p_(p), batch_(batch), m0_(m0), n0_(n0) {
    load(0);
  }

  FLY_INLINE Products of_step(Index step) {
    Products products;
#pragma unroll
    for (int i = 0; i < 2 * kOfB; ++i)
      products.values[i / 2][i % 2] = of_a_[i % 2] * P::quant_params(p_, of_b_[i / 2]).scale;
    load(minimum<Index>(step + 1, P::kGroups - 1));
    return products;
  }

 private:
  FLY_INLINE void load(Index step) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      of_a_[i] =
          *P::a_scale_address(p_, batch_, minimum<Index>(m0_ + own_row(i), P::m(p_) - 1), step);
#pragma unroll
    for (int i = 0; i < kOfB; ++i) {
      const Index box = n0_ + i * P::kLinesPerScale / 64 * 64,
                  column = box + P::B::column_of(p_, box, i * P::kLinesPerScale % 64);
      of_b_[i] =
          P::load_quant_inputs(p_, batch_, minimum<Index>(column, P::n(p_) - 1), step + zero_);
    }
  }

  const typename P::Params& p_;
  Index batch_, m0_, n0_;
  /// Moving a uniform scale into a uniform register would wait for its load at once.
  u32 zero_ = kept(threadIdx.x) - threadIdx.x;
  f32 of_a_[2];
  typename P::QuantInputs of_b_[kOfB];
};

/// For any other GEMM.
struct NoBlockScales {
  template <class... Arguments>
  FLY_INLINE explicit NoBlockScales(const Arguments&...) {}
};

}  // namespace fly

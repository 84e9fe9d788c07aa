// The two ways in which a skinny GEMM's threads get B's scales, zero points and offsets.
#pragma once

#include "cuda/skinny_pipeline.h"

namespace fly {

/// The quantization parameters of all groups of the block's columns, in shared memory.
template <class P>
class DequantizerTable {
  using Shape = SkinnyShape<P>;
  /// Odd, against bank conflicts.
  static constexpr int kPitch = P::kGroups == 0 ? 0 : P::kGroups | 1;

 public:
  static constexpr int kBytes = Shape::kBlockN * kPitch * sizeof(Dequantizer<P>);

  const CodeTable<P> codes;

  FLY_INLINE DequantizerTable(const typename P::Params& p, char* memory, const SkinnyCursor<P>&)
      : codes(p), entries_(reinterpret_cast<Dequantizer<P>*>(memory)) {}

  /// Fills in the block's first `columns` columns, with many loads in flight. A thread's loads
  /// return in order, so `overlap` is called after the first of them have been issued.
  template <class Overlap>
  FLY_INLINE void load(const typename P::Params& p, u32 columns, Overlap overlap) const {
    if constexpr (P::kGroups > 0) {
      constexpr int kMaxInFlight = 10;
      constexpr int kIterations = ceil_div(Shape::kBlockN * P::kGroups, P::kThreads),
                    kInFlight = kIterations < kMaxInFlight ? kIterations : kMaxInFlight;
      const auto load_from = [&](u32 first, auto between) {
        typename P::QuantInputs inputs[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const auto [n, group] = place_of(first + i * P::kThreads);
          inputs[i] = P::load_quant_inputs(p, Shape::batch(p),
                                           minimum<Index>(Shape::n0(p) + n, P::n(p) - 1),
                                           minimum<u32>(group, P::kGroups - 1));
        }
        between();
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const auto [n, group] = place_of(first + i * P::kThreads);
          if (n < columns && group < P::kGroups)
            entries_[n * kPitch + group] = Dequantizer<P>(P::quant_params(p, inputs[i]));
        }
      };
      load_from(threadIdx.x, overlap);
#pragma unroll 1
      for (int iteration = kInFlight; iteration < kIterations; iteration += kInFlight)
        load_from(iteration * P::kThreads + threadIdx.x, [] {});
    } else {
      overlap();
    }
  }

  FLY_INLINE void advance(const typename P::Params&) const {}

  /// The groups of one column.
  FLY_INLINE const Dequantizer<P>* of_column(int n) const { return entries_ + n * kPitch; }

  /// For this thread's i-th chunk of a step, in its first or second column.
  FLY_INLINE Dequantizer<P> of_chunk(const ThreadColumns& columns, int half,
                                     const SkinnyCursor<P>& at, int i) const {
    const u32 group =
        (Shape::kStepIsInOneGroup ? at.first_chunk() : at.chunk(i)) / Shape::kGroupChunks;
    return entries_[columns.n[half] * kPitch +
                    (Shape::kHasRaggedK ? minimum<u32>(group, P::kGroups - 1) : group)];
  }

 private:
  struct Place {
    u32 n, group;
  };

  /// Entries count in the order of memory, so that their loads coalesce.
  static FLY_INLINE Place place_of(u32 entry) {
    if constexpr (P::kScalesRunAlongN) return {entry % Shape::kBlockN, entry / Shape::kBlockN};
    return {entry / P::kGroups, entry % P::kGroups};
  }

  Dequantizer<P>* entries_;
};

/// Where a group is one chunk, no two threads share its parameters, and a table would only delay
/// the main loop. Each thread loads its own instead, one step ahead.
template <class P>
class StreamedDequantizers {
  using Params = typename P::Params;
  using Shape = SkinnyShape<P>;
  static_assert(Shape::kGroupChunks == 1);

 public:
  static constexpr int kBytes = 0;

  const CodeTable<P> codes;

  FLY_INLINE StreamedDequantizers(const Params& p, char*, const SkinnyCursor<P>& start)
      : codes(p), ahead_(start) {}

  template <class Overlap>
  FLY_INLINE void load(const Params& p, u32, Overlap overlap) {
    load_ahead(p);
    overlap();
  }

  /// Comes before each step.
  FLY_INLINE void advance(const Params& p) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kThreadChunks; ++i)
      own_[i / 2][i % 2] = Dequantizer<P>(P::quant_params(p, inputs_[i / 2][i % 2]));
    load_ahead(p);
  }

  FLY_INLINE Dequantizer<P> of_chunk(const ThreadColumns&, int half, const SkinnyCursor<P>&,
                                     int i) const {
    return own_[i][half];
  }

 private:
  FLY_INLINE void load_ahead(const Params& p) {
    const Index n0 = Shape::n0(p) + (ahead_.tile + ahead_.live_tile) * 16;
#pragma unroll
    for (int i = 0; i < 2 * Shape::kThreadChunks; ++i) {
      inputs_[i / 2][i % 2] = P::load_quant_inputs(
          p, Shape::batch(p),
          minimum<Index>(n0 + WarpPipeline<P>::column(p, n0, i % 2), P::n(p) - 1),
          minimum<u32>(ahead_.chunk(i / 2), P::kGroups - 1));
    }
    ahead_.advance();
  }

  SkinnyCursor<P> ahead_;
  typename P::QuantInputs inputs_[Shape::kThreadChunks][2];
  Dequantizer<P> own_[Shape::kThreadChunks][2];
};

template <class P>
using Dequantizers = Choose<P::kStreamsScales, StreamedDequantizers<P>, DequantizerTable<P>>;

}  // namespace fly

// How a warp of the streaming GEMM turns its 16 columns of B into the MMA's register operand.
#pragma once

#include "cuda/streaming_problem.h"

namespace fly {

/// The quantization parameters of a warp's columns, for one "round" of 8 "slots". A slot is the
/// longest part of K that lies in one group and in one step. The next round's loads are in flight
/// meanwhile, and no other warp is involved.
template <class P>
class StreamedScales {
  using Shape = StreamingShape<P>;
  using Tile = StreamingTile<P>;
  static constexpr int kGroupK = P::kK / P::kGroups, kRoundSlots = 8;
  static constexpr int kSlotK =
      kGroupK % P::kStepK == 0 || P::kGroups == 1 ? P::kStepK : kGroupK & -kGroupK;
  static constexpr int kStepSlots = P::kStepK / kSlotK, kRoundSteps = kRoundSlots / kStepSlots;

 public:
  /// Float8 operands are multiplied as they are, and the scale goes on the result.
  using Entry = Choose<P::kHasAScales, f32, Dequantizer<P>>;
  struct alignas(2 * sizeof(Entry)) OfColumns {
    Entry column[2];
  };
  static constexpr int kWarpBytes = kRoundSlots * 8 * sizeof(OfColumns);

  FLY_INLINE StreamedScales(const typename P::Params& p, const Tile& tile, const int (&columns)[2],
                            char* memory)
      : p_(p),
        tile_(tile),
        columns_{minimum<Index>(tile.n0 + columns[0], P::n(p) - 1),
                 minimum<Index>(tile.n0 + columns[1], P::n(p) - 1)},
        of_quad_(
            reinterpret_cast<OfColumns*>(memory + kept(threadIdx.x / 32 * kWarpBytes +
                                                       threadIdx.x % 32 / 4 * sizeof(OfColumns)))) {
    load_round(0);
  }

  /// `step` counts from the tile's first.
  FLY_INLINE void begin_step(u32 step) {
    of_step_ = of_quad_ + step % kRoundSteps * kStepSlots * 8;
    if (step % kRoundSteps != 0) return;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i)
      of_quad_[own_slot(i) * 8] = {entry_of(inputs_[i][0]), entry_of(inputs_[i][1])};
    __syncwarp();
    load_round(step + kRoundSteps);
  }

  FLY_INLINE OfColumns of_slice(int slice) const {
    return of_step_[slice * Shape::kSliceK / kSlotK * 8];
  }

 private:
  /// The threads of a quad have the same two columns, and each loads two slots of both.
  static FLY_INLINE u32 own_slot(int i) { return i * 4 + threadIdx.x % 4; }

  FLY_INLINE void load_round(u32 step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 k = (tile_.first_step + step) * P::kStepK + own_slot(i / 2) * kSlotK;
      inputs_[i / 2][i % 2] = P::load_quant_inputs(p_, tile_.b_batch, columns_[i % 2],
                                                   minimum<u32>(k / kGroupK, P::kGroups - 1));
    }
  }

  FLY_INLINE Entry entry_of(const typename P::QuantInputs& inputs) const {
    if constexpr (P::kHasAScales) {
      return P::quant_params(p_, inputs).scale;
    } else {
      return Entry(P::quant_params(p_, inputs));
    }
  }

  const typename P::Params& p_;
  const Tile& tile_;
  Index columns_[2];
  OfColumns *of_quad_, *of_step_;
  typename P::QuantInputs inputs_[2][2];
};

/// For a B of plain numbers.
struct NoScales {
  static constexpr int kWarpBytes = 0;

  template <class... Arguments>
  FLY_INLINE explicit NoScales(const Arguments&...) {}
  FLY_INLINE void begin_step(u32) {}
};

template <class P>
using ScalesOf = Choose<P::kGroups == 0, NoScales, StreamedScales<P>>;

/// Of each 8 weights along K, the MMA wants thread t of a quad to hold the t-th two. So the quad
/// reads the same chunk, and each picks its own from it. That keeps the packing of the skinny GEMM.
///
/// Register i of a fragment is of the thread's column i % 2, and of the slice's half i / 2.
template <class P>
class FragmentLoader {
  using Shape = StreamingShape<P>;
  using H2 = Half2<typename P::Dequantized>;
  static constexpr bool kIsPlain = Shape::kBitsB == 8 * sizeof(typename P::Element);
  /// Then a thread needs only its own word of each chunk, which `ldmatrix` gives it.
  static constexpr bool kHasOwnWords = kIsPlain || P::kFormat == Format::E2M1;

 public:
  FLY_INLINE explicit FragmentLoader(const typename P::Params& p)
      : table_(p),
        offset_(kept(kHasOwnWords ? Shape::offset_in_b(threadIdx.x / 32 * 16 + threadIdx.x % 16,
                                                       threadIdx.x % 32 / 16)
                                  : Shape::offset_in_b(line(0), 0))),
        own_(kept(kHasOwnWords ? 0 : threadIdx.x % 4 * (P::kFormat == Format::Int4 ? 4 : 1))) {}

  /// The line of the stage's B that holds this thread's first or second column.
  static FLY_INLINE u32 line(int i) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i * 8; }

  /// Slices from `first` on, which is even.
  template <int Slices>
  FLY_INLINE void load_slices(u32 (&to)[Slices][4], const char* stage, int first,
                              const ScalesOf<P>& scales) const {
    u32 words[4];
#pragma unroll
    for (int s = 0; s < Slices; ++s) {
      if constexpr (kIsPlain) {
        ldmatrix<false>(to[s], address(stage, (first + s) * 2));
      } else if constexpr (kHasOwnWords) {
        const int slice = first + s;
        if (s == 0 || slice % 4 == 0) ldmatrix<false>(words, address(stage, slice / 4 * 2));
        const auto dequantizers = scales.of_slice(slice);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          to[s][i] = dequantizers.column[i % 2].template dequantized<true>(
              H2::from_e2m1(words[slice / 2 % 2 * 2 + i % 2], slice % 2 * 2 + i / 2));
      } else {
        const auto dequantizers = scales.of_slice(first + s);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          constexpr int kWords = Shape::kBitsB / 2;  // Of a slice.
          const int word = (first + s) * kWords;
          const Pack<u32, 4> chunk = load<4>(
              reinterpret_cast<const u32*>(address(stage, word / 4) + i * 8 * Shape::kLineBytesB));
#pragma unroll
          for (int half = 0; half < 2; ++half)
            to[s][half * 2 + i] = dequantizers.column[i].template dequantized<true>(
                own_codes(chunk.words + word % 4, half));
        }
      }
    }
  }

 private:
  FLY_INLINE const char* address(const char* stage, int chunk) const {
    return stage + (offset_ ^ chunk * 16);
  }

  /// As `Dequantizer::dequantized` takes them.
  FLY_INLINE u32 own_codes(const u32* slice, int half) const {
    if constexpr (P::kFormat == Format::Int4) {
      return H2::from_int4_plus_magic(slice[half] >> own_, 0);
    } else if constexpr (P::kFormat == Format::Table) {
      return table_.pair(permute_bytes(slice[0], slice[1], 0x40 + own_ * 0x11), half);
    } else {
      return H2::template from_spread_bytes<P::kFormat>(
          spread_bytes(slice[half * 2], slice[half * 2 + 1], own_));
    }
  }

  CodeTable<P> table_;
  u32 offset_;  ///< Of the first chunk that this thread reads.
  u32 own_;     ///< Its place in the quad, which for int4 is counted in bits.
};

}  // namespace fly

// Packs a panel from weights that are narrower than its elements: codes, or bf16 for float32.
//
// It transposes their words first, which are up to eight times fewer than the weights. Each lane
// then has one column, so a vector of scales decodes a vector of fields in one step.
#pragma once

#include "cpu/fields.h"
#include "cpu/panel.h"

namespace fly {

template <class P>
concept DecodedProblem = WithFields<P> && requires(typename P::Params p, int gemm, i64 batch,
                                                   i64 column, i64 group, f32& scale, f32& shift) {
  P::kGroupSize;  // Of B's quantization, or 0 if a field is the weight itself.
  // weight = field * scale + shift
  requires P::kGroupSize == 0 ||
                   requires { P::quant_params(p, gemm, batch, column, group, scale, shift); };
};

template <DecodedProblem P, int Nr>
class DecodedPanel {
  using Panel = Panels<P>;
  using Unpacker = Fields<P, f32>;
  using Word = typename Panel::Word;
  using Words = typename Panel::Words;
  using Floats = typename Panel::AccVector;

  static constexpr int kLanes = Panel::kLanes, kFields = 32 / P::kBits;

 public:
  /// `line_of(column, lane)` gives a column's words from `k` on. `column` counts from
  /// `first_column`.
  template <class LineOf>
  __attribute__((noinline)) static void pack(const typename P::Params& p, int gemm, i64 batch,
                                             i64 first_column, int columns, i64 k, int count,
                                             Word* panel, LineOf line_of) {
    const typename Unpacker::Table table = Unpacker::table_of(p);
    const int words = count / kFields;
#pragma GCC unroll 1
    for (int first = 0; first < Nr; first += kLanes) {
      const Word* lines[kLanes];
      for (int c = 0; c < kLanes; ++c)
        lines[c] = static_cast<const Word*>(line_of(minimum(first + c, columns - 1), c));
      alignas(64) f32 scales[kLanes], shifts[kLanes];
      i64 group_end = 0;
#pragma GCC unroll 1
      for (int w = 0; w < words; w += kLanes) {
        Words square[kLanes];
        load_square(square, lines, w, words);
#pragma GCC unroll 1
        for (int i = 0; i < minimum(kLanes, words - w); ++i) {
          if constexpr (P::kGroupSize > 0) {
            if (const i64 at = k + (w + i) * kFields; at >= group_end) {
              const i64 group = quotient(at, P::kGroupSize);
              for (int c = 0; c < kLanes; ++c)
                P::quant_params(p, gemm, batch, first_column + minimum(first + c, columns - 1),
                                group, scales[c], shifts[c]);
              group_end = (group + 1) * P::kGroupSize;
            }
          }
          decode(square[i], w + i, table, load<Floats>(scales), load<Floats>(shifts),
                 panel + first);
        }
      }
    }
  }

 private:
  static FLY_INLINE void load_square(Words (&square)[kLanes], const Word* const* lines, int first,
                                     int words) {
    if (first + kLanes <= words) {
#pragma GCC unroll 16
      for (int c = 0; c < kLanes; ++c) square[c] = load<Words>(lines[c] + first);
      return Panel::transpose_square(square);
    }
    for (int i = 0; i < (words - first) * kLanes; ++i)
      square[i / kLanes][i % kLanes] = lines[i % kLanes][first + i / kLanes];
  }

  static FLY_INLINE void decode(Words words, int word, const typename Unpacker::Table& table,
                                Floats scales, Floats shifts, Word* to) {
    const auto weights = [&](int part) {
      const Floats fields = Floats(Unpacker::unpack(words, part, table));
      if constexpr (P::kGroupSize == 0) return Words(fields);
      const bool is_shifted = P::kBits == 4 && !P::kHasTable;
      const f32 factor = is_shifted ? 1.0F / (1 << Unpacker::bit_of(part) % 16) : 1;
      return Words(fused_multiply_add(fields, scales * factor, shifts));
    };
#pragma GCC unroll 4
    for (int part = 0; part < kFields; part += 2) {
      const int k = P::kIsE2M1 ? word / 4 * 32 + word % 4 * 2 + part * 4 : word * kFields + part;
      if constexpr (Panel::kPerWord == 1) {
        store(to + k * Nr, weights(part));
        store(to + (k + 1) * Nr, weights(part + 1));
      } else {
        store(to + k / 2 * Nr,
              rounded(weights(part)) >> 16 | (rounded(weights(part + 1)) & 0xffff0000));
      }
    }
  }

  /// So that its high half is the nearest bf16, as in `round_to_bf16`.
  static FLY_INLINE Words rounded(Words bits) { return bits + 0x7fff + (bits >> 16 & 1); }
};

}  // namespace fly

// What the two attention templates share: their contract, and the online softmax.
//
// S = Q K^T are the scores, P their exponentials, and O = P V the output. A batch is one head.
#pragma once

#include "cpu/vector.h"

namespace fly {

template <class P>
concept AttentionProblem = DotProblem<P> && requires(typename P::Params p, i64 batch, i64 query,
                                                     i64 key, i64 begin, i64 end,
                                                     typename P::Packed* to, f32* biases,
                                                     const f32* o, f32 factor) {
  P::queries(p);  // This and the next may depend on the call's sizes.
  P::keys(p);
  P::kHeadDim;                    // Of Q and K.
  P::kHeadDimV;                   // Of V and O.
  P::kTileN;                      // The keys of a block.
  P::scale();                     // Of the scores.
  P::key_begin(p, batch, query);  // The keys that a query sees. They are not clamped.
  P::key_end(p, batch, query);
  P::needs_bias(p, batch, query);  // Else its bias is 0 for all of them.
  P::kBiasReplaces;                // A bias below `kMaskingBias` takes the score's place.
  P::kEmptyGivesNan;               // Else a query that sees no key gives zeros.
  P::kHasScoreMod;
  P::kHasBias;  // A boolean mask is a bias of 0 or -inf.
  // These write one line, from `begin` to `end` along the head dimension.
  P::load_q(p, batch, query, begin, end, to);
  P::load_k(p, batch, key, begin, end, to);
  P::load_v(p, batch, key, begin, end, to);
  // Scales a query's scores for the keys from `begin` to `end`, and modifies them in place.
  requires !P::kHasScoreMod || requires { P::load_modified(p, batch, query, begin, end, biases); };
  // A query's biases for the keys from `begin` to `end`.
  requires !P::kHasBias || requires { P::load_bias(p, batch, query, begin, end, biases); };
  // Computes and stores all outputs of a query, from o * factor and its log-sum-exp.
  P::epilogue(p, batch, query, begin, end, o, factor, factor);
};

constexpr f32 kMaskingBias = -0x1p96F;

struct KeyRange {
  i64 begin, end;
};

/// Of the `count` keys from `key` on, and counted from it, those that any query from `first` to
/// `last` sees.
template <class P>
FLY_INLINE KeyRange keys_seen(const typename P::Params& p, i64 batch, i64 first, i64 last, i64 key,
                              i64 count) {
  const auto clamped = [&](i64 at) { return minimum(maximum(at, key), key + count) - key; };
  KeyRange all{count, 0};
  for (i64 query = first; query <= last; ++query) {
    const i64 begin = clamped(P::key_begin(p, batch, query)),
              end = clamped(P::key_end(p, batch, query));
    if (begin < end) all = {minimum(all.begin, begin), maximum(all.end, end)};
  }
  return all;
}

/// The row max and row sum of one query. It takes a block of scores in two steps, so that those of
/// several queries can overlap. A block must have room for a multiple of `kPairLanes` scores.
template <class P>
class OnlineSoftmax {
 public:
  using Floats = Vector<f32, P::kVectorBytes>;
  static constexpr int kLanes = P::kVectorBytes / 4, kPairLanes = 2 * kLanes;

  /// s = s * scale + bias, and -inf for all but those `seen`. Returns the factor by which O
  /// must be rescaled. `bias` may be null.
  FLY_INLINE f32 update_max(f32* scores, const f32* bias, KeyRange seen, int count) {
    // A NaN is passed over here, and spreads through the row sum.
    const auto larger = [](Floats a, Floats b) { return b > a ? b : a; };
    const auto prepared = [&](int k, bool is_edge) FLY_INLINE_LAMBDA {
      Floats score =
          load<Floats>(scores + k) * (P::kHasScoreMod || defers_scale() ? 1 : P::scale());
      if (P::kHasBias && bias != nullptr) {
        const Floats own = load<Floats>(bias + k);
        score += own;
        if constexpr (P::kBiasReplaces) score = own < kMaskingBias ? own : score;
      }
      const Integers keys = iota(Iota<kLanes>()) + k;
      if (is_edge)
        score = keys >= i32(seen.begin) && keys < i32(seen.end) ? score : -infinity() - Floats{};
      if (is_edge || !defers_scale()) store(scores + k, score);
      return score;
    };
    Floats maxima = row_max_ - Floats{};
#pragma GCC unroll 1
    for (int k = 0; k < count; k += kPairLanes) {
      if (k >= seen.begin && k + kPairLanes <= seen.end) {
        maxima = larger(maxima, larger(prepared(k, false), prepared(k + kLanes, false)));
      } else {
        maxima = larger(larger(maxima, prepared(k, true)), prepared(k + kLanes, true));
      }
    }
    const f32 old_max = row_max_;
    row_max_ = reduce_lanes(maxima, larger);
    if (old_max == -infinity() || old_max == row_max_) return 1;
    const Floats rescale = exp_of(old_max - row_max_ - Floats{});
    row_sums_ *= rescale;
    return rescale[0];
  }

  /// Replaces S by P = exp(s - row_max), as `Packed` numbers.
  FLY_INLINE void exponentiate(f32* scores, int count) {
    const f32 base = row_max_ == -infinity() ? 0 : row_max_;
    Floats sums = row_sums_;
#pragma GCC unroll 1
    for (int k = 0; k < count; k += kPairLanes) {
      const Floats low = exp_of(load<Floats>(scores + k) - base),
                   high = exp_of(load<Floats>(scores + k + kLanes) - base);
      sums += low + high;
      if constexpr (kIsBf16) {
#ifdef __AVX512BF16__
        Floats pairs;
        asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(low), "v"(high));
        store(scores + k / 2, pairs);
#else
        for (int i = 0; i < kPairLanes; ++i)
          write(reinterpret_cast<bf16*>(scores), k + i, (i < kLanes ? low : high)[i % kLanes]);
#endif
      } else {
        store(scores + k, low);
        store(scores + k + kLanes, high);
      }
    }
    row_sums_ = sums;
  }

  /// What normalises O.
  FLY_INLINE f32 inverse_row_sum() const {
    const f32 row_sum = reduce_add(row_sums_);
    return row_sum == 0 && !P::kEmptyGivesNan ? 0 : 1 / row_sum;
  }

  FLY_INLINE f32 log_sum_exp() const { return row_max_ * unit() + log(reduce_add(row_sums_)); }

 private:
  using Integers = Vector<i32, P::kVectorBytes>;
  static constexpr bool kIsBf16 = kSame<typename P::Packed, bf16>;

  /// Where nothing is added to the scores, they stay unscaled until they are exponentiated.
  static FLY_INLINE bool defers_scale() {
    return !P::kHasBias && !P::kHasScoreMod && P::scale() > 0;
  }
  static FLY_INLINE f32 unit() { return defers_scale() ? P::scale() : 1; }

  template <int... I>
  static FLY_INLINE Integers iota(Sequence<I...>) {
    return Integers{I...};
  }

  /// A polynomial whose coefficients ascend.
  template <class... Rest>
  static FLY_INLINE Floats horner(Floats x, f32 constant, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) {
      return constant - Floats{};
    } else {
      return fused_multiply_add(horner(x, rest...), x, constant - Floats{});
    }
  }

  /// exp(x unit) = 2^n 2^f for x <= 0, where n = round(x unit log2 e) and |f| <= 1/2. The
  /// polynomial for 2^f is only as exact as P is kept. Results too small to be normal are 0.
  static FLY_INLINE Floats exp_of(Floats x) {
    constexpr f32 kMagic = kRoundingMagic + 127;  // Leaves n's biased exponent in the low bits.
    const Floats power = x * (unit() * kLog2E), least = -127.0F - Floats{},
                 bounded = least > power ? least : power;
    const Floats shifted = bounded + kMagic, f = bounded - (shifted - kMagic);
    const Floats two_to_f = kIsBf16 ? horner(f, 1.0F, 0.69328293F, 0.242210984F, 0.0550089308F)
                                    : horner(f, 1.0F, 0.693146978F, 0.240222421F, 0.0555073375F,
                                             0.00967151305F, 0.00132647273F);
    return two_to_f * Floats(Integers(shifted) << 23);
  }

  Floats row_sums_ = {};
  f32 row_max_ = -infinity();
};

}  // namespace fly

// What the attention kernels share: their contract, masks, biases and the online softmax.
//
// S = Q K^T are the scores, P their exponentials, and O = P V the output. All three are in the
// MMA's accumulator layout, in which the four threads of a quad share two rows (`half` is 0 or 1):
// s[j][i] is in row lane / 4 + i / 2 * 8, and column j * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include "cuda/epilogue.h"

namespace fly {

/// A batch is one head. With GQA packing, the queries of all heads that share K and V are its rows.
template <class P>
concept AttentionShape =
    WithEpilogue<P> && requires(const typename P::Params& p, Index batch, Index query, Index key,
                                Wide<typename P::ScoreInput> input) {
      typename P::Element;  // Of Q, P and O.
      P::kThreads;          // In a block.
      P::batches(p);        // This and the next two may depend on the call's sizes.
      P::queries(p);
      P::keys(p);
      P::kHeadDim;                    // Of Q and K.
      P::kHeadDimV;                   // Of V and O. A multiple of 8.
      P::kTileM;                      // The queries of a block's tile.
      P::kTileN;                      // The keys of a step.
      P::kStages;                     // Of the pipeline for K and V.
      P::kKeyAlignment;               // A tile's first key is a multiple of it.
      P::kStepsAreWhole;              // No step reaches past the last key.
      P::kScale;                      // Of the scores.
      P::kEmptyGivesNan;              // Else a query that sees no key gives zeros.
      P::kHasKeyBegin;                // Else it is 0.
      P::kHasKeyEnd;                  // Else it is the number of keys.
      P::key_begin(p, batch, query);  // The keys that a query sees. They are not clamped.
      P::key_end(p, batch, query);
      P::kHasBias;
      P::kBiasIsPerKey;                // It is the same for all queries, and always needed.
      P::kBiasIsBoolean;               // It is 0 or -inf.
      P::kBiasReplaces;                // Below `kMaskingBias`, it takes the score's place.
      P::kBiasIsOptional;              // Else every query needs it.
      P::needs_bias(p, batch, query);  // Else it is 0 in all of the query's range.
      P::kHasScoreMod;                 // Else it gives the score back.
      // These two may take one `input` that the kernel has loaded for them, such as a dense bias.
      P::score_mod(p, batch, query, key, input, f32());  // Takes the scaled score.
      P::bias(p, batch, query, key, input);              // Added to that. 0 if there is none.
    };

constexpr f32 kMaskingBias = -0x1p96F;

/// The `tanh` of a `score_mod`. Its error is far below the rounding of Q and K.
template <class Element>
struct ScoreTanh {
  FLY_INLINE f64 operator()(f64 x) const { return tanh(x); }
  FLY_INLINE f32 operator()(f32 x) const {
    if constexpr (kSame<Element, f32>) return tanh(x);
    if constexpr (kSame<Element, f16>) return 2 * sigmoid(2 * x) - 1;
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

/// The row max and row sum of a thread's two rows. Each thread sums only its own columns.
///
/// All functions compute p = 2^((s - row_max) * log2_scale).
struct OnlineSoftmax {
  f32 row_max[2] = {-infinity(), -infinity()}, row_sum[2] = {};

  /// Turns one row of S into P, in place, and returns the factor by which O must be rescaled.
  /// `SubtractsFirst` costs an instruction more than one FMA, but a huge finite score, as a bias of
  /// `finfo.min` gives, cannot overflow.
  template <bool SubtractsFirst, int N>
  FLY_INLINE f32 update(f32 (&s)[N][4], int half, f32 log2_scale) {
    f32 new_max = row_max[half];
#pragma unroll
    for (int j = 0; j < N; ++j) new_max = fmaxf(new_max, fmaxf(s[j][2 * half], s[j][2 * half + 1]));
    new_max = fmaxf(new_max, __shfl_xor_sync(kFullMask, new_max, 1));
    new_max = fmaxf(new_max, __shfl_xor_sync(kFullMask, new_max, 2));
    const f32 base = new_max == -infinity() ? 0 : new_max,  // Avoids inf - inf in a masked row.
        rescale = fast_exp2((row_max[half] - base) * log2_scale);
    f32 sum = 0;
#pragma unroll
    for (int n = 0; n < 2 * N; ++n) {
      f32& score = s[n / 2][2 * half + n % 2];
      score = fast_exp2(SubtractsFirst ? (score - base) * log2_scale
                                       : multiply_add(score, log2_scale, -base * log2_scale));
      sum += score;
    }
    row_max[half] = new_max;
    row_sum[half] = multiply_add(row_sum[half], rescale, sum);
    return rescale;
  }

  struct Speculation {
    f32 sums[2];
    bool is_safe;
  };

  /// Computes P against the old row max, which saves both the max and the rescaling of O. `emit(n,
  /// a, b)` gets the n-th pair of it. If the result `is_safe`, `commit` it; if not, use `update`.
  template <int N, class Emit>
  FLY_INLINE Speculation speculate(const f32 (&s)[N][4], f32 log2_scale, Emit emit) const {
    constexpr f32 kMaxSum = 0x1p15F;   // Keeps every p finite in f16.
    constexpr f32 kMaxBase = 0x1p10F;  // Keeps the rounding error of `base` negligible.
    f32 sums[2] = {};
#pragma unroll
    for (int n = 0; n < 2 * N; ++n) {
      const f32 *two = &s[n / 2][n % 2 * 2], base = row_max[n % 2] * -log2_scale;
      const f32 a = fast_exp2(multiply_add(two[0], log2_scale, base)),
                b = fast_exp2(multiply_add(two[1], log2_scale, base));
      sums[n % 2] = n < 2 ? a + b : sums[n % 2] + (a + b);
      emit(n, a, b);
    }
    return {.sums = {sums[0], sums[1]},
            .is_safe = sums[0] + sums[1] < kMaxSum &&
                       maximum(fabsf(row_max[0]), fabsf(row_max[1])) * log2_scale < kMaxBase};
  }

  FLY_INLINE void commit(const Speculation& speculation) {
    row_sum[0] += speculation.sums[0], row_sum[1] += speculation.sums[1];
  }

  /// Over the whole quad.
  FLY_INLINE f32 full_row_sum(int half) const { return all_reduce<4>(row_sum[half], add<f32>); }
};

/// What normalises O.
template <class P>
FLY_INLINE f32 inverse_row_sum(f32 row_sum) {
  return row_sum == 0 && !P::kEmptyGivesNan ? 0 : fast_reciprocal(row_sum);
}

/// Such a bias is not added, but chooses between the score and -inf.
template <class P>
constexpr bool kBiasSelects = P::kBiasIsBoolean && !P::kBiasIsPerKey;

/// The scale is folded into the exponential, unless something follows it, it is not positive, or
/// the result is to be exact in float32.
template <class P>
constexpr bool kScalesFirst = P::kHasScoreMod || (P::kHasBias && !kBiasSelects<P>) ||
                              P::kScale <= 0 || kSame<typename P::Element, f32>;
template <class P>
constexpr f32 kLog2Scale = kScalesFirst<P> ? kLog2E : P::kScale * kLog2E;

template <class P>
constexpr bool kHasKeyRanges = P::kHasKeyBegin || P::kHasKeyEnd;

/// -inf for a query that saw no key.
template <class P>
FLY_INLINE f32 log_sum_exp(f32 row_max, f32 row_sum) {
  return multiply_add(row_max, kLog2Scale<P> / kLog2E, ::logf(row_sum));
}

/// The `RowValues` of a tile, for its epilogue. `at(m)` gives a row's log-sum-exp.
template <class P, class At>
struct LogSumExps {
  At at;

  FLY_INLINE typename P::RowValues operator[](int m) const {
    if constexpr (__is_empty(typename P::RowValues)) {
      return {};
    } else {
      return {at(m)};
    }
  }
};

struct KeyRange {
  Index begin, end;
};

template <class P>
FLY_INLINE KeyRange key_range(const typename P::Params& p, Index batch, Index query) {
  query = minimum<Index>(query, P::queries(p) - 1);
  const auto key = [&](i64 at) { return Index(minimum<i64>(maximum<i64>(at, 0), P::keys(p))); };
  return {P::kHasKeyBegin ? key(P::key_begin(p, batch, query)) : 0,
          P::kHasKeyEnd ? key(P::key_end(p, batch, query)) : P::keys(p)};
}

FLY_INLINE Index warp_min(Index own) {
  if constexpr (sizeof(Index) == 4) return __reduce_min_sync(kFullMask, i32(own));
  return all_reduce<32>(own, minimum<Index>);
}
FLY_INLINE Index warp_max(Index own) { return -warp_min(-own); }

/// The keys that any query of a tile sees. The range may be empty.
struct TileKeys {
  Index begin, end;
  bool needs_bias;

  /// A warp finds them together, for the `Rows` queries from `m0` on.
  template <class P, int Rows>
  static FLY_INLINE TileKeys of(const typename P::Params& p, Index batch, Index m0) {
    if constexpr (!kHasKeyRanges<P>) return {0, P::keys(p), true};
    TileKeys all{P::keys(p), 0, !P::kBiasIsOptional};
#pragma unroll
    for (int first = 0; first < Rows; first += 32) {
      const Index query =
          minimum<Index>(m0 + minimum<int>(first + threadIdx.x % 32, Rows - 1), P::queries(p) - 1);
      const KeyRange own = key_range<P>(p, batch, query);
      if (own.begin < own.end)
        all.begin = minimum(all.begin, own.begin), all.end = maximum(all.end, own.end);
      if constexpr (P::kBiasIsOptional) all.needs_bias |= P::needs_bias(p, batch, query);
    }
    if constexpr (Rows > 1) {
      all.end = warp_max(all.end);
      if constexpr (P::kHasKeyBegin) all.begin = warp_min(all.begin);
      if constexpr (P::kBiasIsOptional) all.needs_bias = __any_sync(kFullMask, all.needs_bias);
    }
    all.begin =
        P::kHasKeyBegin && all.end > 0 ? all.begin - remainder(all.begin, P::kKeyAlignment) : 0;
    return all;
  }
};

/// What happens to a warp's scores of 16 queries before the softmax. Its functions take those of
/// the 8 N keys from `n0` on.
template <class P>
class ScoreRows {
  using Params = typename P::Params;

 public:
  ScoreRows() = default;
  FLY_INLINE ScoreRows(const Params& p, Index batch, Index m0) : batch_(batch), m0_(m0) {
    const Index query = minimum<Index>(m0 + threadIdx.x % 16, P::queries(p) - 1);
    const KeyRange own = key_range<P>(p, batch, query);
    if constexpr (P::kHasKeyBegin) common_.begin = warp_max(own.begin);
    if constexpr (P::kHasKeyEnd) common_.end = warp_min(own.end);
    if constexpr (P::kBiasIsOptional)
      needs_bias_ = __any_sync(kFullMask, P::needs_bias(p, batch, query));
  }

  /// s = score_mod(s * scale) + bias, but unscaled unless `kScalesFirst`. `input_at(half, n)` gives
  /// the hooks' input, and `key_bias_at(n)` a per-key bias, where n counts from this thread's first
  /// key.
  template <int N, class InputAt, class KeyBiasAt>
  FLY_INLINE void modify(const Params& p, f32 (&s)[N][4], Index n0, InputAt input_at,
                         KeyBiasAt key_bias_at) const {
    // Spelled so that the compiler sees which bits of a key are the same for the whole step.
    constexpr int kKnown = P::kKeyAlignment % 8 == 0 ? P::kKeyAlignment & -P::kKeyAlignment : 1;
    constexpr int kAligned = kKnown < (8 * N & -8 * N) ? kKnown : 8 * N & -8 * N;
    const Index first_key = (n0 & -kAligned) + threadIdx.x % 4 * 2;
    const auto for_each_score = [&](auto change) {
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) {
        const int half = i % 4 / 2, n = i / 4 * 8 + i % 2;
        const Index query =
                        minimum<Index>(m0_ + threadIdx.x % 32 / 4 + half * 8, P::queries(p) - 1),
                    key = P::kStepsAreWhole ? first_key + n
                                            : minimum<Index>(first_key + n, P::keys(p) - 1);
        s[i / 4][i % 4] = change(s[i / 4][i % 4], query, key, n, input_at(half, n));
      }
    };
    const auto modified = [&](f32 score, Index query, Index key, int, auto input) {
      return kScalesFirst<P> ? P::score_mod(p, batch_, query, key, input, score * P::kScale)
                             : score;
    };
    const auto biased = [&](f32 score, Index query, Index key, int n, auto input) {
      const f32 bias = P::kBiasIsPerKey ? key_bias_at(n) : P::bias(p, batch_, query, key, input);
      if constexpr (!P::kBiasIsOptional && !P::kHasScoreMod && !kBiasSelects<P>) {
        score = multiply_add(score, P::kScale, bias);
      } else {
        if constexpr (!P::kBiasIsOptional) score = modified(score, query, key, n, input);
        if constexpr (!kBiasSelects<P>) score += bias;
      }
      return (P::kBiasReplaces || kBiasSelects<P>) && bias < kMaskingBias ? bias : score;
    };
    if constexpr (kScalesFirst<P> && (P::kBiasIsOptional || !P::kHasBias)) for_each_score(modified);
    if (P::kHasBias && (!P::kBiasIsOptional || needs_bias_)) for_each_score(biased);
  }

  /// Masks the keys outside each query's range, and those from `key_end` on.
  template <int N>
  FLY_INLINE void mask(const Params& p, f32 (&s)[N][4], Index n0, Index key_end) const {
    if (n0 + N * 8 <= (P::kHasKeyEnd ? minimum(key_end, common_.end) : key_end) &&
        (!P::kHasKeyBegin || n0 >= common_.begin))
      return;
    const Index first_key = n0 + threadIdx.x % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const KeyRange own = key_range<P>(p, batch_, m0_ + threadIdx.x % 32 / 4 + half * 8);
      const Index begin = own.begin - first_key,
                  end = (P::kHasKeyEnd ? minimum(key_end, own.end) : key_end) - first_key;
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) {
        const int n = i / 2 * 8 + i % 2;
        if (n >= end || (P::kHasKeyBegin && n < begin)) s[i / 2][2 * half + i % 2] = -infinity();
      }
    }
  }

 private:
  Index batch_, m0_;
  KeyRange common_;  ///< What all 16 queries see.
  bool needs_bias_;
};

/// The range's end, less the keys before it that a per-key bias masks, such as the unused part of a
/// KV cache. Each `Threads` consecutive threads find it together, and call `overlap` while their
/// first loads are in flight.
template <class P, int Threads, class Overlap>
FLY_INLINE Index unmasked_key_end(const typename P::Params& p, Index batch, const TileKeys& range,
                                  Overlap overlap) {
  const Index end = range.end;
  if constexpr (!P::kBiasIsPerKey) {
    overlap();
    return end;
  }
  constexpr int kInFlight = Threads > 32 ? 16 : 4;
  // A finite bias masks only if the queries see some other key. Times this, it becomes -inf.
  constexpr bool kMayBeFinite = !P::kBiasIsBoolean && !P::kHasKeyBegin;
  constexpr f32 kOverflow = kMayBeFinite ? -0x1p127F / kMaskingBias * 2 : 1;
  Index own_end = 0;
  const auto search_from = [&](Index first, auto between) {
    const auto key = [&](int i) {
      return minimum<Index>(first + i * Threads + threadIdx.x % Threads, end - 1);
    };
    f32 biases[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      biases[i] = first + i * Threads < end ? P::bias(p, batch, 0, key(i), {}) : -infinity();
    between();
    // The last i whose bias is not -inf: min(bias, 0) * 0 + i is NaN for -inf and i otherwise, and
    // fmaxf ignores NaN. With comparisons instead, ptxas makes each load wait for the one before.
    f32 last = -1;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      last = ::fmaxf(last, multiply_add(::fminf(biases[i], 0) * kOverflow, 0.0F, f32(i)));
    if (last >= 0) own_end = key(int(last)) + 1;
  };
  search_from(range.begin, overlap);
#pragma unroll 1
  for (Index first = range.begin + kInFlight * Threads; first < end; first += kInFlight * Threads)
    search_from(first, [] {});
  const Index found = all_reduce<Threads>(own_end, maximum<Index>);
  return kMayBeFinite && found == 0 ? end : found;
}

/// Rounds the `k`-th 16 columns of accumulators into an MMA's A fragment.
template <class Half, int N>
FLY_INLINE void to_fragment(u32 (&fragment)[4], const f32 (&acc)[N][4], int k) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const f32* two = &acc[minimum(2 * k + i / 2, N - 1)][i % 2 * 2];
    fragment[i] = pair_of<Half>(two[0], two[1]);
  }
}

}  // namespace fly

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
    WithEpilogue<P> && requires(const typename P::Params& p, Index batch, Index query, Index key) {
      typename P::Element;  // Of Q, K and V: f16 or bf16.
      P::kThreads;          // In a block.
      P::batches(p);        // This and the next two may depend on the call's sizes.
      P::queries(p);
      P::keys(p);
      P::kHeadDim;                    // Of Q and K.
      P::kHeadDimV;                   // Of V and O. A multiple of 8.
      P::kTileM;                      // The queries of a block's tile.
      P::kTileN;                      // The keys of a step.
      P::kStages;                     // Of the pipeline for K and V.
      P::kScale;                      // Of the scores.
      P::kHasKeyBegin;                // Else it is 0.
      P::kHasKeyEnd;                  // Else it is the number of keys.
      P::key_begin(p, batch, query);  // The keys that a query sees. Neither bound ever decreases
      P::key_end(p, batch, query);    // from one query to the next. They are not clamped.
      P::kHasScoreMod;                // Else it gives the score back.
      P::score_mod(p, batch, query, key, f32());  // Takes the scaled score.
      P::kHasBias;                                // A boolean mask is a bias of 0 or -inf.
      P::kBiasIsPerKey;                           // It is the same for all queries.
      P::bias(p, batch, query, key);              // Added to that. 0 if there is none.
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

/// What normalises O. A query that saw no key gives zeros.
FLY_INLINE f32 inverse_row_sum(f32 row_sum) { return row_sum == 0 ? 0 : fast_reciprocal(row_sum); }

/// The scale is folded into the exponential, unless something follows it or it is not positive.
template <class P>
constexpr bool kScalesFirst = P::kHasScoreMod || P::kHasBias || P::kScale <= 0;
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

/// The keys that any query from `first` to `last` may see, whatever the bias. It may be empty.
template <class P>
FLY_INLINE KeyRange key_range(const typename P::Params& p, Index batch, Index first, Index last) {
  const auto query = [&](Index at) { return minimum<Index>(at, P::queries(p) - 1); };
  const auto key = [&](i64 at) { return Index(minimum<i64>(maximum<i64>(at, 0), P::keys(p))); };
  return {P::kHasKeyBegin ? key(P::key_begin(p, batch, query(first))) : 0,
          P::kHasKeyEnd ? key(P::key_end(p, batch, query(last))) : P::keys(p)};
}

// The next three take a warp's scores of 16 queries from `m0` on, and 8 N keys from `n0` on.

/// s = score_mod(s * scale) + bias, if `kScalesFirst`. `bias(query, key, n)` also gets the key
/// counted from this thread's first.
template <class P, int N, class Bias>
FLY_INLINE void modify_scores(const typename P::Params& p, f32 (&s)[N][4], Index batch, Index m0,
                              Index n0, Bias bias) {
  m0 += threadIdx.x % 32 / 4, n0 += threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; kScalesFirst<P> && i < 4 * N; ++i) {
    const int n = i / 4 * 8 + i % 2;
    const Index query = minimum<Index>(m0 + i % 4 / 2 * 8, P::queries(p) - 1),
                key = minimum<Index>(n0 + n, P::keys(p) - 1);
    f32& score = s[i / 4][i % 4];
    if constexpr (P::kHasScoreMod) {
      score = P::score_mod(p, batch, query, key, score * P::kScale);
      if constexpr (P::kHasBias) score += bias(query, key, n);
    } else {
      score = multiply_add(score, P::kScale, bias(query, key, n));
    }
  }
}

/// The same with the problem's own bias.
template <class P, int N>
FLY_INLINE void modify_scores(const typename P::Params& p, f32 (&s)[N][4], Index batch, Index m0,
                              Index n0) {
  modify_scores<P>(p, s, batch, m0, n0,
                   [&](Index query, Index key, int) { return P::bias(p, batch, query, key); });
}

/// Masks the keys outside each query's range, and those from `key_end` on.
template <class P, int N>
FLY_INLINE void mask_scores(const typename P::Params& p, f32 (&s)[N][4], Index batch, Index m0,
                            Index n0, Index key_end) {
  const KeyRange common = key_range<P>(p, batch, m0 + 15, m0);  // What all 16 queries see.
  if (n0 + N * 8 <= (P::kHasKeyEnd ? minimum(key_end, common.end) : key_end) &&
      (!P::kHasKeyBegin || n0 >= common.begin))
    return;
  const Index first_key = n0 + threadIdx.x % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Index query = m0 + threadIdx.x % 32 / 4 + half * 8;
    const KeyRange own = key_range<P>(p, batch, query, query);
    const Index begin = own.begin - first_key,
                end = (P::kHasKeyEnd ? minimum(key_end, own.end) : key_end) - first_key;
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      const int n = i / 2 * 8 + i % 2;
      if (n >= end || (P::kHasKeyBegin && n < begin)) s[i / 2][2 * half + i % 2] = -infinity();
    }
  }
}

/// `end`, less the keys before it that a per-key bias masks, such as the unused part of a KV cache.
/// Each `Threads` consecutive threads find it together, and call `overlap` while their first loads
/// are in flight.
template <class P, int Threads, class Overlap>
FLY_INLINE Index unmasked_key_end(const typename P::Params& p, Index batch, Index end,
                                  Overlap overlap) {
  if constexpr (!P::kBiasIsPerKey) {
    overlap();
    return end;
  }
  constexpr int kInFlight = Threads > 32 ? 16 : 4;
  Index own_end = 0;
  const auto search_from = [&](Index first, auto between) {
    const auto key = [&](int i) {
      return minimum<Index>(first + i * Threads + threadIdx.x % Threads, end - 1);
    };
    f32 biases[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      biases[i] = first + i * Threads < end ? P::bias(p, batch, 0, key(i)) : -infinity();
    between();
    // The last i whose bias is not -inf: min(bias, 0) * 0 + i is NaN for -inf and i otherwise, and
    // fmaxf ignores NaN. With comparisons instead, ptxas makes each load wait for the one before.
    f32 last = -1;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      last = ::fmaxf(last, multiply_add(::fminf(biases[i], 0), 0.0F, f32(i)));
    if (last >= 0) own_end = key(int(last)) + 1;
  };
  search_from(0, overlap);
#pragma unroll 1
  for (Index first = kInFlight * Threads; first < end; first += kInFlight * Threads)
    search_from(first, [] {});
  return all_reduce<Threads>(own_end, maximum<Index>);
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

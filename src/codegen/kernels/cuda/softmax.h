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
      P::kCausal;                     // Query i sees the keys up to i.
      P::kHasBias;                    // A boolean mask is a bias of 0 or -inf.
      P::kBiasIsPerKey;               // It is the same for all queries.
      P::bias(p, batch, query, key);  // Added to the scaled score. 0 if there is none.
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

/// The scale is folded into the exponential, unless a bias follows it or it is not positive.
template <class P>
constexpr bool kScalesFirst = P::kHasBias || P::kScale <= 0;
template <class P>
constexpr f32 kLog2Scale = kScalesFirst<P> ? kLog2E : P::kScale * kLog2E;

// The next three take a warp's scores of 16 queries and 8 N keys.

/// s = s * scale + bias, if `kScalesFirst`. `bias(m, n)` counts from this thread's first element.
template <class P, int N, class Bias>
FLY_INLINE void scale_and_bias(f32 (&s)[N][4], Bias bias) {
#pragma unroll
  for (int n = 0; kScalesFirst<P> && n < 4 * N; ++n) {
    f32& score = s[n / 4][n % 4];
    score = multiply_add(score, P::kScale, bias(n % 4 / 2 * 8, n / 4 * 8 + n % 2));
  }
}

/// The same with the problem's bias, for the scores from query `m0` and key `n0` on.
template <class P, int N>
FLY_INLINE void scale_and_bias(const typename P::Params& p, f32 (&s)[N][4], Index batch, Index m0,
                               Index n0) {
  m0 += threadIdx.x % 32 / 4, n0 += threadIdx.x % 4 * 2;
  scale_and_bias<P>(s, [&](int m, int n) {
    return P::bias(p, batch, minimum<Index>(m0 + m, P::queries(p) - 1),
                   minimum<Index>(n0 + n, P::keys(p) - 1));
  });
}

/// Applies the causal mask, and masks the keys from `key_end` on.
template <class P, int N>
FLY_INLINE void mask_scores(f32 (&s)[N][4], Index m0, Index n0, Index key_end) {
  const Index query = m0 + threadIdx.x % 32 / 4, first_key = n0 + threadIdx.x % 4 * 2;
  if (n0 + N * 8 <= key_end && (!P::kCausal || n0 + N * 8 - 1 <= m0)) return;
#pragma unroll
  for (int n = 0; n < 4 * N; ++n) {
    const Index key = first_key + n / 4 * 8 + n % 2;
    if (key >= key_end || (P::kCausal && key > query + n % 4 / 2 * 8))
      s[n / 4][n % 4] = -infinity();
  }
}

/// One past the last key that the tile of queries at `m0` may see, whatever the bias.
template <class P>
FLY_INLINE Index causal_key_end(const typename P::Params& p, Index m0) {
  return P::kCausal ? minimum<Index>(P::keys(p), m0 + P::kTileM) : P::keys(p);
}

/// The same, less the keys at the end that a per-key bias masks, such as the unused part of a KV
/// cache. Each `Threads` consecutive threads find it together, and call `overlap` while their first
/// loads are in flight.
template <class P, int Threads, class Overlap>
FLY_INLINE Index unmasked_key_end(const typename P::Params& p, Index batch, Index m0,
                                  Overlap overlap) {
  const Index end = causal_key_end<P>(p, m0);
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

// What the attention kernels share: masks, biases and the online softmax, on scores as tensor
// cores lay them out.
#pragma once

#include "cuda/tile.h"

namespace fly {

/// The running softmax of the two rows that a thread shares with its three neighbours.
struct OnlineSoftmax {
  f32 peak[2] = {-infinity(), -infinity()}, total[2] = {};

  /// Turns scores into weights, and returns the factor by which earlier results shrink. The scores
  /// times `rate` are the exponents of 2; `Exact` keeps huge finite ones from overflowing.
  template <bool Exact, int N>
  FLY_INLINE f32 update(f32 (&scores)[N][4], int half, f32 rate) {
    f32 highest = peak[half];
#pragma unroll
    for (int j = 0; j < N; ++j)
      highest = fmaxf(highest, fmaxf(scores[j][2 * half], scores[j][2 * half + 1]));
    highest = fmaxf(highest, __shfl_xor_sync(kWholeWarp, highest, 1));
    highest = fmaxf(highest, __shfl_xor_sync(kWholeWarp, highest, 2));
    const f32 base = highest == -infinity() ? 0 : highest,
              shrink = quick_exp2((peak[half] - base) * rate);
    f32 added = 0;
#pragma unroll
    for (int n = 0; n < 2 * N; ++n) {
      f32& score = scores[n / 2][2 * half + n % 2];
      score = quick_exp2(Exact ? (score - base) * rate : multiply_add(score, rate, -base * rate));
      added += score;
    }
    peak[half] = highest;
    total[half] = multiply_add(total[half], shrink, added);
    return shrink;
  }

  struct Added {
    f32 totals[2];
    bool fits;
  };

  /// Weighs scores against the peaks as they stand, which saves finding new ones and shrinking the
  /// results. `keep(n, a, b)` gets the n-th two weights. They are of no use unless they fit.
  template <int N, class Keep>
  FLY_INLINE Added weigh(const f32 (&scores)[N][4], f32 rate, Keep keep) const {
    f32 added[2] = {};
#pragma unroll
    for (int n = 0; n < 2 * N; ++n) {
      const f32 *two = &scores[n / 2][n % 2 * 2], base = peak[n % 2] * -rate;
      const f32 a = quick_exp2(multiply_add(two[0], rate, base)),
                b = quick_exp2(multiply_add(two[1], rate, base));
      added[n % 2] = n < 2 ? a + b : added[n % 2] + (a + b);
      keep(n, a, b);
    }
    // Rounding would move a base that is far from 0.
    return {
        {added[0], added[1]},
        added[0] + added[1] < 0x1p15F && maximum(fabsf(peak[0]), fabsf(peak[1])) * rate < 0x1p10F};
  }

  FLY_INLINE void accept(const Added& added) {
    total[0] += added.totals[0], total[1] += added.totals[1];
  }

  FLY_INLINE f32 row_total(int half) const { return join_neighbours<4, 0>(total[half], add<f32>); }
};

/// What a row's weights are scaled by in the end. A query that saw no key gives zeros.
FLY_INLINE f32 share_of(f32 total) { return total == 0 ? 0 : quick_reciprocal(total); }

/// Whether the scale must be applied before the softmax, and cannot be part of its rate.
template <class P>
constexpr bool kScalesFirst = P::kHasBias || P::kScale <= 0;
template <class P>
constexpr f32 kSoftmaxRate = kScalesFirst<P> ? kLog2E : P::kScale * kLog2E;

// These take 16 queries' scores, as a tensor core lays them out.

/// `bias(query, key)` counts both from this thread's first.
template <class P, int N, class Bias>
FLY_INLINE void scale_scores(f32 (&scores)[N][4], Bias bias) {
#pragma unroll
  for (int n = 0; kScalesFirst<P> && n < 4 * N; ++n) {
    f32& score = scores[n / 4][n % 4];
    score = multiply_add(score, P::kScale, bias(n % 4 / 2 * 8, n / 4 * 8 + n % 2));
  }
}

template <class P, int N>
FLY_INLINE void scale_scores(const typename P::Params& p, f32 (&scores)[N][4], Index batch,
                             Index first_query, Index first_key) {
  first_query += threadIdx.x % 32 / 4, first_key += threadIdx.x % 4 * 2;
  scale_scores<P>(scores, [&](int query, int key) {
    return P::bias(p, batch, minimum<Index>(first_query + query, P::rows(p) - 1),
                   minimum<Index>(first_key + key, P::keys(p) - 1));
  });
}

template <class P, int N>
FLY_INLINE void mask_scores(f32 (&scores)[N][4], Index first_query, Index first_key,
                            Index end_key) {
  const Index query = first_query + threadIdx.x % 32 / 4, key = first_key + threadIdx.x % 4 * 2;
  if (first_key + N * 8 <= end_key && (!P::kCausal || first_key + N * 8 - 1 <= first_query)) return;
#pragma unroll
  for (int n = 0; n < 4 * N; ++n) {
    const Index own = key + n / 4 * 8 + n % 2;
    if (own >= end_key || (P::kCausal && own > query + n % 4 / 2 * 8))
      scores[n / 4][n % 4] = -infinity();
  }
}

/// One past the last key that any query of the tile at `row` may see, were there no mask.
template <class P>
FLY_INLINE Index keys_in_reach(const typename P::Params& p, Index row) {
  return P::kCausal ? minimum<Index>(P::keys(p), row + P::kTileRows) : P::keys(p);
}

/// The same under the mask. Each `Threads` neighbours work it out together, and call `meanwhile`
/// while their first loads are on their way.
template <class P, int Threads, class Meanwhile>
FLY_INLINE Index keys_seen(const typename P::Params& p, Index batch, Index row,
                           Meanwhile meanwhile) {
  const Index end = keys_in_reach<P>(p, row);
  if constexpr (!P::kBiasIsPerKey) {
    meanwhile();
    return end;
  }
  constexpr int kBatch = Threads > 32 ? 16 : 4;
  Index own = 0;
  const auto look_from = [&](Index first, auto between) {
    const auto key = [&](int i) {
      return minimum<Index>(first + i * Threads + threadIdx.x % Threads, end - 1);
    };
    f32 biases[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      biases[i] = first + i * Threads < end ? P::bias(p, batch, 0, key(i)) : -infinity();
    between();
    // Only minus infinity gives NaN, which loses. With comparisons, ptxas makes each load wait for
    // the one before.
    f32 last = -1;
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      last = ::fmaxf(last, multiply_add(::fminf(biases[i], 0), 0.0F, f32(i)));
    if (last >= 0) own = key(int(last)) + 1;
  };
  look_from(0, meanwhile);
#pragma unroll 1
  for (Index first = kBatch * Threads; first < end; first += kBatch * Threads)
    look_from(first, [] {});
  return join_neighbours<Threads, 0>(own, maximum<Index>);
}

/// The `block`-th 16 columns of `values`, rounded, as a tensor core takes its left operand.
template <class Half, int N>
FLY_INLINE void to_operand(u32 (&operand)[4], const f32 (&values)[N][4], int block) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const f32* two = &values[minimum(2 * block + i / 2, N - 1)][i % 2 * 2];
    operand[i] = pair_of<Half>(two[0], two[1]);
  }
}

}  // namespace fly

// Attention for so few queries that packing K and V would not pay. A task is one query, which
// streams the part of the KV cache that its mask lets through.
#pragma once

#include "cpu/softmax.h"

namespace fly {

template <AttentionProblem P>
class DecodingAttention {
  using Floats = typename OnlineSoftmax<P>::Floats;

  static constexpr int kLanes = OnlineSoftmax<P>::kLanes;
  static constexpr int kVectorsQK = ceil_div(P::kHeadDim, kLanes),
                       kVectorsV = ceil_div(P::kHeadDimV, kLanes);

 public:
  struct Scratch {
    alignas(64) f32 scores[P::kTileN];
    f32 bias[P::kTileN];
  };

  static void run(const typename P::Params& p, i64 task, Scratch& s) {
    const i64 batch = task / P::queries(p), row = task % P::queries(p);
    const KeyRange keys = keys_seen<P>(p, batch, row, row, 0, P::keys(p));
    const auto floats = [](Floats* vectors) { return reinterpret_cast<f32*>(vectors); };
    const auto is_masked = [&](int k) { return P::kHasBias && s.bias[k] == -infinity(); };
    Floats query[kVectorsQK] = {}, o[kVectorsV] = {};
    P::load_q(p, batch, row, 0, P::kHeadDim, floats(query));
    OnlineSoftmax<P> softmax;
#pragma GCC unroll 1
    for (i64 key = keys.begin; key < keys.end; key += P::kTileN) {
      const int count = minimum<i64>(P::kTileN, keys.end - key);
      if constexpr (P::kHasBias) P::load_bias(p, batch, row, key, key + count, s.bias);
#pragma GCC unroll 1
      for (int k = 0; k < count; ++k) {
        s.scores[k] = 0;
        if (is_masked(k)) continue;
        Floats line[kVectorsQK] = {}, sums = {};
        P::load_k(p, batch, key + k, 0, P::kHeadDim, floats(line));
#pragma GCC unroll 16
        for (int v = 0; v < kVectorsQK; ++v) sums += line[v] * query[v];
        s.scores[k] = reduce_add(sums);
      }
      if constexpr (P::kHasScoreMod) P::load_modified(p, batch, row, key, key + count, s.scores);
      const f32 rescale = softmax.update_max(s.scores, s.bias, {0, count}, count);
      softmax.exponentiate(s.scores, count);
      for (Floats& result : o) result *= rescale;
#pragma GCC unroll 1
      for (int k = 0; k < count; ++k) {
        if (is_masked(k)) continue;
        Floats line[kVectorsV] = {};
        P::load_v(p, batch, key + k, 0, P::kHeadDimV, floats(line));
#pragma GCC unroll 16
        for (int v = 0; v < kVectorsV; ++v) o[v] += line[v] * s.scores[k];
      }
    }
    P::epilogue(p, batch, row, 0, P::kHeadDimV, floats(o), softmax.inverse_row_sum(),
                softmax.log_sum_exp());
  }
};

}  // namespace fly

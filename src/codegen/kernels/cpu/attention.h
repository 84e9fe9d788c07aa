// Attention for the CPU, with an online softmax over blocks of keys.
//
// A task takes a tile of one head's queries. It packs each block of K and V once, and passes `kMr`
// queries at a time through both GEMMs, so that their scores stay in L1.
#pragma once

#include "cpu/panel.h"
#include "cpu/softmax.h"

namespace fly {

template <class P>
concept TiledAttentionProblem = AttentionProblem<P> && requires {
  P::rows_per_task(typename P::Params());
  P::kTileM;       // The most of those.
  P::kMr;          // The rows of the microkernel's register tile.
  P::kNrVectorsK;  // Its width in Q K^T, in vectors.
  P::kNrVectorsV;  // Its width in P V.
};

template <TiledAttentionProblem P>
class Attention {
  using Params = typename P::Params;
  using Packed = typename P::Packed;
  using Panel = Panels<P>;
  using Word = typename Panel::Word;

  static constexpr int kLanes = Panel::kLanes, kPerWord = Panel::kPerWord, kMr = P::kMr;
  static constexpr int kNrK = P::kNrVectorsK * kLanes, kNrV = P::kNrVectorsV * kLanes;
  static constexpr int kPanelsV = ceil_div(P::kHeadDimV, kNrV);
  static constexpr int kWords = ceil_div(P::kHeadDim, kPerWord);
  static constexpr int kPaddedWords = ceil_div(kWords, kLanes) * kLanes;
  static constexpr int kPitchQK = (kPaddedWords + (P::kUsesTiles ? kLanes : 1)) * kPerWord;
  /// Padded, so that rows fall into different cache sets.
  static constexpr int kPitchS = P::kTileN + kLanes;

 public:
  struct Scratch {
    alignas(64) Word k[P::kTileN / kNrK][kPaddedWords][kNrK];
    alignas(64) Word v[kPanelsV][P::kTileN / kPerWord][kNrV];
    alignas(64) f32 o[P::kTileM][kPanelsV * kNrV];
    alignas(64) f32 scores[kMr][kPitchS];
    alignas(64) f32 bias[kPitchS];
    alignas(64) Packed q[P::kTileM][kPitchQK], lines[kLanes][kPitchQK];
    OnlineSoftmax<P> softmax[P::kTileM];
  };

  static void run(const Params& p, i64 task, Scratch& s) {
    const TileScope<P::kUsesTiles> tile_registers;
    const i64 tiles = ceil_div<i64>(P::queries(p), P::rows_per_task(p)), batch = task / tiles;
    const i64 row = task % tiles * P::rows_per_task(p);
    const int rows = minimum(P::rows_per_task(p), P::queries(p) - row);
#pragma GCC unroll 1
    for (int r = 0; r < ceil_div(rows, kMr) * kMr; ++r) {
      P::load_q(p, batch, row + minimum(r, rows - 1), 0, P::kHeadDim, s.q[r]);
      Panel::pad(s.q[r], P::kHeadDim);
      s.softmax[r] = {};
    }
    __builtin_memset(s.o, 0, ceil_div(rows, kMr) * kMr * sizeof s.o[0]);

    const KeyRange keys = keys_seen<P>(p, batch, row, row + rows - 1, 0, P::keys(p));
#pragma GCC unroll 1
    for (i64 key = keys.begin; key < keys.end; key += P::kTileN) {
      const int count = minimum<i64>(P::kTileN, keys.end - key);
      pack_kv(p, s, batch, key, count);
#pragma GCC unroll 1
      for (int r = 0; r < rows; r += kMr) {
        const int present = minimum(kMr, rows - r);
        const KeyRange seen = keys_seen<P>(p, batch, row + r, row + r + present - 1, key, count);
        if (seen.begin < seen.end) attend(p, s, batch, row, r, present, key, seen.end);
      }
    }
#pragma GCC unroll 1
    for (int r = 0; r < rows; ++r)
      P::epilogue(p, batch, row + r, 0, P::kHeadDimV, s.o[r], s.softmax[r].inverse_row_sum(),
                  s.softmax[r].log_sum_exp());
  }

 private:
  static void pack_kv(const Params& p, Scratch& s, i64 batch, i64 key, int count) {
    PanelPrefetcher no_prefetch;
#pragma GCC unroll 1
    for (int first = 0; first < count; first += kNrK) {
      const auto line_of = [&](int k, int lane) {
        P::load_k(p, batch, key + first + k, 0, P::kHeadDim, s.lines[lane]);
        Panel::pad(s.lines[lane], P::kHeadDim);
        return s.lines[lane];
      };
      Panel::template pack_k_major<kNrK>(s.k[first / kNrK][0], count - first, kWords, line_of,
                                         no_prefetch);
    }
#pragma GCC unroll 1
    for (int column = 0; column < P::kHeadDimV; column += kNrV) {
      const int end =
          column + (kPanelsV == 1 ? P::kHeadDimV : tile_extent(P::kHeadDimV, column, kNrV));
      Panel::template pack_n_major<kNrV>(s.v[column / kNrV][0], count, [&](int k, Packed* line) {
        P::load_v(p, batch, key + k, column, end, line);
      });
    }
  }

  /// QK, softmax and PV for the `kMr` queries from `first` on, of which `present` exist, and
  /// `count` keys.
  static void attend(const Params& p, Scratch& s, i64 batch, i64 row, int first, int present,
                     i64 key, int count) {
    constexpr f32 kZeros[kMr] = {};
    PanelPrefetcher no_prefetch;
#pragma GCC unroll 1
    for (int k = 0; k < count; k += kNrK) {
      const auto microkernel = count - k > kLanes
                                   ? Panel::template microkernel<kMr, P::kNrVectorsK, kNrK, kPitchS>
                                   : Panel::template microkernel<kMr, 1, kNrK, kPitchS>;
      microkernel(s.q[first], kPitchQK, s.k[k / kNrK][0], kWords, &s.scores[0][k], kZeros,
                  no_prefetch);
    }
#pragma GCC unroll 1
    for (int r = 0; r < present; ++r) {
      const i64 query = row + first + r;
      if constexpr (P::kHasScoreMod)
        P::load_modified(p, batch, query, key, key + count, s.scores[r]);
      f32* const bias = P::needs_bias(p, batch, query) ? s.bias : nullptr;
      if constexpr (P::kHasBias) {
        if (bias != nullptr) P::load_bias(p, batch, query, key, key + count, bias);
      }
      const f32 rescale = s.softmax[first + r].update_max(
          s.scores[r], bias, keys_seen<P>(p, batch, query, query, key, count), count);
      if (rescale == 1) continue;
      for (f32& result : s.o[first + r]) result *= rescale;
    }
#pragma GCC unroll 1
    for (int r = 0; r < present; ++r) s.softmax[first + r].exponentiate(s.scores[r], count);
#pragma GCC unroll 1
    for (int panel = 0; panel < kPanelsV; ++panel) {
      Panel::template microkernel<kMr, P::kNrVectorsV, kNrV, kPanelsV * kNrV>(
          reinterpret_cast<const Packed*>(s.scores), kPitchS * kPerWord, s.v[panel][0],
          ceil_div(count, kPerWord), &s.o[first][panel * kNrV], nullptr, no_prefetch);
    }
  }
};

}  // namespace fly

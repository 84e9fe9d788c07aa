// Attention on the CPU, with an online softmax over blocks of keys.
//
// `P` gives the sizes, the tile, the scale, and these hooks:
//   queries, keys, values  write one line as `Packed` numbers
//   keys_at, values_at     say where an element lies
//   bias                   writes a query's bias for some keys
//   epilogue               takes a query's results
#pragma once

#include "cpu_panel.h"

namespace fly {

/// One query's softmax so far. Scores come in whole runs, filled up with minus infinity.
template <class P>
struct Softmax {
  using Floats = Vector<f32, P::kVectorBytes>;
  static constexpr int kLanes = P::kVectorBytes / 4, kRun = 2 * kLanes;

  f32 peak = -infinity(), total = 0;

  /// Turns scores into weights. Returns what the results so far must be multiplied by.
  FLY_INLINE f32 add(f32* scores, int count) {
    const int runs = ceil_div(count, kRun);
    store(scores + count, -infinity() - Floats{});
    store(scores + count + kLanes, -infinity() - Floats{});
    // A NaN is passed over here, and spreads through the total.
    const auto larger = [](Floats a, Floats b) { return b > a ? b : a; };
    Floats peaks = peak - Floats{}, sums = {};
#pragma GCC unroll 1
    for (const f32* run = scores; run < scores + runs * kRun; run += kRun)
      peaks = larger(larger(peaks, load<Floats>(run)), load<Floats>(run + kLanes));
    const f32 before = peak;
    peak = fold(peaks, larger);
    const f32 level = peak == -infinity() ? 0 : peak;
#pragma GCC unroll 1
    for (f32* run = scores; run < scores + runs * kRun; run += kRun) {
      FLY_LANES
      for (int k = 0; k < kRun; ++k) run[k] = exp_of_negative(run[k] - level);
      sums += load<Floats>(run) + load<Floats>(run + kLanes);
    }
    const f32 fading = exp_of_negative(before - level);
    total = total * fading + sum_of(sums);
    return fading;
  }

  /// A query that sees no key gives zeros.
  FLY_INLINE f32 share() const { return total == 0 ? 0 : 1 / total; }
};

/// A task takes a tile of one head's queries. It packs each block of keys and values once, and
/// passes a few queries at a time through both products, so their scores stay in the first cache.
template <class P>
class Attention {
  using Params = typename P::Params;
  using Packed = typename P::Packed;
  using Kit = Panels<P>;
  using Word = typename Kit::Word;
  using Floats = typename Kit::Sums;

  static constexpr int kLanes = Kit::kLanes, kPerWord = Kit::kPerWord, kRows = P::kBlockRows;
  static constexpr int kKeyPanel = P::kKeyVectors * kLanes, kValuePanel = P::kValueVectors * kLanes;
  static constexpr int kValuePanels = ceil_div(P::kWidth, kValuePanel);
  static constexpr int kWords = ceil_div(P::kDepth, kPerWord);
  static constexpr int kPaddedWords = ceil_div(kWords, kLanes) * kLanes;
  static constexpr int kLine = (kPaddedWords + 1) * kPerWord;
  static constexpr int kScores = P::kTileKeys + Softmax<P>::kRun;

 public:
  struct Scratch {
    alignas(64) Word keys[P::kTileKeys / kKeyPanel][kPaddedWords][kKeyPanel];
    alignas(64) Word values[kValuePanels][P::kTileKeys / kPerWord][kValuePanel];
    alignas(64) f32 results[P::kTileRows][kValuePanels * kValuePanel];
    alignas(64) f32 scores[kRows][kScores];
    alignas(64) f32 bias[kScores];
    Packed queries[P::kTileRows][kLine], lines[kLanes][kLine];
    Softmax<P> softmax[P::kTileRows];
  };

  static void run(const Params& p, i64 task, Scratch& s) {
    const i64 tiles = ceil_div<i64>(P::rows(p), P::kTileRows), batch = task / tiles;
    const i64 row = task % tiles * P::kTileRows;
    const int rows = part_of(P::rows(p), row, P::kTileRows);
#pragma GCC unroll 1
    for (int r = 0; r < ceil_div(rows, kRows) * kRows; ++r) {
      P::queries(p, batch, row + minimum(r, rows - 1), 0, P::kDepth, s.queries[r]);
      Kit::pad(s.queries[r], P::kDepth);
      s.softmax[r] = {};
    }
    __builtin_memset(s.results, 0, ceil_div(rows, kRows) * kRows * sizeof s.results[0]);

    const i64 keys = seen_by(row + rows - 1, 0, P::key_count(p));
#pragma GCC unroll 1
    for (i64 key = 0; key < keys; key += P::kTileKeys) {
      const int count = minimum<i64>(P::kTileKeys, keys - key);
      pack(p, s, batch, key, count);
#pragma GCC unroll 1
      for (int r = 0; r < rows; r += kRows) {
        const int present = minimum(kRows, rows - r);
        const int seen = seen_by(row + r + present - 1, key, count);
        if (seen > 0) attend(p, s, batch, row, r, present, key, seen);
      }
    }
#pragma GCC unroll 1
    for (int r = 0; r < rows; ++r)
      P::epilogue(p, batch, row + r, 0, P::kWidth, s.results[r], s.softmax[r].share());
  }

 private:
  /// How many of the `count` keys from `key` on a query sees.
  static FLY_INLINE i64 seen_by(i64 query, i64 key, i64 count) {
    return P::kCausal ? minimum(maximum<i64>(query + 1 - key, 0), count) : count;
  }

  static void pack(const Params& p, Scratch& s, i64 batch, i64 key, int count) {
#pragma GCC unroll 1
    for (int first = 0; first < count; first += kKeyPanel) {
      const auto line_of = [&](int k, int lane) {
        P::keys(p, batch, key + first + k, 0, P::kDepth, s.lines[lane]);
        Kit::pad(s.lines[lane], P::kDepth);
        return s.lines[lane];
      };
      Kit::template pack_columns<kKeyPanel>(s.keys[first / kKeyPanel][0], count - first, kWords,
                                            line_of);
    }
#pragma GCC unroll 1
    for (int column = 0; column < P::kWidth; column += kValuePanel) {
      const int end =
          column + (kValuePanels == 1 ? P::kWidth : part_of(P::kWidth, column, kValuePanel));
      Kit::template pack_depths<kValuePanel>(
          s.values[column / kValuePanel][0], count,
          [&](int k, Packed* line) { P::values(p, batch, key + k, column, end, line); });
    }
  }

  /// One block of queries, of which `present` are real, with `count` keys.
  static void attend(const Params& p, Scratch& s, i64 batch, i64 row, int first, int present,
                     i64 key, int count) {
    constexpr f32 kZeros[kRows] = {};
    Ahead nothing;
#pragma GCC unroll 1
    for (int k = 0; k < count; k += kKeyPanel) {
      const auto product = count - k > kLanes
                               ? Kit::template multiply<kRows, P::kKeyVectors, kKeyPanel, kScores>
                               : Kit::template multiply<kRows, 1, kKeyPanel, kScores>;
      product(s.queries[first], kLine, s.keys[k / kKeyPanel][0], kWords, &s.scores[0][k], kZeros,
              nothing);
    }
#pragma GCC unroll 1
    for (int r = 0; r < present; ++r) {
      f32* scores = s.scores[r];
      if constexpr (P::kHasBias) P::bias(p, batch, row + first + r, key, key + count, s.bias);
#pragma GCC unroll 1
      for (int k = 0; k < count; k += kLanes) {
        const Floats scaled = load<Floats>(scores + k) * P::scale();
        store(scores + k, P::kHasBias ? scaled + load<Floats>(s.bias + k) : scaled);
      }
      for (int k = seen_by(row + first + r, key, count); k < count; ++k) scores[k] = -infinity();
      const f32 fading = s.softmax[first + r].add(scores, count);
      if (key > 0) {
        for (f32& result : s.results[first + r]) result *= fading;
      }
      if constexpr (kSame<Packed, bf16>) narrow_in_place(scores, count);
    }
#pragma GCC unroll 1
    for (int panel = 0; panel < kValuePanels; ++panel) {
      Kit::template multiply<kRows, P::kValueVectors, kValuePanel, kValuePanels * kValuePanel>(
          reinterpret_cast<const Packed*>(s.scores), kScores * kPerWord, s.values[panel][0],
          ceil_div(count, kPerWord), &s.results[first][panel * kValuePanel], nullptr, nothing);
    }
  }

  static FLY_INLINE void narrow_in_place(f32* weights, int count) {
#pragma GCC unroll 1
    for (int k = 0; k < count; k += 2 * kLanes) {
      Floats pairs;
      asm("vcvtne2ps2bf16 %1, %2, %0"
          : "=v"(pairs)
          : "v"(load<Floats>(weights + k)), "v"(load<Floats>(weights + k + kLanes)));
      store(weights + k / 2, pairs);
    }
  }
};

/// For so few queries that packing would not pay. A task is one query, which streams the keys and
/// values that its mask lets it see.
template <class P>
class Decoding {
  using Floats = typename Softmax<P>::Floats;

  static constexpr int kLanes = Softmax<P>::kLanes;
  static constexpr int kDepthVectors = ceil_div(P::kDepth, kLanes),
                       kWidthVectors = ceil_div(P::kWidth, kLanes);
  static constexpr int kKeysAhead = 16;

  template <class T>
  static FLY_INLINE void fetch(const T* line, int count) {
    for (int i = 0; line != nullptr && i < count; i += 64 / sizeof(T)) __builtin_prefetch(line + i);
  }

 public:
  struct Scratch {
    alignas(64) f32 scores[P::kTileKeys + Softmax<P>::kRun];
    f32 bias[P::kTileKeys];
  };

  static void run(const typename P::Params& p, i64 task, Scratch& s) {
    const i64 batch = task / P::rows(p), row = task % P::rows(p);
    const i64 keys = P::kCausal ? minimum<i64>(row + 1, P::key_count(p)) : P::key_count(p);
    const auto floats = [](Floats* vectors) { return reinterpret_cast<f32*>(vectors); };
    const auto is_masked = [&](int k) { return P::kHasBias && s.bias[k] == -infinity(); };
    Floats query[kDepthVectors] = {}, results[kWidthVectors] = {};
    P::queries(p, batch, row, 0, P::kDepth, floats(query));
    Softmax<P> softmax;
#pragma GCC unroll 1
    for (i64 key = 0; key < keys; key += P::kTileKeys) {
      const int count = minimum<i64>(P::kTileKeys, keys - key);
      if constexpr (P::kHasBias) P::bias(p, batch, row, key, key + count, s.bias);
#pragma GCC unroll 1
      for (int k = 0; k < count; ++k) {
        s.scores[k] = -infinity();
        if (is_masked(k)) continue;
        Floats line[kDepthVectors] = {}, sums = {};
        fetch(P::keys_at(p, batch, key + k + kKeysAhead, 0), P::kDepth);
        P::keys(p, batch, key + k, 0, P::kDepth, floats(line));
#pragma GCC unroll 16
        for (int v = 0; v < kDepthVectors; ++v) sums += line[v] * query[v];
        s.scores[k] = sum_of(sums) * P::scale() + (P::kHasBias ? s.bias[k] : 0);
      }
      const f32 fading = softmax.add(s.scores, count);
      for (Floats& result : results) result *= fading;
#pragma GCC unroll 1
      for (int k = 0; k < count; ++k) {
        if (is_masked(k)) continue;
        Floats line[kWidthVectors] = {};
        fetch(P::values_at(p, batch, key + k + kKeysAhead, 0), P::kWidth);
        P::values(p, batch, key + k, 0, P::kWidth, floats(line));
#pragma GCC unroll 16
        for (int v = 0; v < kWidthVectors; ++v) results[v] += line[v] * s.scores[k];
      }
    }
    P::epilogue(p, batch, row, 0, P::kWidth, floats(results), softmax.share());
  }
};

}  // namespace fly

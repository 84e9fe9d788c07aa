// Attention on the CPU, with an online softmax over blocks of keys.
//
// `P` gives the sizes, the tile, the scale, and these hooks:
//   queries, keys, values  write one line as `Packed` numbers
//   bias                   writes a query's bias for some keys
//   epilogue               takes a query's results
#pragma once

#include "cpu/panel.h"

namespace fly {

/// One query's softmax so far. It takes a block of scores in two steps, so that those of several
/// queries can overlap. Blocks have room for a whole number of runs.
template <class P>
class Softmax {
 public:
  using Floats = Vector<f32, P::kVectorBytes>;
  static constexpr int kLanes = P::kVectorBytes / 4, kRun = 2 * kLanes;

  /// Scales the scores, adds their bias, and masks all but the first `seen`. Returns what the
  /// results so far must be multiplied by.
  FLY_INLINE f32 survey(f32* scores, const f32* bias, int seen, int count) {
    // A NaN is passed over here, and spreads through the total.
    const auto larger = [](Floats a, Floats b) { return b > a ? b : a; };
    Floats peaks = peak_ - Floats{};
    auto places = places_of(UpTo<kLanes>());
#pragma GCC unroll 1
    for (int k = 0; k < ceil_div(count, kRun) * kRun; k += kLanes, places += kLanes) {
      Floats score = load<Floats>(scores + k) * P::scale();
      if constexpr (P::kHasBias) score += load<Floats>(bias + k);
      score = places < seen ? score : -infinity() - Floats{};
      store(scores + k, score);
      peaks = larger(peaks, score);
    }
    const f32 before = peak_;
    peak_ = fold(peaks, larger);
    if (before == -infinity()) return 1;
    const Floats fading = exp_of(before - peak_ - Floats{});
    totals_ *= fading;
    return fading[0];
  }

  /// Replaces the scores by their weights, as `Packed` numbers.
  FLY_INLINE void weigh(f32* scores, int count) {
    const f32 level = peak_ == -infinity() ? 0 : peak_;
    Floats totals = totals_;
#pragma GCC unroll 1
    for (int k = 0; k < count; k += kRun) {
      const Floats low = exp_of(load<Floats>(scores + k) - level),
                   high = exp_of(load<Floats>(scores + k + kLanes) - level);
      totals += low + high;
      if constexpr (kIsCoarse) {
        Floats pairs;
        asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(low), "v"(high));
        store(scores + k / 2, pairs);
      } else {
        store(scores + k, low);
        store(scores + k + kLanes, high);
      }
    }
    totals_ = totals;
  }

  /// A query that sees no key gives zeros.
  FLY_INLINE f32 share() const {
    const f32 total = sum_of(totals_);
    return total == 0 ? 0 : 1 / total;
  }

 private:
  using Integers = Vector<i32, P::kVectorBytes>;
  static constexpr bool kIsCoarse = kSame<typename P::Packed, bf16>;

  template <int... I>
  static FLY_INLINE Integers places_of(Numbers<I...>) {
    return Integers{I...};
  }

  template <class... Rest>
  static FLY_INLINE Floats series(Floats x, f32 constant, Rest... rest) {
    Floats sum = constant - Floats{};
    if constexpr (sizeof...(rest) > 0 && P::kVectorBytes > 16) {
      asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(series(x, rest...)), "v"(x));
    } else if constexpr (sizeof...(rest) > 0) {
      sum += series(x, rest...) * x;
    }
    return sum;
  }

  /// For `x` up to 0, and as exact as the weights are kept. Results too small to be normal are 0.
  static FLY_INLINE Floats exp_of(Floats x) {
    constexpr f32 kRounder = 0x1.8p23F + 127;  // Adding it leaves an exponent in the low bits.
    const Floats power = x * 1.44269504F, bounded = power < -126.0F ? -127.0F - Floats{} : power;
    const Floats shifted = bounded + kRounder, rest = bounded - (shifted - kRounder);
    const Floats near_one = kIsCoarse ? series(rest, 1.0F, 0.69328293F, 0.242210984F, 0.0550089308F)
                                      : series(rest, 1.0F, 0.693146978F, 0.240222421F,
                                               0.0555073375F, 0.00967151305F, 0.00132647273F);
    return near_one * Floats(Integers(shifted) << 23);
  }

  Floats totals_ = {};
  f32 peak_ = -infinity();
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
  static constexpr int kScores = P::kTileKeys + kLanes;  // Spreads rows over the cache.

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
      const i64 query = row + first + r;
      if constexpr (P::kHasBias) P::bias(p, batch, query, key, key + count, s.bias);
      const f32 fading =
          s.softmax[first + r].survey(s.scores[r], s.bias, seen_by(query, key, count), count);
      if (fading == 1) continue;
      for (f32& result : s.results[first + r]) result *= fading;
    }
#pragma GCC unroll 1
    for (int r = 0; r < present; ++r) s.softmax[first + r].weigh(s.scores[r], count);
#pragma GCC unroll 1
    for (int panel = 0; panel < kValuePanels; ++panel) {
      Kit::template multiply<kRows, P::kValueVectors, kValuePanel, kValuePanels * kValuePanel>(
          reinterpret_cast<const Packed*>(s.scores), kScores * kPerWord, s.values[panel][0],
          ceil_div(count, kPerWord), &s.results[first][panel * kValuePanel], nullptr, nothing);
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

 public:
  struct Scratch {
    alignas(64) f32 scores[P::kTileKeys];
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
        s.scores[k] = 0;
        if (is_masked(k)) continue;
        Floats line[kDepthVectors] = {}, sums = {};
        P::keys(p, batch, key + k, 0, P::kDepth, floats(line));
#pragma GCC unroll 16
        for (int v = 0; v < kDepthVectors; ++v) sums += line[v] * query[v];
        s.scores[k] = sum_of(sums);
      }
      const f32 fading = softmax.survey(s.scores, s.bias, count, count);
      softmax.weigh(s.scores, count);
      for (Floats& result : results) result *= fading;
#pragma GCC unroll 1
      for (int k = 0; k < count; ++k) {
        if (is_masked(k)) continue;
        Floats line[kWidthVectors] = {};
        P::values(p, batch, key + k, 0, P::kWidth, floats(line));
#pragma GCC unroll 16
        for (int v = 0; v < kWidthVectors; ++v) results[v] += line[v] * s.scores[k];
      }
    }
    P::epilogue(p, batch, row, 0, P::kWidth, floats(results), softmax.share());
  }
};

}  // namespace fly

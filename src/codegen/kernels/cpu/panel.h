// Packed panels of a right operand, and the register block that multiplies by them.
//
// A panel is `Width` columns wide, and holds one word of each column after another.
#pragma once

#include "cpu/vector.h"

namespace fly {

/// Lines of memory that the next panel is made of. They are fetched a little at a time, while the
/// processor is busy with this one.
struct Ahead {
  const char* line = nullptr;
  i64 pitch = 0, bytes = 0;
  int lines = 0, per_step = 0;
  i64 offset = 0;

  FLY_INLINE void step() {
#pragma GCC unroll 1
    for (int i = 0; i < per_step && lines > 0; ++i) {
      __builtin_prefetch(line + offset, 0, 2);
      offset += 64;
      if (offset >= bytes) offset = 0, line += pitch, --lines;
    }
  }
};

template <class P>
class Panels : public Dot<P> {
  using Base = Dot<P>;

 public:
  using Base::kLanes, Base::kPerWord;
  using typename Base::Packed, typename Base::Sum, typename Base::Sums, typename Base::Word,
      typename Base::Words;

  /// The words between two of `Ahead`'s steps.
  static constexpr int kStepWords = P::kVectorBytes == 64 ? 8 : 32;

  /// For an operand that lies along the depth. `line_of(c, lane)` gives `words` words of a column,
  /// and can be read on to a whole vector.
  template <int Width, class LineOf>
  static FLY_INLINE void pack_columns(Word* panel, int columns, int words, LineOf line_of) {
#pragma GCC unroll 1
    for (int first = 0; first < Width; first += kLanes) {
      const Packed* lines[kLanes];
#pragma GCC unroll 1
      for (int c = 0; c < kLanes; ++c) lines[c] = line_of(minimum(first + c, columns - 1), c);
      transpose<Width>(lines, words, panel + first);
    }
  }

  /// For one that lies along the columns. `fill(k, line)` gives it at one depth.
  template <int Width, class Fill>
  static FLY_INLINE void pack_depths(Word* panel, int count, Fill fill) {
    using Bits = Choose<sizeof(Packed) == 1, u8, Choose<sizeof(Packed) == 2, u16, Word>>;
    alignas(64) Bits lines[kPerWord][Width] = {};
    for (int w = 0; w * kPerWord < count; ++w) {
#pragma GCC unroll 1
      for (int k = 0; k < kPerWord; ++k) {
        if (w * kPerWord + k < count) {
          fill(w * kPerWord + k, reinterpret_cast<Packed*>(lines[k]));
        } else {
          __builtin_memset(lines[k], 0, sizeof lines[k]);
        }
      }
      FLY_LANES
      for (int c = 0; c < Width; ++c) {
        Word word = Base::kShifted ? 0x80808080 : 0;
#pragma GCC unroll 4
        for (int k = 0; k < kPerWord; ++k) word ^= Word(lines[k][c]) << (k * 8 * sizeof(Packed));
        panel[w * Width + c] = word;
      }
    }
  }

  /// Adds `Rows` rows of `left` times the first `Vectors` vectors of a panel to `sums`, or, given
  /// `starts`, to those.
  template <int Rows, int Vectors, int Width, int SumsPitch>
  __attribute__((noinline)) static void multiply(const Packed* left, i64 pitch, const Word* panel,
                                                 int words, Sum* sums, const Sum* starts,
                                                 Ahead& ahead) {
    Sums block[Rows][Vectors];
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vectors; ++i) {
      const int r = i / Vectors, v = i % Vectors;
      block[r][v] = starts ? starts[r] - Sums{} : load<Sums>(sums + r * SumsPitch + v * kLanes);
    }
    for (int done = 0; done < words; done += kStepWords) {
      ahead.step();
      const Word* end = panel + minimum(kStepWords, words - done) * Width;
#pragma GCC unroll 1
      do {
        Words right[Vectors];
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) right[v] = load<Words>(panel + v * kLanes);
#pragma GCC unroll 32
        for (int i = 0; i < Rows * Vectors; ++i) {
          const int r = i / Vectors, v = i % Vectors;
          Base::add(block[r][v], right[v], load<Word>(left + r * pitch) - Words{});
        }
        left += kPerWord;
        panel += Width;
      } while (panel != end);
    }
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vectors; ++i)
      store(sums + i / Vectors * SumsPitch + i % Vectors * kLanes, block[i / Vectors][i % Vectors]);
  }

 private:
  /// Shuffles are cheap within 16 bytes, and of whole such blocks.
  static constexpr int kInBlock = 16 / sizeof(Word);

  /// Within each block, one half of `a`'s words in turn with `b`'s.
  template <int Half, int... I>
  static FLY_INLINE Words zip_words(Words a, Words b, Numbers<I...>) {
    return __builtin_shufflevector(
        a, b, (I / kInBlock * kInBlock + (Half * kInBlock + I % kInBlock) / 2 + I % 2 * kLanes)...);
  }

  /// The even or the odd blocks of `a`, and then those of `b`.
  template <int Parity, int... I>
  static FLY_INLINE Words unzip_blocks(Words a, Words b, Numbers<I...>) {
    return __builtin_shufflevector(a, b,
                                   ((I / kInBlock * 2 + Parity) * kInBlock + I % kInBlock)...);
  }

  template <int Width>
  __attribute__((noinline)) static void transpose(const Packed* const* lines, int words, Word* to) {
    constexpr int kBlocks = kLanes / kInBlock;
    constexpr UpTo<kLanes> kAll;
#pragma GCC unroll 1
    for (int w = 0; w < words; w += kLanes) {
      Words square[kLanes], next[kLanes];
#pragma GCC unroll 16
      for (int c = 0; c < kLanes; ++c) square[c] = load<Words>(lines[c] + w * kPerWord);
#pragma GCC unroll 2
      for (int round = 1; round < kInBlock; round *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; i += 2) {
          const int from = i / kInBlock * kInBlock + i % kInBlock / 2;
          next[i] = zip_words<0>(square[from], square[from + kInBlock / 2], kAll);
          next[i + 1] = zip_words<1>(square[from], square[from + kInBlock / 2], kAll);
        }
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = next[i];
      }
#pragma GCC unroll 2
      for (int round = 1; round < kBlocks; round *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < kLanes / 2; ++i) {
          const int from = i / kInBlock * 2 * kInBlock + i % kInBlock;
          next[i] = unzip_blocks<0>(square[from], square[from + kInBlock], kAll);
          next[i + kLanes / 2] = unzip_blocks<1>(square[from], square[from + kInBlock], kAll);
        }
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = next[i];
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to + (w + i) * Width, Base::shifted(square[i]));
    }
  }
};

}  // namespace fly

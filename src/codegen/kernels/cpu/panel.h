// Packed panels of B, and the microkernel that multiplies by them.
//
// A panel has `Nr` columns. It holds one word of each column, then the next word of each, and so
// on.
#pragma once

#include "cpu/amx.h"
#include "cpu/vector.h"

namespace fly {

/// Prefetches into L2 the lines that the next panel is packed from, a few cache lines in each step,
/// while this one is packed and multiplied. It takes the lines in turns, so that the hardware's
/// prefetcher follows all of them at once.
struct PanelPrefetcher {
  const char* first = nullptr;
  i64 pitch = 0, bytes = 0;  ///< `bytes` are what is left of each line.
  int lines = 0, per_step = 0;
  int line = 0;

  FLY_INLINE void step() {
#pragma GCC unroll 1
    for (int i = 0; i < per_step && bytes > 0; ++i) {
      prefetch_to_l2(first + line * pitch);
      if (++line == lines) line = 0, first += kCacheLineBytes, bytes -= kCacheLineBytes;
    }
  }
};

template <class P>
class Panels : public Dot<P> {
  using Base = Dot<P>;

 public:
  static constexpr int kLanes = Base::kLanes, kPerWord = Base::kPerWord;
  using typename Base::Packed, typename Base::Acc, typename Base::AccVector, typename Base::Word,
      typename Base::Words;

  /// The words between two of `PanelPrefetcher`'s steps.
  static constexpr int kStepWords = P::kUsesTiles ? kLanes : P::kVectorBytes == 64 ? 8 : 32;

  /// `line_of(column, lane)` gives `words` words of a column, which may be read on to the end of a
  /// vector. `lane` tells apart the lines that are in use together.
  template <int Nr, class LineOf>
  static FLY_INLINE void pack_k_major(Word* panel, int columns, int words, LineOf line_of,
                                      PanelPrefetcher& prefetcher) {
#pragma GCC unroll 1
    for (int first = 0; first < Nr; first += kLanes) {
      const Packed* lines[kLanes];
#pragma GCC unroll 1
      for (int c = 0; c < kLanes; ++c) lines[c] = line_of(minimum(first + c, columns - 1), c);
      transpose<Nr>(lines, words, panel + first, prefetcher);
    }
  }

  /// First within the blocks, and then the blocks themselves.
  static FLY_INLINE void transpose_square(Words (&square)[kLanes]) {
    constexpr Iota<kLanes> kAll;
    Words next[kLanes];
#pragma GCC unroll 2
    for (int round = 1; round < kPerBlock; round *= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < kLanes; i += 2) {
        const int from = i / kPerBlock * kPerBlock + i % kPerBlock / 2;
        next[i] = zip_words<0>(square[from], square[from + kPerBlock / 2], kAll);
        next[i + 1] = zip_words<1>(square[from], square[from + kPerBlock / 2], kAll);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = next[i];
    }
#pragma GCC unroll 2
    for (int round = 1; round < kLanes / kPerBlock; round *= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < kLanes / 2; ++i) {
        const int from = i / kPerBlock * 2 * kPerBlock + i % kPerBlock;
        next[i] = unzip_blocks<0>(square[from], square[from + kPerBlock], kAll);
        next[i + kLanes / 2] = unzip_blocks<1>(square[from], square[from + kPerBlock], kAll);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = next[i];
    }
  }

  /// `fill(k, line)` writes all columns at one k.
  template <int Nr, class Fill>
  static FLY_INLINE void pack_n_major(Word* panel, int count, Fill fill) {
    using Bits = Choose<sizeof(Packed) == 1, u8, Choose<sizeof(Packed) == 2, u16, Word>>;
    alignas(64) Bits lines[kPerWord][Nr] = {};
    for (int w = 0; w * kPerWord < count || w % Base::kPaddingWords != 0; ++w) {
#pragma GCC unroll 1
      for (int k = 0; k < kPerWord; ++k) {
        if (w * kPerWord + k < count) {
          fill(w * kPerWord + k, reinterpret_cast<Packed*>(lines[k]));
        } else {
          __builtin_memset(lines[k], 0, sizeof lines[k]);
        }
      }
      FLY_LANES
      for (int c = 0; c < Nr; ++c) {
        Word word = Base::kOffsetsB ? 0x80808080 : 0;
#pragma GCC unroll 4
        for (int k = 0; k < kPerWord; ++k) word ^= Word(lines[k][c]) << (k * 8 * sizeof(Packed));
        panel[w * Nr + c] = word;
      }
    }
  }

  /// c += a * panel, in a register tile of `Mr` rows by the first `Vectors` vectors of the panel.
  /// With `initial`, each row starts from its value there, and c is not read.
  template <int Mr, int Vectors, int Nr, int PitchC>
  __attribute__((noinline)) static void microkernel(const Packed* a, i64 pitch, const Word* panel,
                                                    int words, Acc* c, const Acc* initial,
                                                    PanelPrefetcher& prefetcher) {
    if constexpr (P::kUsesTiles) {
      static_assert(Vectors <= 2 && (Mr == kTileRows || Mr == 2 * kTileRows));
      by_tiles<Mr / kTileRows, Vectors, Nr, PitchC>(a, pitch, panel, words, c, !initial,
                                                    prefetcher);
    } else if constexpr (Base::kUsesInt8Matrices) {
      by_matrices<Mr, Vectors, Nr, PitchC>(a, pitch, panel, words, c, !initial, prefetcher);
    } else {
      by_dots<Mr, Vectors, Nr, PitchC>(a, pitch, panel, words, c, initial, prefetcher);
    }
  }

 private:
  /// Tile registers 0 to 3 hold C, 4 and 5 hold A, and 6 and 7 hold B.
  template <int Down, int Across, int Nr, int PitchC>
  static FLY_INLINE void by_tiles(const Packed* a, i64 pitch, const Word* panel, int words, Acc* c,
                                  bool accumulates, PanelPrefetcher& prefetcher) {
    constexpr int kPitchC = PitchC * sizeof(Acc), kPitchB = Nr * sizeof(Word);
    constexpr bool kRight = Across > 1, kLower = Down > 1;
    Acc* const lower = c + kTileRows * PitchC;
    start_tile<0>(c, kPitchC, accumulates);
    if constexpr (kRight) start_tile<1>(c + kLanes, kPitchC, accumulates);
    if constexpr (kLower) start_tile<2>(lower, kPitchC, accumulates);
    if constexpr (kLower && kRight) start_tile<3>(lower + kLanes, kPitchC, accumulates);
    // Tile loads wait for earlier stores, so the loop keeps all of its state in registers.
    PanelPrefetcher own = prefetcher;
#pragma GCC unroll 1
    for (int w = 0; w < words; w += kLanes, a += kLanes * kPerWord, panel += kLanes * Nr) {
      own.step();
      tile_stream<4>(a, pitch * sizeof(Packed));
      tile_load<6>(panel, kPitchB);
      tile_multiply<Packed, 0, 4, 6>();
      if constexpr (kRight) tile_load<7>(panel + kLanes, kPitchB), tile_multiply<Packed, 1, 4, 7>();
      if constexpr (kLower) {
        tile_stream<5>(a + kTileRows * pitch, pitch * sizeof(Packed));
        tile_multiply<Packed, 2, 5, 6>();
        if constexpr (kRight) tile_multiply<Packed, 3, 5, 7>();
      }
    }
    prefetcher = own;
    tile_store<0>(c, kPitchC);
    if constexpr (kRight) tile_store<1>(c + kLanes, kPitchC);
    if constexpr (kLower) tile_store<2>(lower, kPitchC);
    if constexpr (kLower && kRight) tile_store<3>(lower + kLanes, kPitchC);
  }

  template <int Tile>
  static FLY_INLINE void start_tile(const Acc* c, int pitch_bytes, bool accumulates) {
    accumulates ? tile_load<Tile>(c, pitch_bytes) : tile_zero<Tile>();
  }

  /// `smmla` multiplies two rows by two columns, over two words. So each accumulator holds two
  /// neighbours of a row, and the two below them. An odd last row is taken twice.
  template <int Mr, int Vectors, int Nr, int PitchC>
  static FLY_INLINE void by_matrices(const Packed* a, i64 pitch, const Word* panel, int words,
                                     Acc* c, bool accumulates, PanelPrefetcher& prefetcher) {
#ifdef __aarch64__
    using Pairs = Vector<u64, 16>;
    constexpr int kDown = ceil_div(Mr, 2), kAcross = 2 * Vectors;
    const auto row = [](int m, int which) { return minimum(2 * m + which, Mr - 1); };
    const auto place = [&](int i, int which) {
      return c + row(i / kAcross, which) * PitchC + i % kAcross * 2;
    };
    Pairs acc[kDown * kAcross] = {};
#pragma GCC unroll 32
    for (int i = 0; i < kDown * kAcross; ++i) {
      if (accumulates) acc[i] = Pairs{load<u64>(place(i, 0)), load<u64>(place(i, 1))};
    }
#pragma GCC unroll 1
    for (int w = 0; w < words; w += 2) {
      if (w % kStepWords == 0) prefetcher.step();
      Pairs rows[kDown];
#pragma GCC unroll 4
      for (int m = 0; m < kDown; ++m) {
        rows[m] = Pairs{load<u64>(a + row(m, 0) * pitch + w * kPerWord),
                        load<u64>(a + row(m, 1) * pitch + w * kPerWord)};
      }
#pragma GCC unroll 8
      for (int n = 0; n < kAcross; ++n) {
        const Words first = load<Words>(panel + w * Nr + n / 2 * kLanes),
                    second = load<Words>(panel + (w + 1) * Nr + n / 2 * kLanes);
        const Words columns = n % 2 == 0 ? zip_words<0>(first, second, Iota<kLanes>())
                                         : zip_words<1>(first, second, Iota<kLanes>());
#pragma GCC unroll 4
        for (int m = 0; m < kDown; ++m)
          asm("smmla %0.4s, %1.16b, %2.16b"
              : "+w"(acc[m * kAcross + n])
              : "w"(rows[m]), "w"(columns));
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kDown * kAcross; ++i)
      store(place(i, 0), acc[i][0]), store(place(i, 1), acc[i][1]);
#endif
  }

  template <int Mr, int Vectors, int Nr, int PitchC>
  static FLY_INLINE void by_dots(const Packed* a, i64 pitch, const Word* panel, int words, Acc* c,
                                 const Acc* initial, PanelPrefetcher& prefetcher) {
    AccVector acc[Mr][Vectors];
#pragma GCC unroll 32
    for (int i = 0; i < Mr * Vectors; ++i) {
      const int r = i / Vectors, v = i % Vectors;
      acc[r][v] = initial ? initial[r] - AccVector{} : load<AccVector>(c + r * PitchC + v * kLanes);
    }
    for (int done = 0; done < words; done += kStepWords) {
      prefetcher.step();
      const Word* end = panel + minimum(kStepWords, words - done) * Nr;
#pragma GCC unroll 1
      do {
        Words b[Vectors];
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) b[v] = load<Words>(panel + v * kLanes);
#pragma GCC unroll 32
        for (int i = 0; i < Mr * Vectors; ++i) {
          const int r = i / Vectors, v = i % Vectors;
          Base::accumulate(acc[r][v], b[v], load<Word>(a + r * pitch) - Words{});
        }
        a += kPerWord;
        panel += Nr;
      } while (panel != end);
    }
#pragma GCC unroll 32
    for (int i = 0; i < Mr * Vectors; ++i)
      store(c + i / Vectors * PitchC + i % Vectors * kLanes, acc[i / Vectors][i % Vectors]);
  }

  /// Shuffles are cheap within a block of 16 bytes, and between whole blocks.
  static constexpr int kPerBlock = 16 / sizeof(Word);

  /// Within each block, interleaves one half of `a`'s words with the same half of `b`'s.
  template <int Half, int... I>
  static FLY_INLINE Words zip_words(Words a, Words b, Sequence<I...>) {
    return __builtin_shufflevector(
        a, b,
        (I / kPerBlock * kPerBlock + (Half * kPerBlock + I % kPerBlock) / 2 + I % 2 * kLanes)...);
  }

  /// The even or the odd blocks of `a`, and then those of `b`.
  template <int Parity, int... I>
  static FLY_INLINE Words unzip_blocks(Words a, Words b, Sequence<I...>) {
    return __builtin_shufflevector(a, b,
                                   ((I / kPerBlock * 2 + Parity) * kPerBlock + I % kPerBlock)...);
  }

  template <int Nr>
  __attribute__((noinline)) static void transpose(const Packed* const* lines, int words, Word* to,
                                                  PanelPrefetcher& prefetcher) {
#pragma GCC unroll 1
    for (int w = 0; w < words; w += kLanes) {
      prefetcher.step();
      Words square[kLanes];
#pragma GCC unroll 16
      for (int c = 0; c < kLanes; ++c) square[c] = load<Words>(lines[c] + w * kPerWord);
      transpose_square(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to + (w + i) * Nr, Base::with_offset(square[i]));
    }
  }
};

}  // namespace fly

// A contraction on the CPU: register blocks over packed panels.
//
// A task makes one tile of the result. For each stretch of the depth it packs its rows of the left
// operand, and then one panel of the right at a time. Operands are packed in words: as many
// neighbours along the depth as one lane of the processor's dot product takes.
//
// `P` gives the sizes, the tile, and the hooks `left`, `right<Product>` and `epilogue`.
#pragma once

#include "cpu.h"

namespace fly {

template <class T, int Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes), aligned(4)));  // NOLINT(modernize-use-using)
};

template <int... I>
struct Numbers {};
template <int N, int... I>
struct UpTo : UpTo<N - 1, N - 1, I...> {};
template <int... I>
struct UpTo<0, I...> : Numbers<I...> {};

template <class P>
class Contraction {
  using Packed = typename P::Packed;
  using Sum = typename P::Sum;
  using Vector = typename VectorOf<Sum, P::kVectorBytes>::Type;
  using Word = Choose<sizeof(Sum) == 8, u64, u32>;
  using Words = typename VectorOf<Word, P::kVectorBytes>::Type;

  static constexpr int kLanes = P::kVectorBytes / sizeof(Sum),
                       kPerWord = sizeof(Sum) / sizeof(Packed);
  static constexpr int kRows = P::kBlockRows, kVectors = P::kBlockVectors,
                       kPanel = kVectors * kLanes;
  static constexpr int kWords = P::kTileDepth / kPerWord;
  static constexpr int kPitch = kWords + 16;  // Keeps rows out of each other's cache sets.
  // VNNI multiplies unsigned by signed bytes. So the right operand is packed 128 too high, and each
  // sum starts that much too low.
  static constexpr bool kShifted = kSame<Packed, i8>;

 public:
  struct Scratch {
    Sum sums[P::kProducts][P::kTileRows][P::kTileColumns];
    Word panel[kWords][kPanel];
    Word left[P::kTileRows][kPitch];
    Word lines[kLanes][kPitch];
    Sum starts[P::kTileRows];
  };

  static void run(const typename P::Params& p, i64 task, Scratch& s) {
    const i64 row_tiles = ceil_div<i64>(P::rows(p), P::kTileRows),
              column_tiles = ceil_div<i64>(P::columns(p), P::kTileColumns);
    const i64 batch = task / row_tiles / column_tiles;
    const i64 row = task % row_tiles * P::kTileRows,
              column = task / row_tiles % column_tiles * P::kTileColumns;
    const int rows = minimum<i64>(P::kTileRows, P::rows(p) - row),
              columns = minimum<i64>(P::kTileColumns, P::columns(p) - column);
    i64 depth = 0;
    do {
      const int count = minimum<i64>(P::kTileDepth, P::depth(p) - depth);
      pack_left(p, s, batch, row, rows, depth, count);
      multiply<0>(p, s, batch, rows, column, columns, depth, count);
      if constexpr (P::kProducts > 1) multiply<1>(p, s, batch, rows, column, columns, depth, count);
      depth += P::kTileDepth;
    } while (depth < P::depth(p));
    for (int r = 0; r < rows; ++r) {
      P::epilogue(p, batch, row + r, column, column + columns, s.sums[0][r],
                  s.sums[P::kProducts - 1][r]);
    }
  }

 private:
  static FLY_INLINE void add_products(Vector& sums, Words right, Word left) {
    const Words spread = left - Words{};
    if constexpr (kSame<Packed, i8>) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(spread));
    } else if constexpr (kSame<Packed, bf16>) {
      asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(right), "v"(spread));
    } else if constexpr (kSame<Packed, i16> && P::kVectorBytes == 64) {
      asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(spread));
    } else if constexpr (kSame<Packed, i16>) {
      Vector pairs;
      asm("vpmaddwd %2, %1, %0" : "=x"(pairs) : "x"(right), "x"(spread));
      sums = Vector(Words(sums) + Words(pairs));
    } else if constexpr (kSame<Packed, f32> && P::kVectorBytes > 16) {
      asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(right), "v"(spread));
    } else if constexpr (kIsFloat<Packed>) {
      sums += Vector(right) * Vector(spread);
    } else {
      sums = Vector(Words(sums) + right * spread);
    }
  }

  static FLY_INLINE Packed* elements(Word* words) { return reinterpret_cast<Packed*>(words); }

  static void pack_left(const typename P::Params& p, Scratch& s, i64 batch, i64 row, int rows,
                        i64 depth, int count) {
    const int words = ceil_div(count, kPerWord);
    for (int r = 0; r < ceil_div(rows, kRows) * kRows; ++r) {
      for (int w = r < rows ? count / kPerWord : 0; w < words; ++w) s.left[r][w] = 0;
      if (r < rows) P::left(p, batch, row + r, depth, depth + count, elements(s.left[r]));
      i32 total = 0;
      if constexpr (kShifted) {
        for (int k = 0; k < words * kPerWord; ++k) total += elements(s.left[r])[k];
      }
      s.starts[r] = Sum(-128 * total);
    }
  }

  template <int From, int... I>
  static FLY_INLINE Words interleave(Words a, Words b, Numbers<I...>) {
    return __builtin_shufflevector(a, b, (From + I / 2 + I % 2 * kLanes)...);
  }

  /// Interleaving the upper half of the rows with the lower, once for each bit of a lane's number.
  static FLY_INLINE void transpose(Words (&square)[kLanes]) {
#pragma GCC unroll 4
    for (int round = 1; round < kLanes; round *= 2) {
      Words next[kLanes];
#pragma GCC unroll 8
      for (int i = 0; i < kLanes / 2; ++i) {
        next[2 * i] = interleave<0>(square[i], square[i + kLanes / 2], UpTo<kLanes>());
        next[2 * i + 1] = interleave<kLanes / 2>(square[i], square[i + kLanes / 2], UpTo<kLanes>());
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = next[i];
    }
  }

  /// For a right operand that lies along the depth in memory.
  template <int Product>
  static void pack_by_columns(const typename P::Params& p, Scratch& s, i64 batch, i64 column,
                              int columns, i64 depth, int count) {
    const int words = ceil_div(count, kPerWord);
    for (int first = 0; first < kPanel; first += kLanes) {
      for (int c = 0; c < kLanes; ++c) {
        for (int w = first + c < columns ? count / kPerWord : 0; w < words; ++w) s.lines[c][w] = 0;
        if (first + c < columns)
          P::template right<Product>(p, batch, column + first + c, depth, depth + count,
                                     elements(s.lines[c]));
      }
      for (int w = 0; w < words; w += kLanes) {
        Words square[kLanes];
#pragma GCC unroll 16
        for (int c = 0; c < kLanes; ++c)
          square[c] = *reinterpret_cast<const Words*>(&s.lines[c][w]);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          *reinterpret_cast<Words*>(&s.panel[w + i][first]) =
              kShifted ? square[i] ^ 0x80808080 : square[i];
      }
    }
  }

  /// For one that lies along the columns.
  template <int Product>
  static void pack_by_depth(const typename P::Params& p, Scratch& s, i64 batch, i64 column,
                            int columns, i64 depth, int count) {
    for (int w = 0; w * kPerWord < count; ++w) {
      Packed lines[kPerWord][kPanel] = {};
      for (int k = 0; k < minimum(kPerWord, count - w * kPerWord); ++k) {
        P::template right<Product>(p, batch, depth + w * kPerWord + k, column, column + columns,
                                   lines[k]);
      }
      using Bits = Choose<sizeof(Packed) == 1, u8, Choose<sizeof(Packed) == 2, u16, Word>>;
      for (int c = 0; c < kPanel; ++c) {
        Word word = 0;
        for (int k = 0; k < kPerWord; ++k)
          word |= Word(reinterpret_cast<const Bits*>(lines[k])[c]) << (k * 8 * sizeof(Packed));
        s.panel[w][c] = kShifted ? word ^ 0x80808080 : word;
      }
    }
  }

  /// One register block. It continues from the sums of earlier stretches, if there are any.
  __attribute__((noinline)) static void multiply_block(const Scratch& s, int row, int words,
                                                       Sum* sums, bool continues) {
    Vector block[kRows][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      block[r][v] =
          (continues ? reinterpret_cast<const Vector*>(sums + r * P::kTileColumns)[v] : Vector{}) +
          s.starts[row + r];
    }
    for (int w = 0; w < words; ++w) {
      Words right[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) right[v] = reinterpret_cast<const Words*>(s.panel[w])[v];
#pragma GCC unroll 32
      for (int i = 0; i < kRows * kVectors; ++i)
        add_products(block[i / kVectors][i % kVectors], right[i % kVectors],
                     s.left[row + i / kVectors][w]);
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      reinterpret_cast<Vector*>(sums + i / kVectors * P::kTileColumns)[i % kVectors] =
          block[i / kVectors][i % kVectors];
    }
  }

  template <int Product>
  static void multiply(const typename P::Params& p, Scratch& s, i64 batch, int rows, i64 column,
                       int columns, i64 depth, int count) {
    for (int c = 0; c < columns; c += kPanel) {
      if constexpr (P::kRightLiesAlongDepth) {
        pack_by_columns<Product>(p, s, batch, column + c, minimum(kPanel, columns - c), depth,
                                 count);
      } else {
        pack_by_depth<Product>(p, s, batch, column + c, minimum(kPanel, columns - c), depth, count);
      }
      for (int r = 0; r < rows; r += kRows)
        multiply_block(s, r, ceil_div(count, kPerWord), &s.sums[Product][r][c], depth > 0);
    }
  }
};

}  // namespace fly

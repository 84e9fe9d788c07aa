// A contraction on the CPU: register blocks over packed panels.
//
// A task makes one tile of the result. For each stretch of the depth it packs one panel of the
// right operand at a time, and passes all its rows of the left over that. Packing costs about as
// much as five more rows, so weights are read where they lie and need no second copy.
//
// `P` gives the sizes, the tile, and these hooks:
//   left, right        write a line of an operand as `Packed` numbers
//   left_at, right_at  say where an element lies. Operands that are `InPlace` are read from there.
//   epilogue           takes a row of sums
#pragma once

#include "cpu/panel.h"

namespace fly {

template <class P>
class Contraction {
  using Params = typename P::Params;
  using Packed = typename P::Packed;
  using Sum = typename P::Sum;
  using Kit = Panels<P>;
  using Word = typename Kit::Word;

  static constexpr int kPerWord = Kit::kPerWord, kPanel = P::kBlockVectors * Kit::kLanes;
  static constexpr int kPitch =
      P::kTileDepth + 64 / sizeof(Packed);  // Spreads rows over the cache.

  /// Where a panel starts.
  struct Place {
    int product;
    i64 column, depth;
  };

 public:
  struct Scratch {
    i64 held;  ///< One more than the number of the tile of rows that this thread had last.
    alignas(64) Sum sums[P::kProducts][P::kTileRows][P::kTileColumns];
    alignas(64) Word panel[P::kTileDepth / kPerWord][kPanel];
    alignas(64) Packed left[P::kStretches][P::kLeftInPlace ? 1 : P::kTileRows][kPitch];
    alignas(64) Packed lines[Kit::kLanes][kPitch];
    Sum starts[P::kTileRows];
  };

  static void run(const Params& p, i64 task, Scratch& s) {
    const i64 row_tiles = ceil_div<i64>(P::rows(p), P::kTileRows),
              column_tiles = ceil_div<i64>(P::columns(p), P::kTileColumns);
    const i64 band = task / column_tiles, batch = band / row_tiles;
    const i64 row = band % row_tiles * P::kTileRows, column = task % column_tiles * P::kTileColumns;
    const int rows = part_of(P::rows(p), row, P::kTileRows),
              columns = part_of(P::columns(p), column, P::kTileColumns);
    const bool is_new = s.held != band + 1;
    if (is_new) find_starts(p, s, batch, row, rows);
    s.held = band + 1;

    Place at = {0, column, 0};
    while (at.column < column + columns) {
      const int count = part_of(P::depth(p), at.depth, P::kTileDepth);
      if (!P::kLeftInPlace && (is_new || !keeps_left(p)) && at.product == 0 &&
          at.column == column) {
#pragma GCC unroll 1
        for (int r = 0; r < rows; ++r)
          pack_left(p, batch, row + r, at.depth, count, s.left[stretch_of(p, at.depth)][r]);
      }
      pack_right(p, s, batch, at, count);
      const Place next = after(p, at, column, columns);
      Ahead ahead = lines_of(p, batch, next, ceil_div(rows, P::kBlockRows) * count);
      multiply(p, s, batch, row, rows, at.depth, count, &s.sums[at.product][0][at.column - column],
               ahead);
      at = next;
    }
#pragma GCC unroll 1
    for (int r = 0; r < rows; ++r) {
      P::epilogue(p, batch, row + r, column, column + columns, s.sums[0][r],
                  s.sums[P::kProducts - 1][r]);
    }
  }

 private:
  /// Whether all of the packed left operand fits, so that it serves the next tile too.
  static FLY_INLINE bool keeps_left(const Params& p) {
    return P::depth(p) <= P::kStretches * P::kTileDepth;
  }
  static FLY_INLINE i64 stretch_of(const Params& p, i64 depth) {
    return keeps_left(p) ? depth / P::kTileDepth : 0;
  }

  /// The panels of a tile in order, and then the first of the next tile.
  static FLY_INLINE Place after(const Params& p, Place at, i64 column, int columns) {
    if (at.column + kPanel < column + columns) return {at.product, at.column + kPanel, at.depth};
    if (at.product + 1 < P::kProducts) return {at.product + 1, column, at.depth};
    if (at.depth + P::kTileDepth < P::depth(p)) return {0, column, at.depth + P::kTileDepth};
    return {0, column + P::kTileColumns, 0};
  }

  __attribute__((noinline)) static void pack_left(const Params& p, i64 batch, i64 row, i64 depth,
                                                  int count, Packed* to) {
    if constexpr (!P::kLeftInPlace) P::left(p, batch, row, depth, depth + count, to);
    Kit::pad(to, count);
  }

  static void find_starts(const Params& p, Scratch& s, i64 batch, i64 row, int rows) {
    __builtin_memset(s.starts, 0, sizeof s.starts);
    if constexpr (Kit::kShifted) {
      for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 1
        for (i64 depth = 0; depth < P::depth(p); depth += P::kTileDepth) {
          const int count = part_of(P::depth(p), depth, P::kTileDepth);
          if (!P::kLeftInPlace)
            pack_left(p, batch, row + r, depth, count, s.left[stretch_of(p, depth)][0]);
          s.starts[r] -= Kit::excess(left_of(p, s, batch, row + r, depth), count);
        }
      }
    }
  }

  static FLY_INLINE const Packed* left_of(const Params& p, Scratch& s, i64 batch, i64 row,
                                          i64 depth) {
    if constexpr (P::kLeftInPlace) return P::left_at(p, batch, row, depth);
    return s.left[stretch_of(p, depth)][0];
  }

  static FLY_INLINE void pack_right(const Params& p, Scratch& s, i64 batch, Place at, int count) {
    const int columns = part_of(P::columns(p), at.column, kPanel);
    if constexpr (P::kRightLiesAlongDepth) {
      const auto line_of = [&](int c, int lane) -> const Packed* {
        if constexpr (P::kRightInPlace) {
          return static_cast<const Packed*>(
              P::right_at(p, at.product, batch, at.column + c, at.depth));
        } else {
          P::right(p, at.product, batch, at.column + c, at.depth, at.depth + count, s.lines[lane]);
          Kit::pad(s.lines[lane], count);
          return s.lines[lane];
        }
      };
      Kit::template pack_columns<kPanel>(s.panel[0], columns, ceil_div(count, kPerWord), line_of);
    } else {
      Kit::template pack_depths<kPanel>(s.panel[0], count, [&](int k, Packed* line) {
        P::right(p, at.product, batch, at.depth + k, at.column, at.column + columns, line);
      });
    }
  }

  /// The memory behind a panel, to be fetched while register blocks cover a depth of `work`.
  static FLY_INLINE Ahead lines_of(const Params& p, i64 batch, Place at, int work) {
    if (at.column >= P::columns(p) || work == 0) return {};
    const int columns = part_of(P::columns(p), at.column, kPanel),
              count = part_of(P::depth(p), at.depth, P::kTileDepth);
    const auto address = [&](int line, int element) {
      const int c = P::kRightLiesAlongDepth ? line : element,
                k = P::kRightLiesAlongDepth ? element : line;
      return static_cast<const char*>(
          P::right_at(p, at.product, batch, at.column + c, at.depth + k));
    };
    const int lines = P::kRightLiesAlongDepth ? columns : count,
              length = P::kRightLiesAlongDepth ? count : columns;
    const char* first = address(0, 0);
    const i64 bytes = address(0, length - 1) - first + 1 + u64(first) % 64;
    if (first == nullptr || bytes <= 0 || bytes > length * 8 + 64) return {};
    const int steps = ceil_div(work, Kit::kStepWords * kPerWord);
    return {first, address(1, 0) - first, bytes, lines,
            ceil_div(lines * int(ceil_div<i64>(bytes, 64)), steps)};
  }

  static FLY_INLINE void multiply(const Params& p, Scratch& s, i64 batch, i64 row, int rows,
                                  i64 depth, int count, Sum* sums, Ahead& ahead) {
    const Packed* left = left_of(p, s, batch, row, depth);
    const i64 pitch = P::kLeftInPlace ? left_of(p, s, batch, row + 1, depth) - left : kPitch;
    int r = 0;
    const auto blocks_of = [&]<int Rows>() {
#pragma GCC unroll 1
      for (; r + Rows <= rows; r += Rows) {
        Kit::template multiply<Rows, P::kBlockVectors, kPanel, P::kTileColumns>(
            left + r * pitch, pitch, s.panel[0], ceil_div(count, kPerWord),
            sums + r * P::kTileColumns, depth == 0 ? s.starts + r : nullptr, ahead);
      }
    };
    blocks_of.template operator()<P::kBlockRows>();
    if constexpr (P::kLastRows > 0) blocks_of.template operator()<P::kLastRows>();
  }
};

}  // namespace fly

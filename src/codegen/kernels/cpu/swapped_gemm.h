// A GEMM for AMX with its operands swapped: C^T = B A^T.
//
// K-major weights are then the tile instruction's left operand, which it loads as they lie in
// memory. Only A is packed into panels, once for all of a thread's tasks in the same rows.
#pragma once

#include "cpu/gemm.h"
#include "cpu/panel.h"

namespace fly {

template <class P>
concept SwappedGemmProblem =
    GemmProblem<P> && LoadsA<P> && P::kUsesTiles && P::kBInPlace && requires {
      P::kK;      // Static, and in whole tile rows. N is a multiple of 32.
      P::kTileM;  // The rows of a task, a multiple of 32. That of a grouped GEMM takes all of its
                  // group.
    };

template <SwappedGemmProblem P>
class SwappedGemm {
  using Params = typename P::Params;
  using Packed = typename P::Packed;
  using Acc = typename P::Acc;
  using Panel = Panels<P>;
  using Word = typename Panel::Word;
  using Words = typename Panel::Words;

  static constexpr int kLanes = Panel::kLanes, kSide = 2 * kTileRows;
  static constexpr int kWords = P::kK / Panel::kPerWord;

 public:
  struct Scratch {
    i64 held_rows;  ///< Where the rows of A that are packed begin, plus 1, or 0.
    alignas(64) Word panels[P::kTileM / kSide][kWords][kSide];
    alignas(64) Packed lines[kLanes][P::kK + kCacheLineBytes / sizeof(Packed)];
    alignas(64) Acc transposed[kSide][kSide];
    alignas(64) Acc c[P::kGemms][P::kTileM][P::kTileN];
  };

  static void run(const Params& p, i64 task, Scratch& s) {
    const TileScope<true> tile_registers;
    const i64 tiles_n = ceil_div<i64>(P::n(p), P::kTileN),
              tiles_m = P::kIsGrouped ? 1 : ceil_div<i64>(P::m(p), P::kTileM);
    const i64 batch = task / tiles_n / tiles_m, column = task % tiles_n * P::kTileN;
    const int columns = tile_extent(P::n(p), column, P::kTileN);
    const RowRange rows = rows_of<P>(p, batch);
    if constexpr (P::kIsGrouped) {
      if (!rows.has_b) return write_zeros<P>(p, rows, column, column + columns);
    }
#pragma GCC unroll 1
    for (i64 row = rows.begin + task / tiles_n % tiles_m * P::kTileM; row < rows.end;
         row += P::kTileM) {
      run_tile(p, s, batch, row, minimum<i64>(P::kTileM, rows.end - row), column, columns);
      if (!P::kIsGrouped) break;
    }
  }

 private:
  static FLY_INLINE void run_tile(const Params& p, Scratch& s, i64 batch, i64 row, int rows,
                                  i64 column, int columns) {
    if (const i64 place = batch * P::m(p) + row + 1; s.held_rows != place)
      pack_a(p, s, batch, row, rows), s.held_rows = place;
    const auto weights = [&](int gemm, i64 n) {
      return static_cast<const Packed*>(P::b_address(p, gemm, batch, n, 0));
    };
#pragma GCC unroll 1
    for (int i = 0; i < columns / kSide * P::kGemms; ++i) {
      const int gemm = i % P::kGemms, n = i / P::kGemms * kSide;
      const Packed* b = weights(gemm, column + n);
      const i64 pitch = weights(gemm, column + n + 1) - b;
      // With one panel there is no time to hide a prefetch in, and the hardware's does better.
      PanelPrefetcher prefetcher;
      if (rows > kSide) {
        const int panels = ceil_div(rows, kSide);
        prefetcher = {.first = reinterpret_cast<const char*>(
                          weights((i + 1) % P::kGemms, column + (i + 1) / P::kGemms * kSide)),
                      .pitch = pitch * i64(sizeof(Packed)),
                      .bytes = P::kK * sizeof(Packed),
                      .lines = kSide,
                      .per_step = ceil_div(kSide, panels)};
      }
#pragma GCC unroll 1
      for (int r = 0; r < rows; r += kSide)
        multiply(s, b, pitch, r / kSide, rows - r, &s.c[gemm][r][n], prefetcher);
    }
#pragma GCC unroll 1
    for (int r = 0; r < rows; ++r)
      P::epilogue(p, batch, row + r, column, column + columns, s.c[0][r], s.c[P::kGemms - 1][r]);
  }

  static void pack_a(const Params& p, Scratch& s, i64 batch, i64 row, int rows) {
    PanelPrefetcher no_prefetch;
#pragma GCC unroll 1
    for (int first = 0; first < rows; first += kSide) {
      const auto line_of = [&](int r, int lane) {
        P::load_a(p, batch, row + first + r, 0, P::kK, s.lines[lane]);
        return s.lines[lane];
      };
      Panel::template pack_k_major<kSide>(s.panels[first / kSide][0], rows - first, kWords, line_of,
                                          no_prefetch);
    }
  }

  /// `kSide` columns by one panel, of whose rows `rows` or more exist.
  static FLY_INLINE void multiply(Scratch& s, const Packed* b, i64 pitch, int panel, int rows,
                                  Acc* c, PanelPrefetcher& prefetcher) {
    static constexpr Acc kZeros[kSide] = {};
    const auto microkernel = rows > kLanes ? Panel::template microkernel<kSide, 2, kSide, kSide>
                                           : Panel::template microkernel<kSide, 1, kSide, kSide>;
    microkernel(b, pitch, s.panels[panel][0], kWords, s.transposed[0], kZeros, prefetcher);
#pragma GCC unroll 1
    for (int block = 0; block < (rows > kLanes ? 4 : 2); ++block) {
      const int m = block / 2 * kLanes, n = block % 2 * kLanes;
      Words square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = load<Words>(&s.transposed[n + i][m]);
      Panel::transpose_square(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(c + (m + i) * P::kTileN + n, square[i]);
    }
  }
};

}  // namespace fly

// The tiled GEMM for the CPU: a register-blocked microkernel over packed panels of B.
//
// A task computes one tile of C. For each K block it packs one panel of B at a time, and runs the
// microkernel over all of the tile's rows. Packing costs about as much as five more rows, so
// weights need no prepacked copy. A convolution's are rearranged anyway, and so come in panels.
#pragma once

#include "cpu/decoded_panel.h"
#include "cpu/gemm.h"

namespace fly {

template <class P>
concept TiledGemmProblem =
    GemmProblem<P> && (P::kAInPlace || LoadsA<P>) &&
    (P::kDecodesB ? DecodedProblem<P> : P::kBInPlace || LoadsB<P, typename P::Packed>) &&
    requires(typename P::Params p, i64 batch, i64 row, i64 k) {
      P::k(p);              // It may depend on the call's sizes.
      P::kMr;               // The rows of the microkernel's register tile.
      P::rows_per_task(p);  // A multiple of `kMr`, which may depend on the threads.
      P::kTileM;            // The most of those.
      P::kTileK;            // The length of a K block.
      P::kNrVectors;        // The width of a panel, and of the register tile, in vectors.
      P::kTailVectors;      // How many of those the last panel needs.
      P::kTailMr;           // The rows that `kMr` leaves over, or -1 if they vary.
      P::kBlocksOfA;        // How many K blocks of packed A the scratch has room for.
      P::kBIsKMajor;        // Otherwise N-major.
      P::kCodesPerElement;  // Of B, as `b_address` and `load_b` count them.
      P::kBIsPacked;        // It lies in panels already, which are read at `b_address`.
      P::kAInPlace;         // A is plain K-major memory of `Packed`, with evenly spaced rows.
      requires !P::kAInPlace || requires { P::a_address(p, batch, row, k); };
    };

template <TiledGemmProblem P>
class TiledGemm {
  using Params = typename P::Params;
  using Packed = typename P::Packed;
  using Acc = typename P::Acc;
  using Panel = Panels<P>;
  using Word = typename Panel::Word;

  static constexpr int kPerWord = Panel::kPerWord, kNr = P::kNrVectors * Panel::kLanes;
  /// Padded, so that rows fall into different cache sets.
  static constexpr int kPitch = P::kTileK + kCacheLineBytes / sizeof(Packed);

  /// AMX's loads would wait for the stores of an epilogue between strips.
  static constexpr int kStripRows = P::kUsesTiles ? P::kTileM : 2 * P::kMr;

  struct PanelStart {
    int gemm;
    i64 column, k;
  };

 public:
  struct Scratch {
    i64 held_rows;  ///< Where this thread's last tile began, plus 1, since scratch starts as 0.
    alignas(64) Acc c[P::kGemms][P::kTileM][P::kTileN];
    alignas(64) Word panel[P::kTileK / kPerWord][kNr];
    alignas(64) Packed a[P::kBlocksOfA][P::kAInPlace ? 1 : P::kTileM][kPitch];
    alignas(64) Packed lines[Panel::kLanes][kPitch];
    Acc initial[P::kTileM];  ///< Each row's accumulators start from it. See `Dot::kOffsetsB`.
  };

  /// A task of a grouped GEMM takes all of its group's rows, whose number only the data says.
  static void run(const Params& p, i64 task, Scratch& s) {
    const TileScope<P::kUsesTiles> tile_registers;
    const i64 height = P::rows_per_task(p), tiles_n = ceil_div<i64>(P::n(p), P::kTileN),
              tiles_m = P::kIsGrouped ? 1 : ceil_div<i64>(P::m(p), height);
    const i64 batch = task / tiles_n / tiles_m, column = task % tiles_n * P::kTileN;
    const int columns = tile_extent(P::n(p), column, P::kTileN);
    const RowRange rows = rows_of<P>(p, batch);
    if constexpr (P::kIsGrouped) {
      if (!rows.has_b) return write_zeros<P>(p, rows, column, column + columns);
    }
#pragma GCC unroll 1
    for (i64 row = rows.begin + task / tiles_n % tiles_m * height; row < rows.end; row += height) {
      run_tile(p, s, batch, row, minimum(height, rows.end - row), column, columns);
      if (!P::kIsGrouped) break;
    }
  }

 private:
  static FLY_INLINE void run_tile(const Params& p, Scratch& s, i64 batch, i64 row, int rows,
                                  i64 column, int columns) {
    const i64 place = batch * P::m(p) + row + 1;
    const bool is_new = s.held_rows != place;
    if (is_new) find_initial(p, s, batch, row, rows);
    s.held_rows = place;

    PanelStart at = {.gemm = 0, .column = column, .k = 0};
    while (at.column < column + columns) {
      const int count = tile_extent(P::k(p), at.k, P::kTileK);
      if (!P::kAInPlace && (is_new || !keeps_a(p)) && at.gemm == 0 && at.column == column) {
#pragma GCC unroll 1
        for (int r = 0; r < rows; ++r)
          pack_a(p, batch, row + r, at.k, count, s.a[block_of_a(p, at.k)][r]);
      }
      const PanelStart next = next_panel(p, at, column, columns);
      PanelPrefetcher prefetcher = prefetcher_for(p, batch, next, prefetch_steps(rows, count));
      const Word* panel = s.panel[0];
      if constexpr (P::kBIsPacked) {
        panel = static_cast<const Word*>(P::b_address(p, at.gemm, batch, at.column, at.k));
      } else {
        pack_b(p, s, batch, at, count, prefetcher);
      }
      // After the last panel, each strip of rows gets its epilogue while it is in L1.
      const bool is_last = next.column >= column + columns;
      const int strip = is_last ? kStripRows : rows;
#pragma GCC unroll 1
      for (int first = 0; first < rows; first += strip) {
        const int end = minimum(first + strip, rows), back = has_one_panel(p) ? first : 0;
        Acc* const c = &s.c[at.gemm][first - back][at.column - column];
        if (P::kTailVectors < P::kNrVectors && at.column + kNr > P::n(p)) {
          multiply<P::kTailVectors>(p, s, batch, row, first, end, at.k, panel, c, prefetcher);
        } else {
          multiply<P::kNrVectors>(p, s, batch, row, first, end, at.k, panel, c, prefetcher);
        }
#pragma GCC unroll 1
        for (int r = first; is_last && r < end; ++r) {
          P::epilogue(p, batch, row + r, column, column + columns, s.c[0][r - back],
                      s.c[P::kGemms - 1][r - back]);
        }
      }
      at = next;
    }
  }

  /// Then all strips of a tile share the first one's accumulators.
  static FLY_INLINE bool has_one_panel(const Params& p) {
    return P::kGemms == 1 && P::k(p) <= P::kTileK && (P::kTileN == kNr || P::n(p) <= kNr);
  }

  /// Whether all K blocks of packed A fit, so that they also serve the next task in these rows.
  static FLY_INLINE bool keeps_a(const Params& p) { return P::k(p) <= P::kBlocksOfA * P::kTileK; }
  static FLY_INLINE i64 block_of_a(const Params& p, i64 k) {
    return keeps_a(p) ? k / P::kTileK : 0;
  }

  /// The panels of a tile in order, and then the first of the next tile.
  static FLY_INLINE PanelStart next_panel(const Params& p, PanelStart at, i64 column, int columns) {
    if (at.column + kNr < column + columns) return {at.gemm, at.column + kNr, at.k};
    if (at.gemm + 1 < P::kGemms) return {at.gemm + 1, column, at.k};
    if (at.k + P::kTileK < P::k(p)) return {0, column, at.k + P::kTileK};
    return {0, column + P::kTileN, 0};
  }

  __attribute__((noinline)) static void pack_a(const Params& p, i64 batch, i64 row, i64 k,
                                               int count, Packed* to) {
    if constexpr (!P::kAInPlace) P::load_a(p, batch, row, k, k + count, to);
    Panel::pad(to, count);
  }

  static void find_initial(const Params& p, Scratch& s, i64 batch, i64 row, int rows) {
    __builtin_memset(s.initial, 0, sizeof s.initial);
    if constexpr (Panel::kOffsetsB) {
      for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 1
        for (i64 k = 0; k < P::k(p); k += P::kTileK) {
          const int count = tile_extent(P::k(p), k, P::kTileK);
          if (!P::kAInPlace) pack_a(p, batch, row + r, k, count, s.a[block_of_a(p, k)][0]);
          s.initial[r] -= Panel::compensation(row_of_a(p, s, batch, row + r, k), count);
        }
      }
    }
  }

  static FLY_INLINE const Packed* row_of_a(const Params& p, Scratch& s, i64 batch, i64 row, i64 k) {
    if constexpr (P::kAInPlace) return P::a_address(p, batch, row, k);
    return s.a[block_of_a(p, k)][0];
  }

  static FLY_INLINE void pack_b(const Params& p, Scratch& s, i64 batch, PanelStart at, int count,
                                PanelPrefetcher& prefetcher) {
    const int columns = tile_extent(P::n(p), at.column, kNr);
    if constexpr (P::kDecodesB) {
      const auto line_of = [&](int c, int lane) -> const void* {
        if constexpr (P::kBInPlace) {
          return P::b_address(p, at.gemm, batch, at.column + c, at.k / P::kCodesPerElement);
        } else {
          P::load_b(p, at.gemm, batch, at.column + c, at.k / P::kCodesPerElement,
                    (at.k + count) / P::kCodesPerElement,
                    reinterpret_cast<typename P::Stored*>(s.lines[lane]));
          return s.lines[lane];
        }
      };
      DecodedPanel<P, kNr>::pack(p, at.gemm, batch, at.column, columns, at.k, count, s.panel[0],
                                 line_of);
    } else if constexpr (P::kBIsKMajor) {
      const auto line_of = [&](int c, int lane) -> const Packed* {
        if constexpr (P::kBInPlace) {
          return static_cast<const Packed*>(P::b_address(p, at.gemm, batch, at.column + c, at.k));
        } else {
          P::load_b(p, at.gemm, batch, at.column + c, at.k, at.k + count, s.lines[lane]);
          Panel::pad(s.lines[lane], count);
          return s.lines[lane];
        }
      };
      Panel::template pack_k_major<kNr>(s.panel[0], columns, ceil_div(count, kPerWord), line_of,
                                        prefetcher);
    } else {
      Panel::template pack_n_major<kNr>(s.panel[0], count, [&](int i, Packed* line) {
        P::load_b(p, at.gemm, batch, at.k + i, at.column, at.column + columns, line);
      });
    }
  }

  /// How often one panel calls the prefetcher, in its transposition and in the microkernel.
  static FLY_INLINE int prefetch_steps(int rows, int count) {
    const int words = ceil_div(count, kPerWord);
    const bool transposes = P::kBIsKMajor && !P::kDecodesB && !P::kBIsPacked;
    return ceil_div(rows, P::kMr) * ceil_div(words, Panel::kStepWords) +
           (transposes ? P::kNrVectors * ceil_div(words, Panel::kLanes) : 0);
  }

  /// For the panel at `at`.
  static FLY_INLINE PanelPrefetcher prefetcher_for(const Params& p, i64 batch, PanelStart at,
                                                   int steps) {
    if (at.column >= P::n(p) || steps == 0) return {};
    const int columns = tile_extent(P::n(p), at.column, kNr),
              count = tile_extent(P::k(p), at.k, P::kTileK);
    const auto address = [&](int line, int element) {
      const int n = P::kBIsKMajor ? line : element, k = P::kBIsKMajor ? element : line;
      return static_cast<const char*>(
          P::b_address(p, at.gemm, batch, at.column + n, (at.k + k) / P::kCodesPerElement));
    };
    const int lines = P::kBIsKMajor ? columns : count, length = P::kBIsKMajor ? count : columns;
    if constexpr (P::kBIsPacked) {
      const int bytes = count * kNr * sizeof(Packed);
      return {address(0, 0), 0, bytes, 1, ceil_div(bytes / kCacheLineBytes, steps)};
    }
    const char* first = address(0, 0);
    const i64 bytes = address(0, length - 1) - first + 1 + u64(first) % kCacheLineBytes;
    // No element has more than 8 bytes, so a longer line has gaps, and is not worth prefetching.
    if (first == nullptr || bytes <= 0 || bytes > length * 8 + kCacheLineBytes) return {};
    return {.first = first,
            .pitch = address(1, 0) - first,
            .bytes = bytes,
            .lines = lines,
            .per_step = ceil_div(lines * int(ceil_div<i64>(bytes, kCacheLineBytes)), steps)};
  }

  /// The tile's rows from `first` to before `end`, of which `c` holds the first.
  template <int Vectors>
  static FLY_INLINE void multiply(const Params& p, Scratch& s, i64 batch, i64 row, int first,
                                  int end, i64 k, const Word* panel, Acc* c,
                                  PanelPrefetcher& prefetcher) {
    if constexpr (P::kUsesTiles) end = ceil_div(end, kTileRows) * kTileRows;
    const int words = ceil_div(tile_extent(P::k(p), k, P::kTileK), kPerWord);
    const Packed* a = row_of_a(p, s, batch, row, k);
    const i64 pitch = P::kAInPlace ? row_of_a(p, s, batch, row + 1, k) - a : kPitch;
    int r = first;
    const auto register_tiles = [&]<int Mr>() {
#pragma GCC unroll 1
      for (; r + Mr <= end; r += Mr) {
        Panel::template microkernel<Mr, Vectors, kNr, P::kTileN>(
            a + r * pitch, pitch, panel, words, c + (r - first) * P::kTileN,
            k == 0 ? s.initial + r : nullptr, prefetcher);
      }
    };
    register_tiles.template operator()<P::kMr>();
    if constexpr (P::kTailMr > 0) register_tiles.template operator()<P::kTailMr>();
    if constexpr (P::kTailMr < 0 && P::kMr > 4) register_tiles.template operator()<4>();
    if constexpr (P::kTailMr < 0 && P::kMr > 2) register_tiles.template operator()<2>();
    if constexpr (P::kTailMr < 0) register_tiles.template operator()<1>();
  }
};

}  // namespace fly

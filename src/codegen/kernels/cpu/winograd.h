// A 3 x 3 convolution by Winograd's F(n x n, 3 x 3), for n = 2 or 4. A "cell" of n x n pixels takes
// (n + 2)^2 multiplications for each pair of channels, where the plain way takes 9 n^2:
//
//   Y = A^T [sum over channels of (G g G^T) * (B^T d B)] A
//
// That is one GEMM for each of the (n + 2)^2 "points". The weights g are transformed on the way,
// like the packing of a panel, so they stay as small as they came. G is scaled to whole numbers,
// and Y divided once at the end, so small whole numbers give exact results.
#pragma once

#include "cpu/gemm.h"
#include "cpu/panel.h"

namespace fly {

/// A's rows are pixels, and its K runs over `kDepthTaps` x 3 x 3 taps, and within them channels.
template <class P>
concept WinogradProblem =
    GemmProblem<P> && LoadsA<P> && LoadsB<P, f32> && requires(typename P::Params p) {
      P::height(p), P::width(p);  // Of the result.
      P::cells_per_task(p);
      P::kMaxCells;  // The most of those, which is a multiple of `kMr`.
      P::kSide;      // n
      P::kChannels, P::kDepthTaps;
      P::kTileK;      // The channels of a block.
      P::kNrVectors;  // The width of a panel, in vectors.
    };

template <WinogradProblem P>
class Winograd {
  using Params = typename P::Params;
  using Panel = Panels<P>;
  using Floats = typename Panel::AccVector;

  static constexpr int kSide = P::kSide, kSpan = kSide + 2, kPoints = kSpan * kSpan;
  static constexpr int kLanes = Panel::kLanes, kNr = P::kNrVectors * kLanes;
  static constexpr int kTapBlocks = ceil_div(P::kChannels, P::kTileK),
                       kBlocks = P::kDepthTaps * kTapBlocks;
  /// Added to each point's matrix, so that the points fall into different cache sets.
  static constexpr int kSkew = kCacheLineBytes / sizeof(f32);

 public:
  struct Scratch {
    i64 held_task;  ///< Plus 1: the group of cells that `inputs` holds.
    alignas(64) f32 inputs[kBlocks][kPoints][P::kMaxCells * P::kTileK + kSkew];
    alignas(64) f32 panels[kPoints][P::kTileK * kNr + kSkew];
    alignas(64) f32 sums[kPoints][P::kMaxCells * kNr + kSkew];
    alignas(64) f32 pixels[kPoints][kTapBlocks * P::kTileK + kSkew];
    alignas(64) f32 results[P::kMaxCells][kSide * kSide][P::kTileN];
  };

  static void run(const Params& p, i64 task, Scratch& s) {
    const i64 per_task = P::cells_per_task(p), groups = ceil_div(cell_count(p), per_task),
              tiles_n = ceil_div<i64>(P::n(p), P::kTileN);
    const i64 group = task / tiles_n, batch = group / groups, first = group % groups * per_task,
              column = task % tiles_n * P::kTileN;
    const int cells = minimum(per_task, cell_count(p) - first),
              columns = tile_extent(P::n(p), column, P::kTileN);
#pragma GCC unroll 1
    for (int i = 0; i < cells && s.held_task != group + 1; ++i)
      transform_input(p, s, batch, cell_at(p, first + i), i);
    s.held_task = group + 1;

#pragma GCC unroll 1
    for (int n = 0; n < columns; n += kNr) {
#pragma GCC unroll 1
      for (int block = 0; block < kBlocks; ++block) {
        transform_weights(p, s, batch, column + n, block);
        const bool is_last = block + 1 == kBlocks;
        multiply(
            s, cells, block,
            prefetcher_for(p, batch, column + n + is_last * kNr, is_last ? 0 : block + 1, cells));
      }
#pragma GCC unroll 1
      for (int i = 0; i < cells; ++i) transform_output(s, i, n);
    }
#pragma GCC unroll 1
    for (int i = 0; i < cells; ++i) {
      const Cell cell = cell_at(p, first + i);
#pragma GCC unroll 1
      for (int pixel = 0; pixel < cell.height * kSide; ++pixel) {
        if (pixel % kSide >= cell.width) continue;
        P::epilogue(p, batch, cell.row + pixel / kSide * P::width(p) + pixel % kSide, column,
                    column + columns, s.results[i][pixel], s.results[i][pixel]);
      }
    }
  }

 private:
  struct Cell {
    i64 row;            ///< Of its first pixel.
    int height, width;  ///< What of it lies in the image.
  };

  static FLY_INLINE i64 cells_along(i64 side) { return ceil_div<i64>(side, kSide); }
  static FLY_INLINE i64 cell_count(const Params& p) {
    return P::m(p) / (P::height(p) * P::width(p)) * cells_along(P::height(p)) *
           cells_along(P::width(p));
  }
  static FLY_INLINE Cell cell_at(const Params& p, i64 i) {
    const i64 across = cells_along(P::width(p)), down = cells_along(P::height(p));
    const i64 x = i % across * kSide, y = i / across % down * kSide, image = i / across / down;
    return {(image * P::height(p) + y) * P::width(p) + x, tile_extent(P::height(p), y, kSide),
            tile_extent(P::width(p), x, kSide)};
  }

  /// Where a block's channels of its first tap start along K.
  static FLY_INLINE i64 k_of(int block) {
    return block / kTapBlocks * 9 * P::kChannels + block % kTapBlocks * P::kTileK;
  }
  static FLY_INLINE int channels_of(int block) {
    return tile_extent(P::kChannels, block % kTapBlocks * P::kTileK, P::kTileK);
  }

  /// a * factor + b
  static FLY_INLINE Floats scaled_sum(Floats a, f32 factor, Floats b) {
    return fused_multiply_add(a, factor - Floats{}, b);
  }

  /// B^T d
  static FLY_INLINE void spread_pixels(const Floats (&d)[kSpan], Floats (&to)[kSpan]) {
    if constexpr (kSide == 2) {
      to[0] = d[0] - d[2], to[1] = d[1] + d[2], to[2] = d[2] - d[1], to[3] = d[1] - d[3];
    } else {
      const Floats even = scaled_sum(d[2], -4, d[4]), odd = scaled_sum(d[1], -4, d[3]),
                   far_even = d[4] - d[2], far_odd = d[3] - d[1];
      to[0] = scaled_sum(d[0] - d[2], 4, far_even), to[5] = scaled_sum(far_odd, -4, d[5] - d[3]);
      to[1] = even + odd, to[2] = even - odd;
      to[3] = scaled_sum(far_odd, 2, far_even), to[4] = scaled_sum(far_odd, -2, far_even);
    }
  }

  /// G g, without the factor of each of G's rows: the filter's polynomial at 0, ±1, ±2 and
  /// infinity.
  static FLY_INLINE void spread_taps(const Floats (&g)[3], Floats (&to)[kSpan]) {
    to[0] = g[0], to[kSpan - 1] = g[2];
    to[1] = g[0] + g[2] + g[1], to[2] = g[0] + g[2] - g[1];
    if constexpr (kSide == 4) {
      const Floats even = scaled_sum(g[2], 4, g[0]);
      to[3] = scaled_sum(g[1], 2, even), to[4] = scaled_sum(g[1], -2, even);
    }
  }

  /// A^T m, with those factors, which are (2, 1, 1, 2) or (6, -4, -4, 1, 1, 24) over `kDivisor`.
  static constexpr f32 kDivisor = kSide == 2 ? 2 : 24;
  static FLY_INLINE void gather_points(const Floats (&m)[kSpan], Floats (&to)[kSide]) {
    const Floats even = m[1] + m[2], odd = m[1] - m[2];
    if constexpr (kSide == 2) {
      to[0] = scaled_sum(m[0], 2, even), to[1] = scaled_sum(m[3], -2, odd);
    } else {
      const Floats far_even = m[3] + m[4], far_odd = m[3] - m[4];
      to[0] = scaled_sum(m[0], 6, scaled_sum(even, -4, far_even));
      to[1] = scaled_sum(odd, -4, far_odd + far_odd);
      to[2] = (far_even - even) * 4;
      to[3] = scaled_sum(m[5], 24, scaled_sum(odd, -4, far_odd * 8));
    }
  }

  /// Applies a transform along both sides of the square that `at(y, x)` reads.
  template <int From, int To, void Transform(const Floats (&)[From], Floats (&)[To]), class At,
            class Put>
  static FLY_INLINE void along_both_sides(At at, Put put) {
    Floats half[From][To];
#pragma GCC unroll 6
    for (int y = 0; y < From; ++y) {
      Floats line[From];
#pragma GCC unroll 6
      for (int x = 0; x < From; ++x) line[x] = at(y, x);
      Transform(line, half[y]);
    }
#pragma GCC unroll 6
    for (int x = 0; x < To; ++x) {
      Floats line[From], done[To];
#pragma GCC unroll 6
      for (int y = 0; y < From; ++y) line[y] = half[y][x];
      Transform(line, done);
#pragma GCC unroll 6
      for (int y = 0; y < To; ++y) put(y, x, done[y]);
    }
  }

  /// Each pixel under a cell is some tap of one of its results. The rest are zeros.
  __attribute__((noinline)) static void transform_input(const Params& p, Scratch& s, i64 batch,
                                                        Cell cell, int i) {
#pragma GCC unroll 1
    for (int depth = 0; depth < P::kDepthTaps; ++depth) {
#pragma GCC unroll 1
      for (int point = 0; point < kPoints; ++point) {
        const int y = minimum(point / kSpan, cell.height - 1), tap_y = point / kSpan - y,
                  x = minimum(point % kSpan, cell.width - 1), tap_x = point % kSpan - x;
        const i64 k = (depth * 9 + tap_y * 3 + tap_x) * P::kChannels;
        if (tap_y < 3 && tap_x < 3) {
          P::load_a(p, batch, cell.row + y * P::width(p) + x, k, k + P::kChannels, s.pixels[point]);
        } else {
          __builtin_memset(s.pixels[point], 0, P::kChannels * sizeof(f32));
        }
      }
#pragma GCC unroll 1
      for (int c = 0; c < P::kChannels; c += kLanes) {
        auto& to = s.inputs[depth * kTapBlocks + c / P::kTileK];
        along_both_sides<kSpan, kSpan, spread_pixels>(
            [&](int y, int x) { return load<Floats>(s.pixels[y * kSpan + x] + c); },
            [&](int y, int x, Floats v) {
              store(to[y * kSpan + x] + i * P::kTileK + c % P::kTileK, v);
            });
      }
    }
  }

  __attribute__((noinline)) static void transform_weights(const Params& p, Scratch& s, i64 batch,
                                                          i64 column, int block) {
#pragma GCC unroll 1
    for (int c = 0; c < channels_of(block); ++c) {
      alignas(64) f32 taps[9][kNr];
#pragma GCC unroll 9
      for (int tap = 0; tap < 9; ++tap)
        P::load_b(p, 0, batch, k_of(block) + tap * P::kChannels + c, column, column + kNr,
                  taps[tap]);
#pragma GCC unroll 1
      for (int n = 0; n < kNr; n += kLanes) {
        along_both_sides<3, kSpan, spread_taps>(
            [&](int y, int x) { return load<Floats>(taps[y * 3 + x] + n); },
            [&](int y, int x, Floats v) { store(s.panels[y * kSpan + x] + c * kNr + n, v); });
      }
    }
  }

  static FLY_INLINE PanelPrefetcher prefetcher_for(const Params& p, i64 batch, i64 column,
                                                   int block, int cells) {
    if (column >= P::n(p)) return {};
    const auto address = [&](i64 k) {
      return static_cast<const char*>(P::b_address(p, 0, batch, column, k_of(block) + k));
    };
    const i64 bytes = address(P::kTileK) - address(0),
              steps = kPoints * ceil_div(cells, P::kMr) * ceil_div(P::kTileK, Panel::kStepWords);
    return {.first = address(0),
            .pitch = address(P::kChannels) - address(0),
            .bytes = bytes,
            .lines = 9,
            .per_step = int(ceil_div(9 * bytes / kCacheLineBytes, steps))};
  }

  static FLY_INLINE void multiply(Scratch& s, int cells, int block, PanelPrefetcher prefetcher) {
    constexpr f32 kZeros[P::kMr] = {};
#pragma GCC unroll 1
    for (int point = 0; point < kPoints; ++point) {
      int i = 0;
      const auto register_tiles = [&]<int Mr>(int least) {
#pragma GCC unroll 1
        for (; i + least <= cells; i += Mr) {
          Panel::template microkernel<Mr, P::kNrVectors, kNr, kNr>(
              s.inputs[block][point] + i * P::kTileK, P::kTileK,
              reinterpret_cast<const u32*>(s.panels[point]), channels_of(block),
              s.sums[point] + i * kNr, block == 0 ? kZeros : nullptr, prefetcher);
        }
      };
      // The last rows may be ones that nothing reads.
      register_tiles.template operator()<P::kMr>(5);
      register_tiles.template operator()<4>(3);
      register_tiles.template operator()<2>(1);
    }
  }

  static FLY_INLINE void transform_output(Scratch& s, int i, int column) {
#pragma GCC unroll 1
    for (int n = 0; n < kNr; n += kLanes) {
      along_both_sides<kSpan, kSide, gather_points>(
          [&](int y, int x) { return load<Floats>(s.sums[y * kSpan + x] + i * kNr + n); },
          [&](int y, int x, Floats v) {
            store(s.results[i][y * kSide + x] + column + n, v / (kDivisor * kDivisor));
          });
    }
  }
};

}  // namespace fly

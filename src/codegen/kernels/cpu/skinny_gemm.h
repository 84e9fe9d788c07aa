// The skinny GEMM for the CPU, for a small M, as in decoding. It streams each column of B once, in
// the layout in which it is stored.
//
// Each thread first packs its batch's A in the order in which B's fields are unpacked.
//
// Fields are multiplied without being dequantized. With weight = field * scale + shift,
//
//   sum(a * weight) = scale * sum(a * field) + shift * sum(a)
//
// over each quantization group.
#pragma once

#include "cpu/fields.h"
#include "cpu/gemm.h"

namespace fly {

template <class P>
concept SkinnyGemmProblem =
    GemmProblem<P> && WithFields<P> && LoadsA<P> &&
    (P::kBInPlace || LoadsB<P, typename P::Stored>) &&
    requires(typename P::Params p, int gemm, i64 batch, i64 column, f32* scales, f32* shifts) {
      P::kTileM;         // The most rows that are multiplied at once. Only a group may have more.
      P::kRowsVary;      // Otherwise there are always so many.
      P::kK;             // K is static.
      P::kAccumulators;  // The vector registers that a register tile may take.
      P::kGroupSize;     // Of B's quantization, or 0. It divides a step, or a step divides it.
      // Writes the scale and shift of each group of a column. The template argument is `kBias`.
      requires P::kGroupSize == 0 || requires {
        P::template quant_params<0>(p, gemm, batch, column, scales, shifts);
      };
    };

template <SkinnyGemmProblem P>
class SkinnyGemm {
  using Params = typename P::Params;
  using Packed = typename P::Packed;
  using Stored = typename P::Stored;
  using Acc = typename P::Acc;
  using Simd = Dot<P>;
  using Word = typename Simd::Word;
  using Words = typename Simd::Words;
  using AccVector = typename Simd::AccVector;
  using Unpacker = Fields<P, Packed>;
  using Table = typename Unpacker::Table;

  static constexpr int kLanes = Simd::kLanes, kPerWord = Simd::kPerWord, kBytes = P::kVectorBytes;
  /// The largest register tile's rows, and its columns.
  static constexpr int kMaxMr = 4, kMaxNr = 4;
  static constexpr int kFields = 8 * sizeof(Word) / P::kBits, kParts = kFields / kPerWord;
  /// A step is one vector of weights.
  static constexpr int kStep = kFields * kLanes, kSteps = ceil_div(P::kK, kStep);
  static constexpr int kLineBytes = P::kK * P::kBits / 8, kWholeSteps = kLineBytes / kBytes;
  static constexpr bool kIsQuantized = P::kGroupSize > 0;
  static constexpr int kGroupSize = kIsQuantized ? P::kGroupSize : kSteps * kStep;
  static constexpr int kGroups = ceil_div(P::kK, kGroupSize);
  /// A round is as many steps as share their scales.
  static constexpr int kRound = ceil_div(kGroupSize, kStep),
                       kGroupsPerRound = ceil_div(kStep, kGroupSize);
  static constexpr int kGroupVectors = ceil_div(kGroups, kLanes);
  /// How far ahead each column is prefetched.
  static constexpr int kPrefetchBytes = 3072;

 public:
  static constexpr int kBias = Unpacker::kBias;

  struct RowOfA {
    Words parts[kSteps][kParts];
    AccVector group_sums[kGroupVectors];  ///< sum(a)
    Acc initial;                          ///< See `Dot::kOffsetsB`.
  };
  struct Scratch {
    i64 held_rows;  ///< Where the rows of A that are packed begin, plus 1, or 0.
    Table table;
    RowOfA a[ceil_div(P::kTileM, kMaxMr) * kMaxMr];
    alignas(64) Acc c[P::kGemms][ceil_div(P::kTileM, kMaxMr) * kMaxMr][P::kTileN];
    alignas(64) Packed line[kSteps * kStep];
    Words lines[kMaxNr][P::kBInPlace ? 1 : kSteps];
    AccVector scales[P::kTileN][kGroupVectors], shifts[P::kTileN][kGroupVectors];
  };

  static void run(const Params& p, i64 task, Scratch& s) {
    const i64 tiles = ceil_div<i64>(P::n(p), P::kTileN), batch = task / tiles;
    const i64 column = task % tiles * P::kTileN;
    const int columns = tile_extent(P::n(p), column, P::kTileN);
    const RowRange rows = rows_of<P>(p, batch);
    if constexpr (P::kIsGrouped) {
      if (!rows.has_b) return write_zeros<P>(p, rows, column, column + columns);
    }
#pragma GCC unroll 1
    for (i64 row = rows.begin; row < rows.end; row += P::kTileM)
      run_tile(p, s, batch, row, tile_extent(rows.end, row, P::kTileM), column, columns);
  }

 private:
  static FLY_INLINE void run_tile(const Params& p, Scratch& s, i64 batch, i64 row, int rows,
                                  i64 column, int columns) {
    if (const i64 place = batch * P::m(p) + row + 1; s.held_rows != place) {
      if (s.held_rows == 0) __builtin_memset(&s, 0, sizeof s);
#pragma GCC unroll 1
      for (int r = 0; r < rows; ++r) pack_a(p, batch, row + r, s.line, s.a[r]);
      s.table = Unpacker::table_of(p);
      s.held_rows = place;
    }
#pragma GCC unroll 1
    for (int gemm = 0; gemm < P::kGemms; ++gemm) {
      if constexpr (kIsQuantized) {
#pragma GCC unroll 1
        for (int c = 0; c < columns; ++c) {
          P::template quant_params<kBias>(p, gemm, batch, column + c,
                                          reinterpret_cast<Acc*>(s.scales[c]),
                                          reinterpret_cast<Acc*>(s.shifts[c]));
        }
      }
      const auto try_height = [&]<int Mr>() {
        if constexpr (P::kRowsVary ? Mr <= P::kTileM : Mr == mr_for(P::kTileM)) {
          if (Mr == mr_for(rows)) multiply_tile<Mr>(p, s, gemm, batch, rows, column, columns);
        }
      };
      [&]<int... I>(Sequence<I...>) {
        (try_height.template operator()<I + 1>(), ...);
      }(Iota<kMaxMr>());
    }
#pragma GCC unroll 1
    for (int r = 0; r < rows; ++r) {
      P::epilogue(p, batch, row + r, column, column + columns, s.c[0][r], s.c[P::kGemms - 1][r]);
    }
  }

  /// The height of the fewest and most even register tiles that cover the rows.
  static constexpr int mr_for(int rows) { return ceil_div(rows, ceil_div(rows, kMaxMr)); }

  template <int Mr>
  static FLY_INLINE void multiply_tile(const Params& p, Scratch& s, int gemm, i64 batch, int rows,
                                       i64 column, int columns) {
    constexpr int kNr = P::kAccumulators < Mr * kMaxNr ? P::kAccumulators / Mr : kMaxNr;
    const int strip = ceil_div(columns, kNr);
#pragma GCC unroll 1
    for (int c = 0; c < strip; ++c) {
      const Columns<kNr> own = columns_at<kNr>(p, s, gemm, batch, column, columns, c, strip);
#pragma GCC unroll 1
      for (int r = 0; r < rows; r += Mr) multiply<Mr, kNr>(s, own, r, s.c[gemm][r]);
    }
  }

  /// The columns of one register tile. They lie a strip of the task's tile apart, so that each of
  /// them goes on through memory in order from one register tile to the next.
  template <int Nr>
  struct Columns {
    int n[Nr];  ///< Counted from the tile's first.
    const char* lines[Nr];
  };

  /// The field, counted along K, that is in this slot of a part's word.
  static constexpr int field_of(int part, int slot) {
    return kSame<Packed, i16> && kParts > 1 ? part + kParts * slot : part * kPerWord + slot;
  }

  static void pack_a(const Params& p, i64 batch, i64 row, Packed* line, RowOfA& to) {
    P::load_a(p, batch, row, 0, P::kK, line);
    if constexpr (Simd::kOffsetsB) to.initial = -Simd::compensation(line, P::kK);
#pragma GCC unroll 1
    for (int step = 0; step < kSteps; ++step) {
      const Packed* from = line + step * kStep;
      Packed* parts = reinterpret_cast<Packed*>(to.parts[step]);
      FLY_LANES
      for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 8
        for (int part = 0; part < kParts; ++part) {
          Packed* word = parts + (part * kLanes + lane) * kPerWord;
          const Packed* fields = from + lane * kFields;
          if constexpr (P::kBits == 4 && kBias == 0 && !P::kHasTable) {
            *word = fields[part] * (1.0F / (1 << Unpacker::bit_of(part) % 16));
          } else if constexpr (P::kIsE2M1) {
            *word = from[lane / 4 * 32 + lane % 4 * 2 + part / 2 * 8 + part % 2];
          } else if constexpr (kSame<Packed, i16>) {
            for (int slot = 0; slot < kPerWord; ++slot) word[slot] = fields[field_of(part, slot)];
          } else {
            store(word, load<Word>(fields + field_of(part, 0)));
          }
        }
      }
    }
    if constexpr (kIsQuantized) {
#pragma GCC unroll 1
      for (int group = 0; group < kGroups; ++group) {
        f32 total = 0;
#pragma omp simd reduction(+ : total)
        for (int k = 0; k < kGroupSize; ++k) total += read(line, group * kGroupSize + k);
        reinterpret_cast<Acc*>(to.group_sums)[group] = total;
      }
    }
  }

  /// Columns past the tile's end repeat its last.
  template <int Nr>
  static FLY_INLINE Columns<Nr> columns_at(const Params& p, Scratch& s, int gemm, i64 batch,
                                           i64 tile, int columns, int first, int strip) {
    Columns<Nr> own;
    for (int c = 0; c < Nr; ++c) own.n[c] = minimum(first + c * strip, columns - 1);
#pragma GCC unroll 1
    for (int c = 0; c < Nr; ++c) {
      const i64 column = tile + own.n[c];
      if constexpr (P::kBInPlace) {
        own.lines[c] = static_cast<const char*>(P::b_address(p, gemm, batch, column, 0));
      } else {
        P::load_b(p, gemm, batch, column, 0, kLineBytes / sizeof(Stored),
                  reinterpret_cast<Stored*>(s.lines[c]));
        own.lines[c] = reinterpret_cast<const char*>(s.lines[c]);
      }
    }
    return own;
  }

  /// The scale of each lane in a round.
  template <int... I>
  static FLY_INLINE AccVector scales_of(const AccVector* scales, int round, Sequence<I...>) {
    const Acc* from = reinterpret_cast<const Acc*>(scales) + round * kGroupsPerRound;
    if constexpr (kGroupsPerRound == 1) return *from - AccVector{};
    const AccVector each = load<AccVector>(from);
    return __builtin_shufflevector(each, each, (I * kGroupsPerRound / kLanes)...);
  }

  template <bool IsWhole, int Mr, int Nr>
  static FLY_INLINE void add_step(AccVector (&acc)[Mr][Nr], const RowOfA* a, const Columns<Nr>& own,
                                  const Table& table, int step) {
    Words words[Nr] = {};
#pragma GCC unroll 4
    for (int c = 0; c < Nr; ++c) {
      const char* from = own.lines[c] + step * kBytes;
      prefetch_to_l2(from + kPrefetchBytes);
      Words loaded = {};
      __builtin_memcpy(&loaded, from, IsWhole ? kBytes : kLineBytes % kBytes);
#ifdef __AVX2__
      asm("" : "+v"(loaded));  // Or GCC loads it again for each part.
#endif
      words[c] = loaded;
    }
    // Neighbouring instructions have different accumulators, so none waits for the one before.
#pragma GCC unroll 32
    for (int i = 0; i < kParts * Nr; ++i) {
      const int part = i / Nr, c = i % Nr;
      const Words b = Unpacker::unpack(words[c], part, table);
#pragma GCC unroll 4
      for (int r = 0; r < Mr; ++r) Simd::accumulate(acc[r][c], b, a[r].parts[step][part]);
    }
  }

  template <int Mr, int Nr>
  static FLY_INLINE void multiply(const Scratch& s, const Columns<Nr>& own, int row, Acc* c_rows) {
    const RowOfA* a = s.a + row;
    AccVector totals[Mr][Nr] = {};
    const auto add_round = [&]<bool IsWhole>(int round) __attribute__((always_inline)) {
      AccVector acc[Mr][Nr] = {};
      constexpr int kCount = IsWhole ? kRound : kWholeSteps % kRound;
#pragma GCC unroll 1
      for (int i = 0; i < kCount; ++i) add_step<true>(acc, a, own, s.table, round * kRound + i);
      if constexpr (!IsWhole) add_step<false>(acc, a, own, s.table, kWholeSteps);
#pragma GCC unroll 16
      for (int i = 0; i < Mr * Nr; ++i) {
        const int r = i / Nr, c = i % Nr;
        if constexpr (kIsQuantized) {
          totals[r][c] += acc[r][c] * scales_of(s.scales[own.n[c]], round, Iota<kLanes>());
        } else {
          totals[r][c] = acc[r][c];
        }
      }
    };
#pragma GCC unroll 1
    for (int round = 0; round < kWholeSteps / kRound; ++round)
      add_round.template operator()<true>(round);
    if constexpr (kWholeSteps < kSteps) add_round.template operator()<false>(kWholeSteps / kRound);

#pragma GCC unroll 16
    for (int i = 0; i < Mr * Nr; ++i) {
      const int r = i / Nr, c = i % Nr;
      Acc& result = c_rows[r * P::kTileN + own.n[c]];
      if constexpr (kIsFloat<Acc>) {
#pragma GCC unroll 1
        for (int v = 0; kIsQuantized && v < kGroupVectors; ++v) {
          const AccVector shifts = s.shifts[own.n[c]][v];
          totals[r][c] += shifts == 0 ? AccVector{} : shifts * a[r].group_sums[v];
        }
        result = reduce_add(totals[r][c]);
      } else {
        result = reduce_add(Words(totals[r][c])) + a[r].initial;
      }
    }
  }
};

}  // namespace fly

// A contraction of few rows on the CPU. It streams each column's weights once, as they lie.
//
// Each word of weights holds several *fields*: 4-bit or 8-bit codes, or numbers. A vector of words
// is taken apart, without moving anything between lanes, into *parts* that the processor can
// multiply. Each thread first arranges the left operand in the same order.
//
// Codes are multiplied as whole numbers. Each group's scale is applied to its sum, and its zero and
// offset to the sum of the left operand over the group.
//
// `P` gives the sizes, and these hooks:
//   left        writes a row as `Packed` numbers
//   right       writes a column as `Stored` ones, unless it is read in place at `right_at`
//   parameters  writes a column's scales, and what is to be added to its scaled fields
//   epilogue    takes a row of sums
#pragma once

#include "cpu/vector.h"

namespace fly {

template <class P>
class Skinny {
  using Params = typename P::Params;
  using Packed = typename P::Packed;
  using Stored = typename P::Stored;
  using Sum = typename P::Sum;
  using Kit = Dot<P>;
  using Word = typename Kit::Word;
  using Words = typename Kit::Words;
  using Sums = typename Kit::Sums;

  static constexpr int kLanes = Kit::kLanes, kPerWord = Kit::kPerWord, kBytes = P::kVectorBytes;
  static constexpr int kRows = P::kBlockRows, kColumns = P::kBlockColumns;
  static constexpr int kFields = 8 * sizeof(Word) / P::kBits, kParts = kFields / kPerWord;
  /// A step is one vector of weights.
  static constexpr int kStep = kFields * kLanes, kSteps = ceil_div(P::kDepth, kStep);
  static constexpr int kLineBytes = P::kDepth * P::kBits / 8, kWholeSteps = kLineBytes / kBytes;
  static constexpr bool kScaled = P::kGroup > 0;
  static constexpr int kGroup = kScaled ? P::kGroup : kSteps * kStep;
  static constexpr int kGroups = ceil_div(P::kDepth, kGroup);
  /// A round is as many steps as share their scales.
  static constexpr int kRound = ceil_div(kGroup, kStep), kGroupsPerRound = ceil_div(kStep, kGroup);
  static constexpr int kGroupVectors = ceil_div(kGroups, kLanes);
  static constexpr int kBytesAhead = 3072;

 public:
  /// What is added to a 4-bit code to make its field. 128 and up, bf16's last place is 1.
  static constexpr int kBias = P::kBits == 4 && kSame<Packed, bf16> ? 128 : 0;

  struct Row {
    Words parts[kSteps][kParts];
    Sums group_sums[kGroupVectors];
    Sum start;
  };
  struct Scratch {
    bool is_arranged;
    Row left[ceil_div(P::kMostRows, kRows) * kRows];
    alignas(64) Sum sums[P::kProducts][ceil_div(P::kMostRows, kRows) * kRows][P::kTileColumns];
    alignas(64) Packed line[kSteps * kStep];
    Words lines[kColumns][P::kRightInPlace ? 1 : kSteps];
    Sums scales[P::kTileColumns][kGroupVectors], shifts[P::kTileColumns][kGroupVectors];
  };

  static void run(const Params& p, i64 task, Scratch& s) {
    const int rows = P::rows(p);
    if (!s.is_arranged) {
      __builtin_memset(&s, 0, sizeof s);
#pragma GCC unroll 1
      for (int r = 0; r < rows; ++r) arrange(p, r, s.line, s.left[r]);
      s.is_arranged = true;
    }
    const i64 column = task * P::kTileColumns;
    const int columns = part_of(P::columns(p), column, P::kTileColumns);
#pragma GCC unroll 1
    for (int product = 0; product < P::kProducts; ++product) {
      if constexpr (kScaled) {
#pragma GCC unroll 1
        for (int c = 0; c < columns; ++c) {
          P::template parameters<kBias>(p, product, column + c, reinterpret_cast<Sum*>(s.scales[c]),
                                        reinterpret_cast<Sum*>(s.shifts[c]));
        }
      }
      const int strip = ceil_div(columns, kColumns);
#pragma GCC unroll 1
      for (int c = 0; c < strip; ++c) {
        const Block block = open(p, s, product, column, columns, c, strip);
#pragma GCC unroll 1
        for (int r = 0; r < rows; r += kRows) multiply(s, block, r, s.sums[product][r]);
      }
    }
#pragma GCC unroll 1
    for (int r = 0; r < rows; ++r)
      P::epilogue(p, 0, r, column, column + columns, s.sums[0][r], s.sums[P::kProducts - 1][r]);
  }

 private:
  /// A few columns of the tile. They lie a strip apart, so each walks on through memory in order.
  struct Block {
    int columns[kColumns];
    const char* lines[kColumns];
  };

  /// Which of a word's weights, counted along the depth, is in a slot of a part.
  static constexpr int field_of(int part, int slot) {
    return kSame<Packed, i16> && kParts > 1 ? part + kParts * slot : part * kPerWord + slot;
  }

  /// Where in its word a 4-bit code lies, in bits.
  static constexpr int place_of(int field) { return (field / 2 + field % 2 * 4) * 4; }

  static FLY_INLINE Words part_from(Words words, int part) {
    using Integers = Vector<i32, kBytes>;
    if constexpr (kParts == 1) {
      return Kit::shifted(words);
    } else if constexpr (kBias != 0) {
      return (words >> 4 * part & 0x000f000f) | 0x43004300;
    } else if constexpr (P::kBits == 4) {  // It stays as high as it lies, and the left is lowered.
      const Words half = part % 2 == 0 ? words : words >> 16;
      return Words(__builtin_convertvector(Integers(half & 15U << place_of(part) % 16), Sums));
    } else if constexpr (P::kBits == 16) {
      return part == 0 ? words << 16 : words & 0xffff0000;
    } else if constexpr (kSame<Packed, i16>) {
      return Words(Vector<i16, kBytes>(words << (8 - 8 * part)) >> 8);
    } else {
      return Words(__builtin_convertvector(Integers(words << (24 - 8 * part)) >> 24, Sums));
    }
  }

  static void arrange(const Params& p, int row, Packed* line, Row& to) {
    P::left(p, 0, row, 0, P::kDepth, line);
    if constexpr (Kit::kShifted) to.start = -Kit::excess(line, P::kDepth);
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
          if constexpr (P::kBits == 4 && kBias == 0) {
            *word = fields[part] * (1.0F / (1 << place_of(part) % 16));
          } else if constexpr (kSame<Packed, i16>) {
            for (int slot = 0; slot < kPerWord; ++slot) word[slot] = fields[field_of(part, slot)];
          } else {
            store(word, load<Word>(fields + field_of(part, 0)));
          }
        }
      }
    }
    if constexpr (kScaled) {
#pragma GCC unroll 1
      for (int group = 0; group < kGroups; ++group) {
        f32 total = 0;
#pragma omp simd reduction(+ : total)
        for (int k = 0; k < kGroup; ++k) total += read(line, group * kGroup + k);
        reinterpret_cast<Sum*>(to.group_sums)[group] = total;
      }
    }
  }

  /// Columns past the last are the last again.
  static FLY_INLINE Block open(const Params& p, Scratch& s, int product, i64 tile, int columns,
                               int first, int strip) {
    Block block;
    for (int c = 0; c < kColumns; ++c) block.columns[c] = minimum(first + c * strip, columns - 1);
#pragma GCC unroll 1
    for (int c = 0; c < kColumns; ++c) {
      const i64 column = tile + block.columns[c];
      if constexpr (P::kRightInPlace) {
        block.lines[c] = static_cast<const char*>(P::right_at(p, product, 0, column, 0));
      } else {
        P::right(p, product, 0, column, 0, kLineBytes / sizeof(Stored),
                 reinterpret_cast<Stored*>(s.lines[c]));
        block.lines[c] = reinterpret_cast<const char*>(s.lines[c]);
      }
    }
    return block;
  }

  /// The scale of each lane in a round.
  template <int... I>
  static FLY_INLINE Sums scales_of(const Sums* scales, int round, Numbers<I...>) {
    const Sum* from = reinterpret_cast<const Sum*>(scales) + round * kGroupsPerRound;
    if constexpr (kGroupsPerRound == 1) return *from - Sums{};
    const Sums each = load<Sums>(from);
    return __builtin_shufflevector(each, each, (I * kGroupsPerRound / kLanes)...);
  }

  template <bool IsWhole>
  static FLY_INLINE void add_step(Sums (&sums)[kRows][kColumns], const Row* left,
                                  const Block& block, int step) {
    Words words[kColumns] = {};
#pragma GCC unroll 4
    for (int c = 0; c < kColumns; ++c) {
      const char* from = block.lines[c] + step * kBytes;
      __builtin_prefetch(from + kBytesAhead, 0, 2);
      Words loaded = {};
      __builtin_memcpy(&loaded, from, IsWhole ? kBytes : kLineBytes % kBytes);
      if constexpr (kBytes > 16) asm("" : "+v"(loaded));  // Or GCC loads it again for each part.
      words[c] = loaded;
    }
    // Neighbouring instructions add to different sums, so none waits for the last.
#pragma GCC unroll 32
    for (int i = 0; i < kParts * kColumns; ++i) {
      const int part = i / kColumns, c = i % kColumns;
      const Words right = part_from(words[c], part);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) Kit::add(sums[r][c], right, left[r].parts[step][part]);
    }
  }

  static FLY_INLINE void multiply(const Scratch& s, const Block& block, int row, Sum* results) {
    const Row* left = s.left + row;
    Sums totals[kRows][kColumns] = {};
    const auto add_round = [&]<bool IsWhole>(int round) __attribute__((always_inline)) {
      Sums sums[kRows][kColumns] = {};
      constexpr int kCount = IsWhole ? kRound : kWholeSteps % kRound;
#pragma GCC unroll 1
      for (int i = 0; i < kCount; ++i) add_step<true>(sums, left, block, round * kRound + i);
      if constexpr (!IsWhole) add_step<false>(sums, left, block, kWholeSteps);
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kColumns; ++i) {
        const int r = i / kColumns, c = i % kColumns;
        if constexpr (kScaled) {
          totals[r][c] += sums[r][c] * scales_of(s.scales[block.columns[c]], round, UpTo<kLanes>());
        } else {
          totals[r][c] = sums[r][c];
        }
      }
    };
#pragma GCC unroll 1
    for (int round = 0; round < kWholeSteps / kRound; ++round)
      add_round.template operator()<true>(round);
    if constexpr (kWholeSteps < kSteps) add_round.template operator()<false>(kWholeSteps / kRound);

#pragma GCC unroll 16
    for (int i = 0; i < kRows * kColumns; ++i) {
      const int r = i / kColumns, c = i % kColumns;
      Sum& result = results[r * P::kTileColumns + block.columns[c]];
      if constexpr (kIsFloat<Sum>) {
#pragma GCC unroll 1
        for (int v = 0; kScaled && v < kGroupVectors; ++v) {
          const Sums shifts = s.shifts[block.columns[c]][v];
          totals[r][c] += shifts == 0 ? Sums{} : shifts * left[r].group_sums[v];
        }
        result = sum_of(totals[r][c]);
      } else {
        result = sum_of(Words(totals[r][c])) + left[r].start;
      }
    }
  }
};

}  // namespace fly

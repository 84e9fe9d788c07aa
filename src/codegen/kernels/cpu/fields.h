// A word of B holds several "fields": codes of 4 or 8 bits, or plain numbers. Shifts and masks,
// which move nothing between lanes, unpack a vector of words into "parts" that the dot-product
// instruction takes.
#pragma once

#include "cpu/vector.h"

namespace fly {

template <class P>
concept WithFields = requires(typename P::Params p, i64 place) {
  typename P::Stored;  // The type of B's elements in memory: words, for int4.
  P::kBits;            // Of a field.
  P::kHasTable;        // Then a field is a place in a table of 16 numbers.
  requires !P::kHasTable || requires { P::table_entry(p, place); };
  P::kIsE2M1;  // Its bits and its order are those of `Codes::E2M1` in graph/heavy.h.
};

/// Its parts are vectors of `Packed`.
template <WithFields P, class Packed>
struct Fields {
  using Simd = Dot<P>;
  using Words = typename Simd::Words;
  using AccVector = typename Simd::AccVector;

  static constexpr int kLanes = Simd::kLanes, kBytes = P::kVectorBytes;
  /// field = nibble + kBias. At 128 the ulp of bf16 is 1: bits(128) | nibble = 128 + nibble.
  static constexpr int kBias = P::kBits == 4 && kSame<Packed, bf16> ? 128 : 0;
#ifdef __AVX2__
  static constexpr bool kPermutes = true;
#else
  static constexpr bool kPermutes = false;
#endif

  struct Table {
    AccVector vectors[16 / kLanes];
  };

  static FLY_INLINE Table table_of(const typename P::Params& p) {
    Table table = {};
    if constexpr (P::kHasTable) {
      for (int i = 0; i < 16; ++i) table.vectors[i / kLanes][i % kLanes] = P::table_entry(p, i);
    }
    return table;
  }

  /// Where in its word an int4 code lies. The order of the nibbles is 0, 2, 4, 6, 1, 3, 5, 7.
  static constexpr int bit_of(int field) { return (field / 2 + field % 2 * 4) * 4; }

  /// By each lane's remainder of `Entries`, which is 8 or 16.
  template <int Entries>
  static FLY_INLINE AccVector look_up(const Table& table, Words codes) {
    const auto permuted = [&](AccVector entries) {
#ifdef __AVX2__
      asm("vpermps %0, %1, %0" : "+v"(entries) : "v"(codes));
#endif
      return entries;
    };
    if constexpr (kPermutes && kLanes >= Entries) {
      if constexpr (kLanes > Entries) codes %= Entries;
      return permuted(table.vectors[0]);
    } else if constexpr (kPermutes && kLanes == 8) {
      return Vector<i32, kBytes>(codes << 28) < 0 ? permuted(table.vectors[1])
                                                  : permuted(table.vectors[0]);
    } else {
      AccVector found;
      codes %= Entries;
      for (int lane = 0; lane < kLanes; ++lane)
        found[lane] = table.vectors[codes[lane] / kLanes][codes[lane] % kLanes];
      return found;
    }
  }

  static FLY_INLINE Words unpack(Words words, int part, const Table& table) {
    using Integers = Vector<i32, kBytes>;
    if constexpr (P::kBits == 8 * sizeof(Packed)) {
      return Simd::with_offset(words);
    } else if constexpr (P::kIsE2M1) {
      const int run = part / 2, half = part % 2 * 16;
      const Words signs = words << (19 - (run + 3) % 4 - half) & 0x80000000;
      return Words(look_up<8>(table, words >> ((18 - run * 3) % 12 + half))) | signs;
    } else if constexpr (P::kHasTable) {
      return Words(look_up<16>(table, words >> 4 * part));
    } else if constexpr (kSame<typename P::Stored, e4m3>) {
      // The exponent's four bits become the lowest of float32's. The factor corrects its bias.
      return Words(AccVector(Words(Integers(words << (24 - 8 * part)) >> 4) & 0x87f00000) *
                   0x1p120F);
    } else if constexpr (kBias != 0) {
      constexpr u32 kBiasBits = 0x43004300;  // 128 in bf16, twice.
      return (words >> 4 * part & 0x000f000f) | kBiasBits;
    } else if constexpr (P::kBits == 4) {
      // This gives nibble * 2^(bit % 16), which saves a shift. The caller divides by that factor.
      const Words half = part % 2 == 0 ? words : words >> 16;
      return Words(__builtin_convertvector(Integers(half & 15U << bit_of(part) % 16), AccVector));
    } else if constexpr (P::kBits == 16) {  // bf16 to f32.
      return part == 0 ? words << 16 : words & 0xffff0000;
    } else if constexpr (kSame<Packed, i16>) {  // int8 to int16.
      return Words(Vector<i16, kBytes>(words << (8 - 8 * part)) >> 8);
    } else {  // int8 to f32.
      return Words(__builtin_convertvector(Integers(words << (24 - 8 * part)) >> 24, AccVector));
    }
  }
};

}  // namespace fly

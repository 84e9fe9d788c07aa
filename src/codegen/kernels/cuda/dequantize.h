// Dequantizes 4-bit and 8-bit weights to f16 or bf16, two at a time and without `cvt` instructions.
//
// A "code" is a quantized weight's integer. An int4 code is stored as nibble = code - kCodeBase.
// A word holds its eight in the order 0, 2, 4, 6, 1, 3, 5, 7, so one mask takes two neighbours.
// See `OperandFormat` in graph/heavy.h for the other formats.
#pragma once

#include "cuda/common.h"

namespace fly {

enum class Format { Unquantized, Int8, Int4, Table, E4M3, E2M1 };
template <Format F>
constexpr bool kIsNibbles = F == Format::Int4 || F == Format::Table || F == Format::E2M1;

/// Unlike `__byte_perm`, it takes bit 3 of a selector, which spreads the byte's sign over it.
FLY_INLINE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

/// The `pair`-th two of eight bytes, each sign-extended to 16 bits.
FLY_INLINE u32 spread_bytes(u32 low, u32 high, u32 pair) {
  return permute_bytes(low, high, 0x9180 + pair * 0x2222);
}

/// Arithmetic on an f16x2 or bf16x2 register. There are two ways to turn an integer i into a float:
///
///   magic number  `kMagic` is the power of two whose ulp is 1, so bits(kMagic) | i = kMagic + i.
///   subnormal     Taken as bits, i < 256 is the float i * 2^-24 in f16, and i * 2^-133 in bf16.
///                 Times the type's largest power of two, that is i / 2^kSubnormalShift.
template <class Half>
struct Half2 {
  static constexpr bool kIsBf16 = kSame<Half, bf16>;
  static constexpr u32 kOnes = kIsBf16 ? 0x3f803f80 : 0x3c003c00;
  static constexpr f32 kMagic = kIsBf16 ? 128 : 1024;
  static constexpr u32 kMagicBits = kIsBf16 ? 0x43004300 : 0x64006400;
  static constexpr int kMaxExponent = kIsBf16 ? 127 : 15;
  static constexpr int kSubnormalShift = (kIsBf16 ? 133 : 24) - kMaxExponent;

  static FLY_INLINE u32 broadcast(f32 x) { return pair_of<Half>(x, x); }
  static FLY_INLINE u32 broadcast_low(u32 pair) { return __byte_perm(pair, 0, 0x1010); }
  static FLY_INLINE u32 broadcast_high(u32 pair) { return __byte_perm(pair, 0, 0x3232); }

  /// `broadcast(2^exponent)`, as a compile-time constant.
  static constexpr u32 power_of_two(int exponent) {
    return kOnes + exponent * (kIsBf16 ? 0x00800080 : 0x04000400);
  }

  static FLY_INLINE u32 fma(u32 a, u32 b, u32 c) {
    if constexpr (kIsBf16) {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    } else {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    }
    return a;
  }

  static FLY_INLINE u32 add(u32 a, u32 b) { return fma(a, kOnes, b); }

  /// `(bits & mask) | set`, in one LOP3.
  static FLY_INLINE u32 and_or(u32 bits, u32 mask, u32 set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
    return bits;
  }

  // These convert the `pair`-th two integers of a word.

  /// kMagic + nibble.
  static FLY_INLINE u32 from_int4_plus_magic(u32 word, int pair) {
    return and_or(word >> (4 * pair), 0x000f000f, kMagicBits);
  }

  /// nibble / 2^kSubnormalShift + addend. A byte's high nibble needs no shift, since a factor that
  /// is 16 times smaller makes up for its place.
  static FLY_INLINE u32 from_int4_divided(u32 word, int pair, u32 addend) {
    const int place = pair % 2 * 4;
    return fma((word >> (pair / 2 * 8)) & (0x000f000f << place), power_of_two(kMaxExponent - place),
               addend);
  }

  /// The two e2m1 numbers that a word has of the `run`-th 8. In bf16, the first two runs need only
  /// one shift and one mask each.
  static FLY_INLINE u32 from_e2m1(u32 word, int run) {
    constexpr int kPlace = kIsBf16 ? 6 : 9;  // Of the mantissa's highest bit.
    constexpr u32 kMagnitudes = 0x00070007 << kPlace, kSigns = 0x80008000;
    const int up = kPlace - (18 - run * 3) % 12, signs_up = 3 - (run + 3) % 4;
    const u32 moved = up >= 0 ? word << up : word >> -up;
    const u32 bits = up == signs_up ? moved & (kMagnitudes | kSigns)
                                    : and_or(moved, kMagnitudes, word << signs_up & kSigns);
    return fma(bits, power_of_two(kMaxExponent - 1), kSigns);
  }

  /// The numbers that two codes from `spread_bytes` stand for.
  template <Format F>
  static FLY_INLINE u32 from_spread_bytes(u32 spread) {
    // The exponent's four bits become the lowest of the wider one. A factor corrects its bias.
    if constexpr (F == Format::E4M3)
      return fma(kIsBf16 ? spread << 4 & 0x87f087f0 : spread << 7 & 0xbf80bf80,
                 power_of_two(kMaxExponent - 7), 0x80008000);
    // bf16 has 7 bits of mantissa: (128 + the low 7 bits) - (the sign bit ? 256 : 128).
    if constexpr (kIsBf16)
      return add(and_or(spread, 0x007f007f, kMagicBits),
                 and_or(spread, 0x00800080, kMagicBits | 0x80008000));
    // Flipping the sign bit adds 128: (kMagic + 128 + byte) - (kMagic + 128).
    return add((spread & 0x00ff00ff) ^ (kMagicBits | 0x00800080), broadcast(-kMagic - 128));
  }

  /// The signed byte itself.
  static FLY_INLINE u32 from_int8(u32 word, int pair) {
    return from_spread_bytes<Format::Int8>(spread_bytes(word, 0, pair));
  }

  /// byte / kInt8Divisor. In bf16 that takes one instruction fewer than `from_int8`.
  static constexpr f32 kInt8Divisor = kIsBf16 ? 1 << kSubnormalShift : 1;
  static FLY_INLINE u32 from_int8_divided(u32 word, int pair) {
    if constexpr (!kIsBf16) return from_int8(word, pair);
    return fma(__byte_perm(word ^ 0x80808080, 0, pair == 0 ? 0x4140 : 0x4342), broadcast(0x1p127F),
               broadcast(-128 / kInt8Divisor));
  }
};

/// weight = (code - zero_point) * scale + offset
struct QuantParams {
  f32 zero_point, scale, offset;
};

/// How B is quantized.
template <class P>
concept WithQuantizedB =
    requires(const typename P::Params& p, Index batch, Index column, Index group) {
      typename P::Dequantized;  // The type of the weights that the codes stand for.
      P::kFormat;               // A `Format`.
      P::kGroups;               // Quantization groups in a column, or 0 if it is unquantized.
      P::kCodeBase;             // What was subtracted from int4 codes to make them unsigned.
      P::kHasZeroPoints;        // Otherwise all are 0.
      P::kHasSmallZeroPoints;   // All are integers within 100 of `kCodeBase`.
      P::kHasScales;            // Otherwise all are 1, and there are no offsets.
      P::kHasWideScales;        // They have more bits than `Dequantized`. Never with offsets.
      P::kHasOffsets;           // Otherwise all are 0.
      // A group's `QuantParams` in two parts, so that many loads can be in flight: the loads, which
      // give a `QuantInputs`, and the arithmetic on them.
      requires P::kGroups == 0 || requires {
        P::quant_params(p, P::load_quant_inputs(p, batch, column, group));
      };
      requires P::kFormat != Format::Table || requires { P::table_entry(p, group); };
    };

/// The 16 numbers of `Format::Table`, as planes of their low and high bytes, which `prmt` can
/// index.
template <WithQuantizedB P>
class CodeTable {
 public:
  /// Whole warps must call it.
  FLY_INLINE explicit CodeTable(const typename P::Params& p) {
    if constexpr (P::kFormat == Format::Table) {
      const u32 own =
          Half2<typename P::Dequantized>::broadcast(P::table_entry(p, threadIdx.x % 16));
      const u32 two = permute_bytes(own, shuffle(own, threadIdx.x % 32 ^ 1), 0x5140);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 first = shuffle(two, 4 * i), second = shuffle(two, 4 * i + 2);
        low_[i] = permute_bytes(first, second, 0x5410),
        high_[i] = permute_bytes(first, second, 0x7632);
      }
    }
  }

  /// The first or the second two numbers of the four codes in the low half of `codes`. The two
  /// calls share all but their last instruction.
  FLY_INLINE u32 pair(u32 codes, int which) const {
    const u32 within_8 = codes & 0x7777, by_bit_3 = (codes >> 1 & 0x4444) | 0x3210;
    const auto look_up = [&](const u32(&plane)[4]) {
      return permute_bytes(permute_bytes(plane[0], plane[1], within_8),
                           permute_bytes(plane[2], plane[3], within_8), by_bit_3);
    };
    return permute_bytes(look_up(low_), look_up(high_), which == 0 ? 0x5140 : 0x7362);
  }

 private:
  u32 low_[4], high_[4];
};

/// One group's quantization parameters, in one or two words.
template <WithQuantizedB P>
class Dequantizer {
  using Half = typename P::Dequantized;
  using H2 = Half2<Half>;
  static constexpr bool kIsInt4 = P::kFormat == Format::Int4;
  /// kMagic + nibble = code + kBias
  static constexpr f32 kBias = H2::kMagic - P::kCodeBase;
  /// If zero_point + kBias is exact in `Half`, one subtraction takes off both.
  static constexpr bool kFoldsBias = kIsInt4 && P::kHasSmallZeroPoints;
  static constexpr int kWords = P::kHasOffsets || P::kHasWideScales ? 2 : 1;

 public:
  Dequantizer() = default;
  FLY_INLINE explicit Dequantizer(QuantParams params) {
    words_[0] = pair_of<Half>(-params.zero_point - (kFoldsBias ? kBias : 0), params.scale);
    if constexpr (P::kHasOffsets) words_[1] = H2::broadcast(params.offset);
    if constexpr (P::kHasWideScales)
      words_[1] = H2::broadcast(params.scale - cast<Half>(params.scale));
  }

  /// The parameters that apply to the stored nibbles, in place of the codes.
  FLY_INLINE QuantParams for_nibbles() const {
    const Pack<Half, 2 * kWords> halves = reinterpret<Pack<Half, 2 * kWords>>(*this);
    return {.zero_point = -halves[0] - (kFoldsBias ? H2::kMagic : P::kCodeBase),
            .scale = scale(),
            .offset = halves[2 * kWords - 1]};
  }

  /// The `pair`-th two weights of a chunk. Unless they are `Scaled`, the caller multiplies its
  /// accumulators by `accumulator_scale`.
  template <bool Scaled>
  FLY_INLINE u32 weights(const u32 (&chunk)[4], int pair, const CodeTable<P>& table) const {
    if constexpr (P::kFormat == Format::Unquantized) {
      return chunk[pair];
    } else if constexpr (kFoldsBias && !Scaled) {
      // With s = kSubnormalShift, kMagic / 2^s = 2 in both types. So
      // addend = -(zero_point + kBias) / 2^s + 2 = (kCodeBase - zero_point) / 2^s.
      const u32 addend = H2::fma(H2::broadcast_low(words_[0]),
                                 H2::power_of_two(-H2::kSubnormalShift), H2::power_of_two(1));
      return H2::from_int4_divided(chunk[pair / 4], pair % 4, addend);
    } else if constexpr (kIsInt4) {
      return dequantized<Scaled>(H2::from_int4_plus_magic(chunk[pair / 4], pair % 4));
    } else if constexpr (P::kFormat == Format::E2M1) {
      return dequantized<Scaled>(H2::from_e2m1(chunk[pair % 4], pair / 4));
    } else if constexpr (P::kFormat == Format::Table) {
      return dequantized<Scaled>(table.pair(chunk[pair / 4] >> (pair % 4 / 2 * 16), pair % 2));
    } else {
      return dequantized<Scaled>(
          H2::template from_spread_bytes<P::kFormat>(spread_bytes(chunk[pair / 2], 0, pair % 2)));
    }
  }

  /// From two codes as numbers, or for int4 from kMagic + nibble.
  template <bool Scaled>
  FLY_INLINE u32 dequantized(u32 two) const {
    if constexpr (kIsInt4 && !kFoldsBias) two = H2::add(two, H2::broadcast(-kBias));
    if constexpr (kFoldsBias || P::kHasZeroPoints) two = H2::add(two, H2::broadcast_low(words_[0]));
    if constexpr (!Scaled || !P::kHasScales) return two;
    const u32 second = kWords == 1 ? 0 : words_[kWords - 1];
    return H2::fma(two, H2::broadcast_high(words_[0]),
                   P::kHasWideScales ? H2::fma(two, second, 0) : second);
  }

  FLY_INLINE f32 accumulator_scale() const {
    return scale() * (kFoldsBias ? 1 << H2::kSubnormalShift : 1);
  }

 private:
  FLY_INLINE f32 scale() const {
    const Pack<Half, 2 * kWords> halves = reinterpret<Pack<Half, 2 * kWords>>(*this);
    return P::kHasWideScales ? halves[1] + halves[2 * kWords - 1] : halves[1];
  }

  /// The first holds the negated zero point and the scale. The second holds, twice, the offset or
  /// what a wide scale lost by rounding.
  u32 words_[kWords];
};

}  // namespace fly

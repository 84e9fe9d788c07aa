// Turns integer codes into pairs of half-precision numbers, without conversion instructions: a
// small integer in the low bits of the right power of two is that power plus the integer.
#pragma once

#include "cuda/common.h"

namespace fly {

enum class Packing { None, Bytes, Nibbles };

template <class Half>
struct Pairs {
  static constexpr bool kIsBrain = kSame<Half, bf16>;
  static constexpr u32 kOnes = kIsBrain ? 0x3f803f80 : 0x3c003c00;
  static constexpr u32 kPowers = kIsBrain ? 0x43004300 : 0x64006400;
  static constexpr f32 kPower = kIsBrain ? 128 : 1024;

  static FLY_INLINE u32 twice(f32 x) { return pair_of<Half>(x, x); }

  /// Unlike `twice`, this is a constant to the compiler.
  static constexpr u32 powers_of_two(int exponent) {
    return kOnes + exponent * (kIsBrain ? 0x00800080 : 0x04000400);
  }

  static FLY_INLINE u32 multiply_add(u32 a, u32 b, u32 c) {
    if constexpr (kIsBrain) {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    } else {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    }
    return a;
  }

  static FLY_INLINE u32 add(u32 a, u32 b) { return multiply_add(a, kOnes, b); }

  /// `(bits & mask) | set`, in one instruction.
  static FLY_INLINE u32 masked(u32 bits, u32 mask, u32 set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
    return bits;
  }

  /// The `pair`-th two codes of a word, each plus `kPower`.
  static FLY_INLINE u32 raised_nibbles(u32 word, int pair) {
    return masked(word >> (4 * pair), 0x000f000f, kPowers);
  }

  /// The low byte of a `Half` counts in equal steps, so both its nibbles can be taken where they
  /// are. The largest power of two raises the lower one's step to `2^-kNibbleShift`.
  static constexpr int kLargestExponent = kIsBrain ? 127 : 15, kNibbleShift = kIsBrain ? 6 : 9;
  /// The `pair`-th two codes of a word, divided by `2^kNibbleShift`, plus `addend`.
  static FLY_INLINE u32 shrunk_nibbles(u32 word, int pair, u32 addend) {
    const int place = pair % 2 * 4;
    return multiply_add((word >> (pair / 2 * 8)) & (0x000f000f << place),
                        powers_of_two(kLargestExponent - place), addend);
  }

  static FLY_INLINE u32 bytes(u32 word, int pair) {
    const u32 spread = __byte_perm(word, 0, pair == 0 ? 0x4140 : 0x4342);
    // bf16 has room for seven bits. The sign bit then chooses between taking off 128 and 256.
    if constexpr (kIsBrain)
      return add(masked(spread, 0x007f007f, kPowers),
                 masked(spread, 0x00800080, kPowers | 0x80008000));
    return add(spread ^ (kPowers | 0x00800080), twice(-kPower - 128));
  }

  /// The same, divided by `kShrinking`, in one instruction fewer. The low byte of a bf16 counts in
  /// steps of 2^-133, which one product can raise only to 2^-6.
  static constexpr f32 kShrinking = kIsBrain ? 64 : 1;
  static FLY_INLINE u32 shrunk_bytes(u32 word, int pair) {
    if constexpr (!kIsBrain) return bytes(word, pair);
    return multiply_add(__byte_perm(word ^ 0x80808080, 0, pair == 0 ? 0x4140 : 0x4342),
                        twice(0x1p127F), twice(-128 / kShrinking));
  }
};

/// What makes a code a weight: `(code - zero) * scale + offset`.
struct Factors {
  f32 zero, scale, offset;
};

/// The factors of one group of weights, in the form that decoding wants.
template <class P>
class Decoder {
  using Element = typename P::Weight;
  using Two = Pairs<Element>;
  static constexpr bool kIsNibbles = P::kPacking == Packing::Nibbles;
  static constexpr f32 kExcess = Two::kPower - P::kBase;
  static constexpr bool kSubtractsOnce = kIsNibbles && P::kHasSmallWholeZeros;
  /// The second holds the offset, or what rounding took from a wider scale.
  static constexpr int kWords = P::kHasOffsets || P::kHasWideScales ? 2 : 1;

 public:
  Decoder() = default;
  FLY_INLINE explicit Decoder(Factors factors) {
    words_[0] = pair_of<Element>(-factors.zero - (kSubtractsOnce ? kExcess : 0), factors.scale);
    if constexpr (P::kHasOffsets) words_[1] = Two::twice(factors.offset);
    if constexpr (P::kHasWideScales)
      words_[1] = Two::twice(factors.scale - cast<Element>(factors.scale));
  }

  FLY_INLINE f32 scale() const {
    const Pack<Element, 2 * kWords> halves = reinterpret<Pack<Element, 2 * kWords>>(*this);
    return P::kHasWideScales ? halves[1] + halves[2 * kWords - 1] : halves[1];
  }

  /// For nibbles as they are stored, less `P::kBase`.
  FLY_INLINE Factors of_stored_codes() const {
    const Pack<Element, 2 * kWords> halves = reinterpret<Pack<Element, 2 * kWords>>(*this);
    return {-halves[0] - (kSubtractsOnce ? Two::kPower : P::kBase), scale(),
            halves[2 * kWords - 1]};
  }

  FLY_INLINE f32 scale_of_sums() const {
    return scale() * (kSubtractsOnce ? 1 << Two::kNibbleShift : 1);
  }

  /// The `pair`-th two weights of 16 bytes of codes. Unless `Scaled`, the caller multiplies its
  /// sums by `scale_of_sums`.
  template <bool Scaled>
  FLY_INLINE u32 weights(const u32 (&codes)[4], int pair) const {
    if constexpr (P::kPacking == Packing::None) {
      return codes[pair];
    } else if constexpr (kSubtractsOnce && !Scaled) {
      const u32 addend = Two::multiply_add(__byte_perm(words_[0], 0, 0x1010),
                                           Two::powers_of_two(-Two::kNibbleShift),
                                           Two::powers_of_two(1));  // Takes `kPower` back out.
      return Two::shrunk_nibbles(codes[pair / 4], pair % 4, addend);
    } else {
      u32 two = kIsNibbles ? Two::raised_nibbles(codes[pair / 4], pair % 4)
                           : Two::bytes(codes[pair / 2], pair % 2);
      if constexpr (kIsNibbles && !kSubtractsOnce) two = Two::add(two, Two::twice(-kExcess));
      if constexpr (kSubtractsOnce || P::kHasZeros)
        two = Two::add(two, __byte_perm(words_[0], 0, 0x1010));
      if constexpr (!Scaled || !P::kHasScales) return two;
      const u32 second = kWords == 1 ? 0 : words_[kWords - 1];
      return Two::multiply_add(two, __byte_perm(words_[0], 0, 0x3232),
                               P::kHasWideScales ? Two::multiply_add(two, second, 0) : second);
    }
  }

 private:
  u32 words_[kWords];
};

}  // namespace fly

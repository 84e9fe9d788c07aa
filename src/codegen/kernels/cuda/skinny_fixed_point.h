// The skinny GEMM's engine for W4A16 with M <= 2. It turns A into block fixed point, once, so that
// the integer tensor cores can take the packed weights with next to no unpacking.
//
// A block is one step of a row: 256 elements. With a power of two `unit` such that all |a| < 2^21
// unit, the two elements that go with the low and the high nibble of a byte of B become
//
//   q_lo = round(a_lo / unit),  q_hi = round(a_hi / (16 unit)),
//
// which are off by at most 2^-17 of the block's largest element. As byte = c_lo + 16 c_hi,
//
//   (c_lo a_lo + c_hi a_hi) / unit = byte * q_hi + c_lo * (q_lo - q_hi),
//
// so one MMA takes the bytes as they are, and another takes them masked. Both factors are split
// into three int8 limbs, l0 + 2^8 l1 + 2^16 l2. Those take the MMA's columns 0 to 2 for the first
// row and 4 to 6 for the second, which so small an M would leave empty. Zero points and offsets
// need only sum(a), as in skinny_w4a8.h.
#pragma once

#include "cuda/skinny_scales.h"

namespace fly {

/// A in shared memory: a plane of K bytes for each row and limb, and then the blocks' `Scaling`s.
/// In a plane, a block is 128 limbs of q_hi and then 128 of q_lo - q_hi, in the order of B's bytes.
template <class P>
class FixedPointA {
  using Params = typename P::Params;
  using Chunk = Pack<typename P::Element, 8>;
  static constexpr int kPlanePitch = P::kK + 16;  ///< Padded against bank conflicts.

 public:
  static constexpr int kBlockK = 256, kLimbs = 3;
  /// The parts of a block that lie in different quantization groups.
  static constexpr int kMaxParts = 2, kParts = P::kK / P::kGroups % kBlockK == 0 ? 1 : kMaxParts;
  static constexpr int kRowParts = P::kK / kBlockK * kParts;

  /// Each part has two. Even lanes accumulate limbs 0 and 1, and take {unit, sum(a)}. Odd lanes
  /// accumulate limb 2, and take {2^16 unit, 0}.
  struct Scaling {
    f32 unit, sum;
  };

  /// It reserves `kMaxParts`, so that the size does not depend on the groups.
  static constexpr int kBytes =
      P::kMaxM * (kLimbs * kPlanePitch + P::kK / kBlockK * kMaxParts * 2 * sizeof(Scaling));

  FLY_INLINE FixedPointA(char* memory, u32 /*warp*/) : memory_(memory) {}

  /// Converts one block. A whole warp calls it, each lane with the 8 elements from `k` on.
  FLY_INLINE void put(int m, u32 k, const Chunk& values) const {
    f32 largest = 0x1p-95F;  // A floor, which keeps `unit` and its inverse normal numbers.
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = maximum(largest, ::fabsf(values[i]));
    // With the biased exponent e, all |a| < 2^(e - 126), so unit = 2^(e - 126 - 21). An infinity or
    // a NaN in the block makes it NaN.
    constexpr u32 kExponentBias = 127, kUnitShift = 20;
    const u32 e = __reduce_max_sync(kFullMask, __float_as_uint(largest)) >> 23;
    const f32 inverse = __uint_as_float((2 * kExponentBias + kUnitShift - e) << 23),
              unit = __uint_as_float(e == 255 ? 0x7fc00000 : (e - kUnitShift) << 23);

    // The float with these bits has an ulp of 1, so bits(x + that) = kMagic + round(x). The low
    // three bytes of kMagic + q are l0 + 0x80, l1 + 0x80 and l2 + 0x40.
    constexpr u32 kMagic = 0x4b408080;
    u32 biased[2][4];                     // kMagic + q_hi, and kMagic + q_lo - q_hi.
    u32 sum = 0 - 4 * (1 + 16) * kMagic;  // Ends as the sum of q_lo + 16 q_hi over four bytes.
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      const int element = byte % 2 * 4 + byte / 2;  // A word's nibbles are 0, 2, 4, 6, 1, 3, 5, 7.
      const u32 low = __float_as_uint(
                    multiply_add(values[element], inverse, __uint_as_float(kMagic))),
                high = __float_as_uint(
                    multiply_add(values[element + 2], inverse * 0.0625F, __uint_as_float(kMagic)));
      biased[0][byte] = high, biased[1][byte] = low - high + kMagic;
      sum += low + 16 * high;
    }
#pragma unroll
    for (int term = 0; term < 2; ++term) {
      // Transposes four numbers into a word for each limb, all of whose bytes are 0x80 too large.
      const u32* q = biased[term];
      const u32 first = __byte_perm(q[0], q[1], 0x5140), second = __byte_perm(q[2], q[3], 0x5140);
      const u32 limbs[kLimbs] = {
          __byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632),
          __byte_perm(__byte_perm(q[0], q[1], 0x62), __byte_perm(q[2], q[3], 0x62), 0x5410) +
              0x40404040};
#pragma unroll
      for (int limb = 0; limb < kLimbs; ++limb)
        *reinterpret_cast<u32*>(plane(m, limb) + k / kBlockK * kBlockK + term * 128 +
                                threadIdx.x % 32 * 4) = limbs[limb] ^ 0x80808080;
    }
    const u32 lanes_of_part = kParts == 1 ? kFullMask : 0xffff << (threadIdx.x & 16);
    const f32 part_sum = to_f32(i32(__reduce_add_sync(lanes_of_part, sum))) * unit;
    if (threadIdx.x % (32 / kParts) == 0)
      store(scalings(m, k / (kBlockK / kParts)), pack<f32, 4>({unit, part_sum, unit * 65536, 0}));
  }

  /// Loads and converts all of A, and calls `overlap` while the loads are in flight.
  template <class Overlap>
  FLY_INLINE void load_from_global(const Params& p, const SkinnyCursor<P>&, Overlap overlap) const {
    constexpr int kRowChunks = SkinnyShape<P>::kChunksA;
    Chunk chunks[ceil_div(P::kMaxM * kRowChunks, P::kThreads)];
    const auto for_own_chunks = [&](auto visit) {
#pragma unroll
      for (u32 first = 0; first < P::kMaxM * kRowChunks; first += P::kThreads) {
        const u32 i = first + threadIdx.x;
        if (i < P::m(p) * kRowChunks)
          visit(chunks[first / P::kThreads], i / kRowChunks, i % kRowChunks);
      }
    };
    for_own_chunks([&](Chunk& own, u32 m, u32 chunk) {
      own = P::A::gather(p, SkinnyShape<P>::batch(p), m, chunk);
    });
    overlap();
    for_own_chunks([&](Chunk& own, u32 m, u32 chunk) { put(m, chunk * 8, own); });
  }

  FLY_INLINE char* plane(int m, int limb) const {
    return memory_ + (m * kLimbs + limb) * kPlanePitch;
  }
  FLY_INLINE Scaling* scalings(int m, u32 part) const {
    return reinterpret_cast<Scaling*>(plane(P::kMaxM, 0)) + (m * kRowParts + part) * 2;
  }

 private:
  char* memory_;
};

/// Until `finish`, acc[0][0] and acc[0][2] hold this lane's limbs of its two columns' results, for
/// the row lane / 2 % 2.
template <class P>
class FixedPointEngine {
  using TileAcc = typename SkinnyShape<P>::TileAcc;

 public:
  using StorageA = FixedPointA<P>;

  FLY_INLINE FixedPointEngine(const typename P::Params&, const StorageA& a, const SkinnyCursor<P>&)
      : a_(a) {}

  FLY_INLINE void multiply(TileAcc& acc, const WarpPipeline<P>& b, u32 stage,
                           const DequantizerTable<P>& table, const ThreadColumns& columns,
                           const SkinnyCursor<P>& at) const {
    if (!at.has_chunk(0)) return;
    constexpr int kParts = StorageA::kParts, kPartsPerGroup = StorageA::kRowParts / P::kGroups;
    const u32 block = at.first_chunk() / SkinnyShape<P>::kStepChunks;
    const Dequantizer<P>* const groups[2] = {table.of_column(columns.n[0]),
                                             table.of_column(columns.n[1])};
    const u32 lane = threadIdx.x % 32;
    // One `ldmatrix` takes 32 bytes of both terms. The MMA's columns 3 and 7 repeat limb 2.
    const char* limbs = a_.plane(lane / 4 % P::kMaxM, minimum<u32>(lane % 4, 2)) +
                        block * StorageA::kBlockK + lane / 16 * 128 + lane / 8 % 2 * 16;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      i32 terms[2][4] = {};
#pragma unroll
      for (int k = part * 4 / kParts; k < (part + 1) * 4 / kParts; ++k) {
        u32 bytes[4], a[4];
        ldmatrix<false>(bytes, b.ldmatrix_address(stage, k));
        ldmatrix<false>(a, limbs + k * 32);
        mma<u8>(terms[0], bytes, a[0], a[1]);
#pragma unroll
        for (u32& word : bytes) word &= 0x0f0f0f0f;
        mma<u8>(terms[1], bytes, a[2], a[3]);
      }
      const u32 row_part = block * kParts + part;
      const Pack<f32, 2> scaling =
          load<2>(&a_.scalings(lane / 2 % P::kMaxM, row_part)[lane % 2].unit);
      const f32 unit = scaling[0], row_sum = scaling[1];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const QuantParams params = groups[half][row_part / kPartsPerGroup].for_nibbles();
        const i32 dot =
            terms[0][2 * half] + terms[1][2 * half] +
            (terms[0][2 * half + 1] + terms[1][2 * half + 1]) * (lane % 2 == 0 ? 256 : 0);
        f32& total = acc[0][2 * half];
        total = multiply_add(multiply_add(-params.zero_point, row_sum, to_f32(dot) * unit),
                             params.scale, total);
        if constexpr (P::kHasOffsets) total = multiply_add(params.offset, row_sum, total);
      }
    }
  }

  /// Adds up the limbs, and moves both rows to the quad's first lane, as `TileAcc` has them.
  static FLY_INLINE void finish(TileAcc& acc) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      f32* rows = &acc[0][2 * half];
      rows[0] += __shfl_xor_sync(kFullMask, rows[0], 1);
      if (P::kMaxM > 1) rows[1] = __shfl_xor_sync(kFullMask, rows[0], 2);
    }
  }

 private:
  StorageA a_;
};

}  // namespace fly

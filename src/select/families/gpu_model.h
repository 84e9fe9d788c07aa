// What the cost models of the GPU's families share.
#pragma once

#include <algorithm>

#include "select/families/families.h"

namespace flyback::select {

/// Into one SM, with all of them busy.
inline constexpr double kL2BytesPerCycle = 28;
/// In a kernel with TMA: static shared memory, which holds the mbarriers, padded to the alignment
/// of the dynamic part.
inline constexpr int64_t kStaticSharedBytes = 1 << 10;
/// The driver takes this of each block, so an SM has that much more than the largest block may use.
inline constexpr int64_t kDriverSharedBytes = 1 << 10;

inline double real(int64_t number) { return static_cast<double>(number); }

/// Whether a float32 GEMM takes three TF32 products of split operands (3xTF32). Those have a sixth
/// of half precision's rate. With a short K, splitting loses more than float32's own sums do.
inline bool splits_float32(const GemmProblem& problem, const Target& target) {
  const Chip::Flops& flops = target.chip().flops;
  return problem.a_dtype == DType::F32 && !problem.how.tf32 && problem.k.hint() >= 128 &&
         flops.half / 6 > 1.5 * flops.f32;
}

/// The time of a launch that takes this many cycles.
inline double seconds_of(double cycles, const Target& target) {
  return target.chip().launch_seconds() + cycles / target.chip().clock_hz;
}

/// The occupancy of blocks that each take this much shared memory and these many registers.
inline int64_t blocks_per_sm(const Target& target, int64_t shared_bytes, int64_t registers) {
  const int64_t sm_shared_bytes = target.shared_bytes + kDriverSharedBytes, sm_registers = 65536;
  return std::max<int64_t>(std::min(sm_shared_bytes / shared_bytes, sm_registers / registers), 1);
}

}  // namespace flyback::select

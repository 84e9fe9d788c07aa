// What `kernels/cuda/fft.h` supports.
#pragma once

#include <vector>

#include "base/dtype.h"
#include "base/target.h"

namespace flyback::select {

/// A block holds at most this many complex numbers, which fit in any GPU's shared memory.
inline constexpr int64_t kMostFftPoints = 8192;

/// The radix of each pass of a transform of `n` points, or none if no kernel takes it.
std::vector<int64_t> fft_radices(int64_t n, DType dtype, const Target& target,
                                 int least_passes = 1);

}  // namespace flyback::select

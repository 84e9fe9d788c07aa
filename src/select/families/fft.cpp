#include "select/families/fft.h"

#include <algorithm>

namespace flyback::select {
namespace {

/// A thread holds a whole butterfly in registers.
constexpr int64_t kLargestRadix = 20;

/// That many factors of `n`, none above `most`, with the largest as small as it can be.
std::vector<int64_t> factors_of(int64_t n, int count, int64_t most) {
  if (count == 1) return n > 1 && n <= most ? std::vector{n} : std::vector<int64_t>();
  for (int64_t largest = 2; largest <= most; ++largest) {
    if (n % largest != 0) continue;
    std::vector<int64_t> factors = factors_of(n / largest, count - 1, largest);
    if (factors.empty()) continue;
    factors.push_back(largest);
    return factors;
  }
  return {};
}

}  // namespace

std::vector<int64_t> fft_radices(int64_t n, DType dtype, const Target& target, int least_passes) {
  if (!target.is_cuda() || dtype != DType::F32 || n > kMostFftPoints) return {};
  for (int passes = least_passes; (1 << passes) <= n; ++passes) {
    std::vector<int64_t> radices = factors_of(n, passes, kLargestRadix);
    // With an even radix last, real data gives an exactly real Nyquist frequency.
    std::ranges::stable_partition(radices, [](int64_t radix) { return radix % 2 == 1; });
    if (!radices.empty()) return radices;
  }
  return {};
}

}  // namespace flyback::select

#include "base/overlap.h"

#include <cstdlib>
#include <map>

#include "base/util.h"

namespace flyback {
namespace {

constexpr int kMostTries = 100'000;

/// Stands for `step * x`, with x from 0 to `most`.
struct Term {
  int64_t step, most;
  int64_t rest_most = 0, rest_divisor = 0;  ///< Of the sum of the terms after it.
};

/// Whether the terms, largest step first, can add up to `sum`.
bool can_reach(std::span<const Term> terms, int64_t sum, int& tries) {
  if (terms.empty()) return sum == 0;
  const auto [step, most, rest_most, rest_divisor] = terms.front();
  if (sum % std::gcd(step, rest_divisor) != 0) return false;
  for (int64_t x = std::min(most, sum / step); x >= 0 && sum - x * step <= rest_most; --x) {
    if (++tries > kMostTries || can_reach(terms.subspan(1), sum - x * step, tries)) return true;
  }
  return false;
}

}  // namespace

Footprint::Extent Footprint::extent() const {
  const auto start = reinterpret_cast<uintptr_t>(first);
  Extent extent{start, start + element_bytes};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) return {start, start};
    (strides[axis] < 0 ? extent.begin : extent.end) +=
        static_cast<uintptr_t>(shape[axis] - 1) * strides[axis] * element_bytes;
  }
  return extent;
}

bool overlap(const Footprint& a, const Footprint& b) {
  const Footprint::Extent of_a = a.extent(), of_b = b.extent();
  if (std::max(of_a.begin, of_b.begin) >= std::min(of_a.end, of_b.end)) return false;
  // Counted up from the start of `a` and down from the end of `b`, a shared byte's two offsets add
  // up to the distance between those. Each axis of either tensor is one term of that sum.
  std::map<int64_t, int64_t> most_by_step = {{1, a.element_bytes + b.element_bytes - 2}};
  for (const Footprint* tensor : {&a, &b}) {
    for (size_t axis = 0; axis < tensor->shape.size(); ++axis) {
      if (tensor->shape[axis] == 1 || tensor->strides[axis] == 0) continue;
      most_by_step[std::abs(tensor->strides[axis]) * tensor->element_bytes] +=
          tensor->shape[axis] - 1;
    }
  }
  std::vector<Term> terms;
  int64_t rest_most = 0, rest_divisor = 0;
  for (const auto& [step, most] : most_by_step) {
    terms.insert(terms.begin(), {step, most, rest_most, rest_divisor});
    rest_most += step * most;
    if (most > 0) rest_divisor = std::gcd(rest_divisor, step);
  }
  int tries = 0;
  return can_reach(terms, static_cast<int64_t>(of_b.end - 1 - of_a.begin), tries);
}

}  // namespace flyback

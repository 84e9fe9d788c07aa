// Where the loops lie in a list of nests or kernels, and what that means for a buffer's life.
#pragma once

#include "loops/module.h"

namespace flyback::loops {

class LoopSpans {
 public:
  template <class Step>
  explicit LoopSpans(const std::vector<Step>& steps) {
    std::vector<int> open;
    for (int position = 0; position < std::ssize(steps); ++position) {
      if (std::holds_alternative<graph::LoopBegin>(steps[position].host)) open.push_back(position);
      if (!std::holds_alternative<Repeat>(steps[position].host)) continue;
      spans_.emplace_back(open.back(), position);
      open.pop_back();
    }
  }

  bool empty() const { return spans_.empty(); }

  /// What is used both inside a loop and outside it must live through all of the loop.
  void widen(int& first, int& last) const {
    for (const auto& [begin, end] : spans_) {
      if (first < begin && last > begin) last = std::max(last, end);
      if (first < end && last > end) first = std::min(first, begin);
    }
  }

 private:
  std::vector<std::pair<int, int>> spans_;  ///< Inner loops come first.
};

}  // namespace flyback::loops

// Spends the tuner's budget. Compiling a candidate takes far longer than timing it, so rivals go
// only to the kernels that take most of the program's time.
#pragma once

#include "compiler/assemble.h"

namespace flyback::compiler {

struct Contest {
  Choices::Class* leader;  ///< Its first `candidates` are timed.
  /// They have the leader's sizes and candidates, but another epilogue, say, and take its winner.
  std::vector<Choices::Class*> followers = {};
  double seconds = 0;  ///< Of all their kernels, by the model.
  size_t candidates = 1;
};

/// The longest first. They have at most `budget` rivals in all, and each has one at least.
std::vector<Contest> plan_contests(const schedule::Schedule& plan, Choices& choices, int budget);

}  // namespace flyback::compiler

// What must hold of loops. A failure is a bug in the stage that made them.
#pragma once

#include "loops/module.h"

namespace flyback::loops {

void verify(const Module& module);

/// Checks stores in the order in which they run, for nests and for kernels alike.
class StoreVerifier {
 public:
  /// `all` is every store that will be checked.
  StoreVerifier(const Module& module, std::span<const Store> all);

  /// `variables` has the `index_bit` of each loop variable that they may use.
  void check(std::span<const Store> stores, uint64_t variables);

 private:
  const Module& module_;
  std::vector<bool> awaits_its_write_;
};

}  // namespace flyback::loops

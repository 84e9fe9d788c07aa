// How a row kernel walks its columns: once for each level of reductions, and once more to store.
#pragma once

#include "codegen/printer.h"

namespace flyback::codegen {

struct Pass {
  std::vector<Scalar> reductions;
  std::vector<Store> stores;
  std::vector<Scalar> roots;    ///< What it computes for each column.
  std::vector<Scalar> carried;  ///< Those of its values that a later pass needs again.
};

struct Passes {
  std::vector<Pass> passes;
  std::vector<Store> row_stores;  ///< These follow the last pass.
};

bool varies_along_row(Scalar scalar);
Passes plan_passes(const loops::Pool& pool, const std::vector<Store>& stores);

/// A reduction's running result, in C++.
struct Accumulator {
  explicit Accumulator(Scalar reduction);

  /// The statement that adds an element, which is at the column `position`.
  std::string update(const std::string& name, const std::string& element,
                     const std::string& position) const;
  /// The reduction's value, once the accumulator is complete.
  std::string result(const std::string& name) const {
    return finds_index(combiner) ? name + ".index" : name;
  }

  Combiner combiner;
  std::string type, start, join;
};

/// The stores with `variable` split into runs.
std::vector<Store> split_into_runs(loops::Pool& pool, const std::vector<Store>& stores,
                                   const Runs& runs);

}  // namespace flyback::codegen

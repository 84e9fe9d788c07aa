// How an entry point's weights come from the model's tensors. A `.fly` file keeps it, so that it
// can be given other tensors.
#pragma once

#include "program/program.h"
#include "rewrite/passes.h"

namespace flyback::packaging {

struct Source {
  std::vector<std::string> names;  ///< Several, if it is tied. None if nothing depends on it.
  TensorSpec spec;
  /// If no checkpoint has it, as with a literal or a buffer that is not persistent.
  std::optional<Bytes> kept = {};
  std::optional<rewrite::ValueRange> assumed = {};  ///< The kernels rely on it.
};

struct Recipe {
  program::Program packer;
  std::vector<Source> sources;  ///< The packer's parameters, and then the entry point's state.
};

/// Each source's first.
std::vector<std::string> names_of(const Recipe& recipe);

/// Adds parts to the package, whose weights must be complete.
void save_recipe(program::Package& package, size_t entry, const Recipe& recipe);
Recipe read_recipe(const program::Package& package, size_t entry);

}  // namespace flyback::packaging

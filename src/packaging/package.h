// From models with their weights to the content of a `.fly` file.
#pragma once

#include "compiler/compile.h"

namespace flyback::packaging {

struct EntryPoint {
  std::string name;
  import::Model model;  ///< Its weights are in host memory.
  compiler::Options options;
};

/// Compiles each model and packs its weights. Memory that any of them writes becomes state in all
/// that hold it, and constants that come out alike are stored once.
program::Package compile_package(std::span<EntryPoint> entries);

}  // namespace flyback::packaging

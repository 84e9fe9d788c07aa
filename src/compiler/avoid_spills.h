// The cost models only estimate a kernel's registers. ptxas's report corrects them.
#pragma once

#include "compiler/assemble.h"
#include "compiler/toolchain.h"

namespace flyback::compiler {

/// Takes the choices as `built`, with the `warnings` for each. An untuned class that ptxas warns of
/// moves to its best clean candidate, if the model puts one close behind. Returns whether any
/// moved.
bool avoid_spills(Choices& choices, const std::vector<program::Code>& built,
                  const std::vector<std::string>& warnings, const Toolchain& toolchain);

}  // namespace flyback::compiler

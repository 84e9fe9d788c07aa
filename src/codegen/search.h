// Binary search, for any device.
#pragma once

#include "codegen/printer.h"

namespace flyback::codegen {

/// Writes the loop of each `Search` that the stores use, and names its result.
void emit_searches(Printer& out, const std::vector<Store>& stores);

}  // namespace flyback::codegen

// Runs of operations that a GPU does in far fewer instructions as one function.
#pragma once

#include <optional>

#include "codegen/printer.h"

namespace flyback::codegen {

/// The call that gives `scalar`, if it ends such a run. The compiler drops the unused steps.
std::optional<std::string> as_cuda_idiom(Printer& out, Scalar scalar);

}  // namespace flyback::codegen

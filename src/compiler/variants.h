// One program out of several that do the same work, each at its best for some sizes.
#pragma once

#include "program/program.h"

namespace flyback::compiler {

/// Puts `variant` before `rest`, for the calls where `condition` holds. Both have one signature.
program::Program add_variant(program::Program rest, Expr condition, program::Program variant);

/// Replaces the signature, and each size by the one of its name there.
void restate(program::Program& program, const Signature& signature);

}  // namespace flyback::compiler

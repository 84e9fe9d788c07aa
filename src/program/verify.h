#pragma once

#include "program/program.h"

namespace flyback::program {

/// Throws unless every index and layout is one that the runtime can follow. What depends on a
/// call's sizes is checked in that call, and the kernels themselves are trusted.
void verify(const Program& program);

}  // namespace flyback::program

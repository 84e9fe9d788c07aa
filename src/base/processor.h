// What this machine's processor can run.
#pragma once

#include <string_view>
#include <vector>

#include "base/target.h"

namespace flyback {

/// The instruction sets that code for `level` may use and that this processor lacks.
std::vector<std::string_view> missing_instructions(CpuLevel level);

}  // namespace flyback

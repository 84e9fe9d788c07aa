// What this machine's processor can run.
#pragma once

#include <string_view>
#include <vector>

#include "base/target.h"

namespace flyback {

bool is_this_machine(const Cpu& level);
/// The instruction sets that code for `level` may use and that this processor lacks.
std::vector<std::string> missing_instructions(const Cpu& level);

}  // namespace flyback

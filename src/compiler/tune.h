// Times the best few candidates of each class of kernels, and remembers the winners.
//
// A short kernel's time depends on its neighbours, which it overlaps, and on what the caches hold.
// So each candidate is timed inside a stretch of the real program, on memory of the real sizes.
#pragma once

#include "compiler/assemble.h"
#include "compiler/toolchain.h"
#include "runtime/device.h"

namespace flyback::compiler {

using Log = std::function<void(std::string_view stage, const std::string& printed)>;

/// Beside the first choices, it compiles at most `budget` rivals, where they are likely to gain
/// most.
void tune(const schedule::Schedule& plan, Choices& choices, const Toolchain& toolchain,
          runtime::Device& device, int budget, const Log& log);

}  // namespace flyback::compiler

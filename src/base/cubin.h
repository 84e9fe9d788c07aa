// Which GPUs can run each other's machine code.
#pragma once

#include "base/target.h"

namespace flyback {

/// A cubin runs on later chips of the same major version, except to and from the Jetsons.
bool runs_cubin_of(const Target& gpu, const Target& compiled_for);

}  // namespace flyback

#pragma once

#include "base/embedded.h"

namespace flyback::codegen {

/// The files under `kernels/`, which generated code includes.
EmbeddedFiles kernel_sources();

}  // namespace flyback::codegen

#pragma once

#include "base/embedded.h"

namespace flyback::codegen {

/// The files under `kernels/`, which generated code includes. Names, and the files' own includes,
/// are paths from that folder.
EmbeddedFiles kernel_sources();

}  // namespace flyback::codegen

#pragma once

#include "base/file.h"
#include "rewrite/passes.h"

namespace flyback::compiler {

/// Of all the elements in host memory.
rewrite::ValueRange value_range(const Bytes& elements, const TensorSpec& spec);

}  // namespace flyback::compiler

// What an export assumed of its inputs' sizes, beyond their ranges.
#pragma once

#include "import/call.h"
#include "import/schema.h"

namespace flyback::import {

/// Makes the program check each of `guards`, which are Python text such as `L['x'].size()[0] > 4`.
/// `call` is the model's call signature, and `leaves` are its flattened arguments.
void require_guards(const Json& guards, const Json& call, const Arguments& leaves,
                    Context& context);

}  // namespace flyback::import

// What an export assumed of its inputs' sizes, beyond their ranges.
#pragma once

#include "import/call.h"
#include "import/schema.h"

namespace flyback::import {

/// Makes the program check each of `guards`. In a `.pt2` file they are Python text, such as
/// `L['x'].size()[0] > 4`. From `flyback.export`, each is such `text` with its `formula`.
/// `call` is the model's call signature, and `leaves` are its flattened arguments.
void require_guards(const Json& guards, const Json& call, const Arguments& leaves, Sizes& sizes,
                    Context& context);

}  // namespace flyback::import

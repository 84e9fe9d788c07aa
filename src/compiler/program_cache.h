// Whole programs in the cache, by the JSON that they were imported from. A deep model takes a
// second to import, rewrite and schedule, even when all its kernels are known.
#pragma once

#include "compiler/compile.h"

namespace flyback::compiler {

/// What is known of the frozen weight of that name.
using RangeByName = std::function<rewrite::ValueRange(const std::string&)>;

struct Programs {
  program::Program main, packer;
};

/// Throws what `import::read_program` would.
void check_program(std::string_view json);

/// Imports and compiles, with the packer on the same target. The cache's programs serve instead if
/// the weights that their compilation looked at have the same ranges.
Programs compile_program(std::string_view json, const import::Settings& settings,
                         const Options& options, const RangeByName& range_of);

}  // namespace flyback::compiler

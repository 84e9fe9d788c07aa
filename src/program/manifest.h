// A program as JSON, without its kernels' binaries. docs/format.md describes it.
#pragma once

#include "base/json.h"
#include "program/program.h"

namespace flyback::program {

Json to_manifest(const Program& program);
Program from_manifest(const Json& manifest);

}  // namespace flyback::program

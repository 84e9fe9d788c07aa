// A program as JSON, without its kernels' binaries. docs/format.md describes it.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "program/program.h"

namespace flyback::program {

nlohmann::json to_manifest(const Program& program);
Program from_manifest(const nlohmann::json& manifest);

}  // namespace flyback::program

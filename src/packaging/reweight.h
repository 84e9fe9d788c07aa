// Gives a `.fly` file other weights, without tracing or compiling.
#pragma once

#include <string>
#include <vector>

namespace flyback::packaging {

/// `checkpoints` are safetensors files, or folders of them. `output` may be `input`, which stays as
/// it is if anything fails.
void reweight(const std::string& input, const std::vector<std::string>& checkpoints,
              const std::string& output);

}  // namespace flyback::packaging

// What the attention kernels' hooks have in common.
#pragma once

#include "codegen/cuda/hooks.h"

namespace flyback::codegen::cuda {

/// Writes the sizes, the scale, the masks and the bias.
void describe_attention(const Heavy& heavy, Hooks& hooks);

}  // namespace flyback::codegen::cuda

// The files under `kernels/`, which generated code includes.
#pragma once

#include <span>
#include <string_view>

namespace flyback::codegen {

struct KernelSource {
  std::string_view name, content;
};

std::span<const KernelSource> kernel_sources();

}  // namespace flyback::codegen

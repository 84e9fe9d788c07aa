// Spreads the tasks of a run of CPU kernels over OpenMP's threads, which PyTorch shares.
#pragma once

#include "runtime/device.h"

namespace flyback::runtime {

/// `scratch` is the thread's own. Its first 8 bytes are zeros at the thread's first task of a
/// launch.
using CpuKernel = void(const void* arguments, int64_t task, char* scratch);

std::unique_ptr<Replay> make_cpu_replay(Device& cpu);

}  // namespace flyback::runtime

// Launches on a GPU: as a graph where that saves time, and one by one otherwise.
#pragma once

#include "runtime/cuda_driver.h"
#include "runtime/device.h"

namespace flyback::runtime::cuda {

std::unique_ptr<Replay> make_replay(Handle context, const LaunchOptions& options);

}  // namespace flyback::runtime::cuda

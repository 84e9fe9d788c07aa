// CUDA graphs that the caller captures. Their replays run none of the runtime's code.
#pragma once

#include "runtime/device.h"

namespace flyback::runtime::cuda {

// These need a current context.
bool is_capturing(Stream stream);
/// As `Device::keep_for_graph`.
void keep_for_graph(const std::shared_ptr<const void>& held, Stream stream);

/// As `Device::release_for_dead_graphs`. It costs one load if there is nothing to drop.
void release_for_dead_graphs();

/// The PTX of `write_seed(int64_t* to, int64_t seed, int64_t* replays)`, for one thread. Unless
/// `replays` is null, it advances that counter and adds it to the seed.
extern const std::string_view kSeedWriter;

}  // namespace flyback::runtime::cuda

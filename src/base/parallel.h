#pragma once

#include <cstddef>
#include <functional>

namespace flyback {

/// How many cores this process may run on.
size_t usable_cores();

/// Calls `work` for each index below `count`, on all usable cores. The first exception stops the
/// rest, and is thrown once they have ended.
void parallel_for(size_t count, const std::function<void(size_t)>& work);

}  // namespace flyback

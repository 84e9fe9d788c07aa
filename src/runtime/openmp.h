// GCC's OpenMP runtime, whose threads PyTorch uses too. It is loaded when a CPU kernel first runs,
// so a wheel neither links nor carries it, and takes PyTorch's own where that is loaded.
#pragma once

#include <functional>

namespace flyback::runtime::openmp {

int max_threads();
/// Calls `work` on each of that many threads, with its number.
void on_each_thread(const std::function<void(int)>& work);

}  // namespace flyback::runtime::openmp

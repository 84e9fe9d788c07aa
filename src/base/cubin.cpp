#include "base/cubin.h"

#include <array>

#include "base/util.h"

namespace flyback {

bool runs_cubin_of(const Target& gpu, const Target& compiled_for) {
  constexpr std::array kJetsons = {87, 101, 110};  // CUDA 12 calls Thor sm_101.
  if (contains(kJetsons, gpu.sm) || contains(kJetsons, compiled_for.sm))
    return gpu.sm == compiled_for.sm;
  return gpu.sm / 10 == compiled_for.sm / 10 && gpu.sm >= compiled_for.sm;
}

}  // namespace flyback

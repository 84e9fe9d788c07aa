// Scatters whose indices may collide. One thread makes all stores of a row, in order, so the result
// is deterministic without atomics.
#include "codegen/cuda/light.h"

namespace flyback::codegen::cuda {

Generated generate_scatter(const Job& job) { return generate_in_order(job, /*threads=*/1); }

}  // namespace flyback::codegen::cuda

// The hook that computes a row of A inside the GEMM, such as a norm or a dynamic quantization.
#include "base/util.h"
#include "codegen/cuda/hooks.h"
#include "codegen/cuda/lanes.h"

namespace flyback::codegen::cuda {

void write_prologue(Hooks& hooks, int64_t threads_per_row) {
  const Problem& problem = hooks.problem;
  hooks.constant("kHasPrologue", problem.has_prologue());
  hooks.constant("kThreadsPerRow", threads_per_row);
  if (!problem.has_prologue()) return;
  const std::vector<Store>& stores = problem.job.kernel.prologue;
  hooks.out.open(
      "static FLY_INLINE void prologue(const Params& p, Index row, int thread, bool publishes, "
      "auto& row_values, auto store_a, auto overlap)");
  emit_row(hooks.out, stores, problem.k,
           {.width = prologue_width(problem), .threads = threads_per_row},
           {.a = stores[0].buffer, .row_values = row_values(problem)});
  hooks.out.close();
}

int64_t prologue_width(const Problem& problem) {
  Printer scratch(problem.job.module, DeviceKind::Cuda);
  return choose_width(scratch, problem.job.kernel.prologue, Expr::index(loops::kColumn, problem.k));
}

std::vector<BufferId> row_values(const Problem& problem) {
  const schedule::Kernel& kernel = problem.job.kernel;
  std::vector<BufferId> found;
  for (const schedule::Part& part : kernel.parts) {
    for (const BufferId buffer : problem.job.module.buffers_read(part.stores)) {
      const bool is_from_prologue = std::ranges::count(kernel.prologue, buffer, &Store::buffer) > 0;
      if (is_from_prologue && buffer != kernel.prologue[0].buffer) push_unique(found, buffer);
    }
  }
  return found;
}

}  // namespace flyback::codegen::cuda

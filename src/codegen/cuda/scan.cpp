// Inclusive scans along rows, such as cumulative sums.
#include "codegen/cuda/light.h"
#include "codegen/passes.h"

namespace flyback::codegen::cuda {
namespace {

/// One thread if rows are short or its loads coalesce with its neighbours', a warp if there are
/// rows enough to fill the GPU, and otherwise a block.
int64_t threads_per_row(const Job& job) {
  const int64_t columns = job.kernel.parts[0].columns.hint();
  if (columns <= 16 || is_column_major(job)) return 1;
  if (job.kernel.rows.hint() * 32 > threads_to_fill(job.target)) return 32;
  return std::min<int64_t>(round_up_team(columns), 512);
}

}  // namespace

Generated generate_scan(const Job& job) {
  const Scalar scan = job.kernel.parts[0].stores[0].value;
  const Accumulator total(scan);
  const int64_t threads = threads_per_row(job);
  return generate_in_order(
      job, threads, [&](Printer& out) { out.line("{} running = {};", total.type, total.start); },
      [&](Printer& out) {
        const std::string element = out.value(scan->operands[0]);
        out.line("{}", threads > 1
                           ? text("const auto scanned = inclusive_scan<{}>({}, running, {});",
                                  threads, element, total.join)
                           : total.update("running", element, "column"));
        out.bind(scan, threads > 1 ? "scanned" : "running");
      });
}

}  // namespace flyback::codegen::cuda

// Inclusive scans along rows, such as cumulative sums.
#include "codegen/cuda/light.h"
#include "codegen/passes.h"

namespace flyback::codegen::cuda {
namespace {

/// One thread if rows are short. If there are rows enough to fill the GPU, a warp, or one thread
/// whose loads coalesce with its neighbours'. Otherwise a block.
int64_t threads_per_row(const Job& job) {
  // A few rows lose nothing by having threads for a length that they may never reach.
  const Expr length = job.kernel.parts[0].columns;
  const int64_t columns = job.kernel.rows->high <= job.target.processors
                              ? std::min<int64_t>(length->high, 512)
                              : length.hint();
  if (columns <= 16 || (columns <= 128 && may_have_many_rows(job) && is_column_major(job)))
    return 1;
  if (job.kernel.rows.hint() * 32 > threads_to_fill(job.target))
    return is_column_major(job) ? 1 : 32;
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

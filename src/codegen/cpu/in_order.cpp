// Kernels that must take a row's columns in order: scans, and scatters whose indices may collide.
#include "codegen/cpu/light.h"
#include "codegen/passes.h"

namespace flyback::codegen::cpu {
namespace {

/// Costly elements are computed by vectors, a block ahead of the scalar running total. Cheap ones
/// hide in that total's latency.
Generated scan_along_rows(const Job& job) {
  constexpr int kBlock = 256, kLeastCost = 8;
  const schedule::Part& part = job.kernel.parts[0];
  const Scalar scan = part.stores[0].value, element = scan->operands[0];
  const Accumulator total(scan);
  Printer out(job.module, DeviceKind::Cpu);
  const TaskLoop tasks(out, "row", job.kernel.rows, part.columns);
  out.line("{} running = {};", total.type, total.start);
  out.open("for (Index first = 0; first < {}; first += {})", out.index(part.columns), kBlock);
  out.line("const Index last = minimum<Index>({}, first + {});", out.index(part.columns), kBlock);
  if (cost_of(loops::in_order({&element, 1})) >= kLeastCost) {
    out.line("{} elements[{}];", total.type, kBlock);
    out.line("FLY_LANES");
    out.open("for (Index column = first; column < last; ++column)");
    out.line("elements[column - first] = {};", out.value(element));
    out.close();
    out.bind(element, "elements[column - first]");
  }
  out.open("for (Index column = first; column < last; ++column)");
  out.line("{}", total.update("running", out.value(element), "column"));
  out.bind(scan, "running");
  out.store(part.stores[0]);
  out.close();
  out.close();
  return tasks.finish(job);
}

/// Each lane has the running total of one of the `rows`, which lie side by side in memory.
Generated scan_across_rows(const Job& job, const Runs& rows) {
  const schedule::Part& part = job.kernel.parts[0];
  const Store store = split_into_runs(job.module.pool, part.stores, rows)[0];
  const Accumulator total(store.value);
  Printer out(job.module, DeviceKind::Cpu);
  const PieceLoop tasks(out, rows, part.columns);
  out.line("LaneReducer<{}, {}> running{{{}}};", total.type, kLanes, total.start);
  out.open("for (Index column = 0; column < {}; ++column)", out.index(part.columns));
  open_slots(out);
  out.line("{}",
           total.update("running.values[slot]", out.value(store.value->operands[0]), "column"));
  out.bind(store.value, "running.values[slot]");
  out.store(store);
  out.close();
  out.close();
  return tasks.finish(job);
}

}  // namespace

Generated generate_scan(const Job& job) {
  const std::vector<Store>& stores = job.kernel.parts[0].stores;
  const Expr row = Expr::index(loops::kRow, job.kernel.rows);
  const Runs rows(row, plain_run_length(job.module.pool, stores, row));
  const bool is_column_major = rows.length.hint() >= kLeastVector &&
                               !(rows.split(stores[0].offset) - rows.lane).uses(rows.lane->indices);
  return is_column_major ? scan_across_rows(job, rows) : scan_along_rows(job);
}

Generated generate_scatter(const Job& job) {
  const schedule::Part& part = job.kernel.parts[0];
  Printer out(job.module, DeviceKind::Cpu);
  const TaskLoop tasks(out, "row", job.kernel.rows, part.columns);
  out.open("for (Index column = 0; column < {}; ++column)", out.index(part.columns));
  out.store(part.stores[0]);
  out.close();
  return tasks.finish(job);
}

}  // namespace flyback::codegen::cpu

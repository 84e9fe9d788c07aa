// Kernels that must take a row's columns in order: scans, and scatters whose indices may collide.
#include "codegen/cpu/light.h"
#include "codegen/passes.h"

namespace flyback::codegen::cpu {

Generated generate_scan(const Job& job) {
  const schedule::Part& part = job.kernel.parts[0];
  const Scalar scan = part.stores[0].value;
  const Accumulator total(scan);
  Printer out(job.module, DeviceKind::Cpu);
  const TaskLoop tasks(out, "row", job.kernel.rows, part.columns);
  out.line("{} running = {};", total.type, total.start);
  out.open("for (Index column = 0; column < {}; ++column)", out.index(part.columns));
  out.line("{}", total.update("running", out.value(scan->operands[0]), "column"));
  out.bind(scan, "running");
  out.store(part.stores[0]);
  out.close();
  return tasks.finish(job);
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

#include "codegen/cpu/light.h"

#include "base/util.h"

namespace flyback::codegen::cpu {

bool updates_in_place(const Job& job) {
  const std::vector<Store>& stores = job.kernel.parts[0].stores;
  const std::vector<BufferId> read = job.module.buffers_read(stores);
  return std::ranges::any_of(stores,
                             [&](const Store& store) { return contains(read, store.buffer); });
}

TaskLoop::TaskLoop(Printer& out, std::string_view variable, Expr count, Expr elements)
    : per_task(ceil_div(kElementsPerTask, std::max<int64_t>(elements.hint(), 1))),
      out_(out),
      count_(count) {
  out.open("FLY_INLINE void run(Params p, Index task, char* scratch)");
  out.line("const Index end = minimum<Index>({}, (task + 1) * {});", out.index(count), per_task);
  out.open("for (Index {0} = task * {1}; {0} < end; ++{0})", variable, per_task);
}

Generated TaskLoop::finish(const Job& job, std::string_view header) const {
  out_.close();
  out_.close();
  Generated generated = assemble(job, out_, header, entry_point(job, "fly::run(p, task, scratch)"));
  generated.blocks = ceil_div(count_, per_task);
  generated.tile = text("{} rows per task", per_task);
  return generated;
}

}  // namespace flyback::codegen::cpu

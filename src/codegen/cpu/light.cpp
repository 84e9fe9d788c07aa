#include "codegen/cpu/light.h"

#include "base/util.h"

namespace flyback::codegen::cpu {

int cost_of(const std::vector<Scalar>& steps) {
  int cost = 0;
  for (const Scalar step : steps)
    cost += step->kind == loops::Kind::Apply ? traits(step->op()).cost : 0;
  return cost;
}

bool updates_in_place(const Job& job) {
  const std::vector<Store>& stores = job.kernel.parts[0].stores;
  const std::vector<BufferId> read = job.module.buffers_read(stores);
  return std::ranges::any_of(stores,
                             [&](const Store& store) { return contains(read, store.buffer); });
}

void open_slots(Printer& out, std::span<const Scalar> roots) {
  open_lanes(out, roots, "slot", "slots");
  out.line("const Index lane = first + slot;");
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

PieceLoop::PieceLoop(Printer& out, const Runs& rows, Expr columns)
    : rows_per_piece_(min(rows.length, kLanes)),
      tasks_(out, "piece",
             exact_quotient(rows.whole->operands[0], rows.length).value() *
                 ceil_div(rows.length, kLanes),
             columns * rows_per_piece_) {
  out.line("const Index row = piece / ({0}), first = piece % ({0}) * {1};",
           out.index(ceil_div(rows.length, kLanes)), kLanes);
  out.line("const Index slots = tile_extent({}, first, {});", out.index(rows.length), kLanes);
}

Generated PieceLoop::finish(const Job& job) const {
  Generated generated = tasks_.finish(job);
  generated.tile =
      text("{} x {} rows per task, vectorized across rows", tasks_.per_task, rows_per_piece_);
  return generated;
}

}  // namespace flyback::codegen::cpu

// Kernels in which each element runs a loop of its own: over a segment, or in a binary search.
#include "codegen/cpu/light.h"
#include "codegen/passes.h"
#include "codegen/search.h"

namespace flyback::codegen::cpu {
namespace {

/// The elements of an item that are joined in one pass over a segment.
constexpr int kSegmentLanes = 64;
/// About what one element's loop costs, in elements of plain work.
constexpr int kLoopCost = 16;

void emit_stores(Printer& out, const std::vector<Store>& stores) {
  for (const Scalar root : out.pool().roots_of(stores)) out.value(root);  // Loads come first.
  for (const Store& store : stores) out.store(store);
}

}  // namespace

Generated generate_segments(const Job& job) {
  Printer out(job.module, DeviceKind::Cpu);
  const std::vector<Store>& whole = job.kernel.parts[0].stores;
  const Expr row = Expr::index(loops::kRow, job.kernel.rows);
  const auto segments_of = [&](const std::vector<Store>& stores) {
    return loops::all_of_kind(out.pool().roots_of(stores), loops::Kind::Segment);
  };
  Expr width = 1;
  for (const Scalar segment : segments_of(whole)) width = segment->width();
  for (const Scalar segment : segments_of(split_into_runs(out.pool(), whole, {row, width}))) {
    if (segment->operands[1]->uses(kLane) || segment->operands[2]->uses(kLane)) width = 1;
  }
  // An item may lie in memory in several runs, as along a middle axis. Each is joined by itself.
  const Expr run = plain_run_length(out.pool(), whole, row);
  if (run.hint() >= kLeastVector && divides(run, width)) width = run;
  const std::vector<Store> stores = split_into_runs(out.pool(), whole, {row, width});

  const TaskLoop tasks(out, "row", exact_quotient(job.kernel.rows, width).value(),
                       width * kLoopCost);
  out.open("for (Index first = 0; first < {}; first += {})", out.index(width), kSegmentLanes);
  out.line("const Index slots = tile_extent({}, first, {});", out.index(width), kSegmentLanes);
  for (const Scalar segment : segments_of(stores)) {
    const Accumulator total(segment);
    const std::string totals = out.fresh("totals"), begin = out.value(segment->operands[1]),
                      end = out.value(segment->operands[2]);
    out.line("{} {}[{}];", total.type, totals, kSegmentLanes);
    out.line("for (Index slot = 0; slot < slots; ++slot) {}[slot] = {};", totals, total.start);
    out.open("for (Index k = {}; k < {}; ++k)", begin, end);
    out.hoist(std::span(segment->operands).first(1), {kLane});
    open_slots(out);
    out.line("{}", total.update(totals + "[slot]", out.value(segment->operands[0]), ""));
    out.close();
    out.close();
    out.bind(segment, totals + (width == 1 ? "[0]" : "[slot]"));
  }
  out.hoist(out.pool().roots_of(stores), {kLane});
  open_slots(out);
  emit_stores(out, stores);
  out.close();
  out.close();
  return tasks.finish(job);
}

Generated generate_search(const Job& job) {
  Printer out(job.module, DeviceKind::Cpu);
  const TaskLoop tasks(out, "row", job.kernel.rows, kLoopCost);
  emit_searches(out, job.kernel.parts[0].stores);
  emit_stores(out, job.kernel.parts[0].stores);
  return tasks.finish(job);
}

}  // namespace flyback::codegen::cpu

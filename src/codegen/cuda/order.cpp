// Instantiates `kernels/cuda/order.h`.
#include "codegen/cuda/light.h"
#include "loops/order_space.h"
#include "select/families/gpu_model.h"

namespace flyback::codegen::cuda {

Generated generate_order(const Job& job) {
  constexpr int kThreads = 256, kRegisters = 64;
  const Store& store = job.kernel.parts[0].stores[0];
  const Scalar order = store.value, key = order->operands[0];
  const loops::OrderSpace space(job.kernel.rows, order);
  // Each thread's run is followed by a gap, so that the runs begin in different banks. A merge
  // reads a run too far.
  const int slots = (kThreads + 2) * (space.tile / kThreads + 1);
  Printer out(job.module, DeviceKind::Cuda);
  out.open("struct Problem");
  out.line("using Params = fly::Params;");
  out.line("using Key = {};", stored_type(key->dtype));
  out.line("static constexpr int kTile = {}, kThreads = {}, kSlots = {};", space.tile, kThreads,
           slots);
  out.line("static constexpr bool kHasLongRows = {};", space.has_long_rows != 0);
  out.line("static Index rows(const Params& p) {{ return {}; }}", out.index(job.kernel.rows));
  out.line("static Index columns(const Params& p) {{ return {}; }}", out.index(order->extent()));
  const std::string to = out.buffer(store.buffer);
  out.line("static u32* counters(const Params& p) {{ return reinterpret_cast<u32*>({}) + ({}); }}",
           to, out.index(space.counters));
  out.line("static void* items(const Params& p) {{ return {} + ({}); }}", to,
           out.index(space.items));
  out.open("static FLY_INLINE Key key(const Params& p, Index row, Index column)");
  out.line("return {};", out.value(key));
  out.close();
  out.open("static FLY_INLINE void store(const Params& p, Index row, Index column, i32 position)");
  out.bind(order, "position");
  out.store(store);
  out.close();
  out.close(";");
  // A row is padded to less than twice its length.
  const Expr tiles =
      ceil_div(job.kernel.rows * max(2 * order->extent(), space.tile / kThreads), space.tile);
  const int64_t shared_bytes = int64_t{slots} * 2 * bytes_of(key->dtype);  // Keys and positions.
  const int64_t resident = select::blocks_per_sm(
      job.target, shared_bytes + select::kDriverSharedBytes, kRegisters * kThreads);
  return finish(job, out, "cuda/order.h", "fly::MergeSort<fly::Problem>::run(p)",
                {.blocks = min(tiles, job.target.processors * resident),
                 .threads = kThreads,
                 .min_blocks_per_sm = static_cast<int>(resident),
                 .tile = text("merge sort, {} keys per tile", space.tile)});
}

}  // namespace flyback::codegen::cuda

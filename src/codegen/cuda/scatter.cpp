// Scatters whose indices may collide. Integers are joined by atomics. Otherwise one thread makes
// all stores of a row, in order, which `select` leaves only where rows are many or short.
#include "codegen/cuda/light.h"

namespace flyback::codegen::cuda {
namespace {

/// The combiner with which the store joins an update to what is there, if atomics can do that.
std::optional<Combiner> atomic_combiner(const Store& store) {
  const Scalar joined = store.value;
  for (const Combiner combiner : {Combiner::Sum, Combiner::Min, Combiner::Max}) {
    if (!joined->is(joining_op(combiner)) || !has_atomics(combiner, joined->dtype)) continue;
    const Scalar before = joined->operands[0];
    if (before->kind == loops::Kind::Load && before->buffer() == store.buffer &&
        before->index == store.offset)
      return combiner;
  }
  return std::nullopt;
}

Generated generate_atomic(const Job& job, Combiner combiner) {
  constexpr int kThreads = 512, kBlocksPerSm = 4, kMostCopied = 4096;
  const schedule::Part& part = job.kernel.parts[0];
  const Expr count = job.kernel.rows * part.columns;
  const Indices at = unflatten(Expr::index(loops::kK, count), {job.kernel.rows, part.columns},
                               is_column_major(job) ? std::vector{1, 0} : std::vector{0, 1});
  const Store store = loops::Substitution(
      job.module.pool, {{loops::kRow, at[0]}, {loops::kColumn, at[1]}})(part.stores[0]);
  const DType dtype = store.value->dtype;
  const Expr size = job.module.buffers[store.buffer].elements;

  Printer out(job.module, DeviceKind::Cuda);
  out.open("FLY_INLINE void run(const Params& p)");
  out.line("pdl_launch_dependents();");
  const std::string to = out.buffer(store.buffer);
  out.line("const AtomicScatter<{}, Combiner::{}, {}> scatter({}, {}, {});", stored_type(dtype),
           combiner, size->low > kMostCopied ? 0 : std::min<int64_t>(size->high, kMostCopied), to,
           out.index(size), literal(neutral(combiner, dtype), dtype));
  out.line("pdl_wait();");
  out.open("for (Index k = blockIdx.x * {0} + threadIdx.x; k < {1}; k += gridDim.x * {0})",
           kThreads, out.index(count));
  const std::string update = out.value(store.value->operands[1]), offset = out.index(store.offset);
  out.line("if ({}) scatter.update({}, {});", out.condition(store.guard), offset, update);
  out.close();
  out.line("scatter.finish();");
  return close_kernel(
      job, out,
      {.blocks = min(ceil_div(count, kThreads), job.target.processors * kBlocksPerSm),
       .threads = kThreads,
       .tile = "integer atomics"},
      "cuda/atomic_scatter.h");
}

}  // namespace

Generated generate_scatter(const Job& job) {
  const std::optional<Combiner> combiner = atomic_combiner(job.kernel.parts[0].stores[0]);
  return combiner ? generate_atomic(job, *combiner) : generate_in_order(job, /*threads=*/1);
}

}  // namespace flyback::codegen::cuda

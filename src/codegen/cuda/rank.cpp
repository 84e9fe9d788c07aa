// Instantiates `kernels/cuda/rank.h`, with a block or a cluster for each row.
#include "codegen/cuda/lanes.h"
#include "codegen/cuda/light.h"
#include "codegen/passes.h"

namespace flyback::codegen::cuda {

Generated generate_rank(const Job& job) {
  Printer out(job.module, DeviceKind::Cuda);
  const Store& store = job.kernel.parts[0].stores[0];
  const Scalar rank = store.value;
  const std::vector<Store> keys = {{.value = rank->operands[0]}};
  const Expr column = Expr::index(loops::kColumn, rank->extent());
  const int64_t width = choose_width(out, keys, column, 4);
  const bool has_few_long_rows = rank->extent().hint() > 16 * kMaxThreads &&
                                 job.kernel.rows.hint() * 8 <= job.target.processors;
  const int cluster = job.target.chip().has.clusters && has_few_long_rows ? 8 : 1;
  out.open("struct Problem");
  out.line("using Params = fly::Params;");
  out.line("using Key = {};", stored_type(rank->dtype));
  out.line("static constexpr int kThreads = {}, kWidth = {}, kCluster = {};", kMaxThreads, width,
           cluster);
  out.line("static Index columns(const Params& p) {{ return {}; }}", out.index(rank->extent()));
  out.open("static FLY_INLINE Pack<Key, kWidth> keys(const Params& p, Index row, Index column)");
  out.line(
      "return {};",
      Lanes(out, width).gather(split_into_runs(out.pool(), keys, Runs(column, width))[0].value));
  out.close();
  out.close(";");
  out.open("FLY_INLINE void run(const Params& p)");
  out.line("pdl_launch_dependents();");
  out.line("const Index row = blockIdx.x / {};", cluster);
  out.line("pdl_wait();");
  out.line("const auto found = find_rank<Problem>(p, row, {});", out.index(rank->rank()));
  out.line("if (threadIdx.x != 0 || blockIdx.x % {} != 0) return;", cluster);
  out.bind(rank, "found");
  out.store(store);
  return close_kernel(job, out,
                      {.blocks = job.kernel.rows * cluster,
                       .threads = kMaxThreads,
                       .cluster = cluster,
                       .tile = text("{} threads per row", cluster * kMaxThreads)},
                      "cuda/rank.h");
}

}  // namespace flyback::codegen::cuda

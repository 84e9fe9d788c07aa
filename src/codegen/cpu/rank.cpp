// Selects the key of a given rank in each row, as top-k and k-th value need, bit by bit.
#include "codegen/cpu/light.h"

namespace flyback::codegen::cpu {
namespace {

/// Each bit takes a pass over the keys, so up to this many are computed once and kept in scratch.
constexpr int64_t kMaxKeptKeys = 1 << 20;

}  // namespace

Generated generate_rank(const Job& job) {
  const Store& store = job.kernel.parts[0].stores[0];
  const Expr columns = job.kernel.parts[0].columns;
  const Scalar rank = store.value, key = rank->operands[0];
  const std::string_view type = register_type(rank->dtype);
  Printer out(job.module, DeviceKind::Cpu);
  const TaskLoop tasks(out, "row", job.kernel.rows, columns);
  const auto open_columns = [&] {
    out.line("FLY_LANES");
    out.open("for (Index column = 0; column < {}; ++column)", out.index(columns));
  };
  const bool keeps_keys = columns->high <= kMaxKeptKeys;
  if (keeps_keys) {
    out.line("{0}* keys = reinterpret_cast<{0}*>(scratch);", type);
    open_columns();
    out.line("keys[column] = {};", out.value(key));
    out.close();
    out.bind(key, "keys[column]");
  }
  out.open("const auto count_below = [&]({} bound)", type);
  out.line("{} count = 0;", type);
  open_columns();
  out.line("count += {} < bound;", out.value(key));
  out.close();
  out.line("return count;");
  out.close(";");
  out.bind(rank, text("key_of_rank<{}>({}, count_below)", type, out.index(rank->rank())));
  out.store(store);
  Generated generated = tasks.finish(job);
  if (keeps_keys) generated.scratch_bytes = static_cast<int>(columns->high * bytes_of(rank->dtype));
  return generated;
}

}  // namespace flyback::codegen::cpu

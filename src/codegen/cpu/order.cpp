// Sorts each row on one thread, with `kernels/cpu/order.h`.
#include "codegen/cpu/light.h"
#include "loops/order_space.h"

namespace flyback::codegen::cpu {

Generated generate_order(const Job& job) {
  constexpr int64_t kLongRow = 1 << 17;
  const Store& store = job.kernel.parts[0].stores[0];
  const Scalar order = store.value, key = order->operands[0];
  const loops::OrderSpace space(job.kernel.rows, order);
  const std::string_view type = stored_type(key->dtype);
  Printer out(job.module, DeviceKind::Cpu);
  const TaskLoop tasks(out, "row", job.kernel.rows, order->extent() * 8);
  out.line("const Index count = {};", out.index(order->extent()));
  out.line("auto* items = reinterpret_cast<Item<{}>*>(scratch);", type);
  const std::string is_long = out.condition(space.has_long_rows), to = out.buffer(store.buffer);
  out.line("if ({}) items = reinterpret_cast<Item<{}>*>({} + ({})) + 2 * row * count;", is_long,
           type, to, out.index(space.items));
  const auto open_columns = [&] {
    out.line("FLY_LANES");
    out.open("for (Index column = 0; column < count; ++column)");
  };
  open_columns();
  out.line("items[column].key = {};", out.value(key));
  out.line("items[column].position = column;");
  out.close();
  out.line("const auto* sorted = sort_items(items, items + count, count);");
  open_columns();
  out.bind(order, "sorted[column].position");
  out.store(store);
  out.close();
  Generated generated = tasks.finish(job, "cpu/order.h");
  generated.scratch_bytes = space.tile * 4 * bytes_of(key->dtype);
  if (job.kernel.rows.hint() == 1 && order->extent().hint() >= kLongRow)
    generated.remarks.emplace_back("a long row is sorted on one thread");
  return generated;
}

}  // namespace flyback::codegen::cpu

#include "base/util.h"
#include "codegen/passes.h"
#include "compiler/assemble.h"
#include "interpreter/interpreter.h"
#include "interpreter/scalars.h"

namespace flyback::interpreter {
namespace {

using loops::BufferId;
using loops::Store;
using schedule::Kernel;

/// One thread takes each row of a light kernel, and each position of a heavy one.
class Launch {
 public:
  Launch(const loops::Module& module, const Kernel& kernel, const std::vector<BufferId>& buffers,
         const Frame& frame)
      : module_(module),
        kernel_(kernel),
        memory_(module, buffers, kernel.all_stores(), frame),
        scalars_(module, memory_, frame) {}

  void run() {
    if (!kernel_.prologue.empty())
      run_part({first_heavy(module_, kernel_)->k(), kernel_.prologue}, false);
    memory_.barrier();
    for (const schedule::Part& part : kernel_.parts)
      run_part(part, kernel_.kind == schedule::Kind::Contraction ||
                         kernel_.kind == schedule::Kind::Attention);
    memory_.commit();
  }

 private:
  void store(const Store& store) {
    for (const loops::Scalar root : module_.pool.roots_of({&store, 1})) scalars_.of(root);
    if (scalars_.of(store.guard) != 0)
      memory_.write(store.buffer, scalars_.of(store.offset), scalars_.of(store.value));
  }

  void run_part(const schedule::Part& part, bool is_heavy) {
    std::vector<Store> by_row, by_column = part.stores;
    if (!is_heavy && kernel_.kind != schedule::Kind::Scatter) {
      by_row = codegen::plan_passes(module_.pool, part.stores).row_stores;
      std::erase_if(by_column, [&](const Store& each) {
        return std::ranges::any_of(by_row, [&](const Store& own) {
          return own.buffer == each.buffer && own.offset == each.offset;
        });
      });
    }
    const int64_t rows = scalars_.of(kernel_.rows), columns = scalars_.of(part.columns);
    int64_t& column = scalars_.at(loops::kColumn);
    for (int64_t line = 0; line < scalars_.of(kernel_.batches) * rows; ++line) {
      scalars_.at(loops::kBatch) = line / rows, scalars_.at(loops::kRow) = line % rows;
      ++memory_.thread;
      for (column = 0; column < columns && !by_column.empty(); ++column) {
        memory_.thread += is_heavy ? 1 : 0;
        for (const Store& each : by_column) store(each);
        if (kernel_.kind == schedule::Kind::Scatter) memory_.commit(), scalars_.forget();
      }
      column = 0;
      for (const Store& each : by_row) store(each);
    }
  }

  const loops::Module& module_;
  const Kernel& kernel_;
  Memory memory_;
  Scalars scalars_;
};

}  // namespace

program::Program of_schedule(const graph::Graph& graph, const compiler::Options& options) {
  const auto plan = std::make_shared<schedule::Schedule>(compiler::scheduled(graph, options));
  const loops::Module& module = plan->module;
  Steps steps(module.signature, plan->memory.arena_bytes);
  for (const Kernel& kernel : plan->kernels) {
    if (kernel.kind == schedule::Kind::Host) {
      std::visit(
          Overloaded{[&](const graph::LoopBegin& loop) { steps.open_loop(loop, kernel.condition); },
                     [&](const loops::Repeat& repeat) { steps.close_loop(repeat.stops); },
                     [&](const auto&) {
                       steps.on_host(compiler::host_step(*plan, kernel), kernel.condition);
                     }},
          kernel.host);
      continue;
    }
    std::vector<BufferId> buffers = module.buffers_read(kernel.all_stores());
    for (const Store& store : kernel.all_stores()) push_unique(buffers, store.buffer);
    std::erase_if(buffers, [&](BufferId buffer) {
      return module.buffers[buffer].place == loops::Buffer::Place::Nowhere;
    });
    steps.launch(
        mapped(buffers, [&](BufferId buffer) { return compiler::operand_of(*plan, buffer); }),
        kernel.condition, [plan, &kernel, buffers](Frame frame) {
          for (const auto& [name, value] : kernel.starts) frame.sizes[name] = frame.value_of(value);
          Launch(plan->module, kernel, buffers, frame).run();
        });
  }
  return std::move(steps.program);
}

}  // namespace flyback::interpreter

#include "base/util.h"
#include "schedule/schedule.h"

namespace flyback::schedule {
namespace {

using loops::kColumn;
using Place = loops::Buffer::Place;

/// How many kernels may lie between a GEMM and its prologue.
constexpr size_t kReach = 4;
/// The share of a multiprocessor's float32 rate that a prologue reaches.
constexpr double kEfficiency = 0.8;
/// How much faster L2 is than memory.
constexpr double kL2Speedup = 3.2;

/// Every block repeats the prologue for its own rows.
bool is_cheaper_than_a_launch(const loops::Module& module, const Kernel& rows,
                              const select::GemmProblem& gemm, const Chip& chip) {
  int64_t cost = 0;
  for (const Scalar scalar : loops::in_order(module.pool.roots_of(rows.parts[0].stores))) {
    if (scalar->uses(kColumn))
      cost += scalar->kind == loops::Kind::Apply ? traits(scalar->op()).cost : 1;
  }
  const int64_t held_rows = gemm.least_block_m();
  const double seconds = static_cast<double>(held_rows * gemm.k->value * cost) /
                         (kEfficiency * chip.clock_hz * chip.flops.f32);
  // A skinny GEMM has its weights in flight meanwhile. With more than two rows it has no time to
  // spare to catch up afterwards.
  if (gemm.how.family == graph::GemmFamily::Skinny)
    return seconds < chip.launch_seconds() * (gemm.most_m <= 2 ? 1.15 : 0.5);
  // Each of the short tiles that hold their A reads all of B again.
  const int64_t reread =
      ceil_div(gemm.m.hint(), held_rows) * gemm.n.hint() * gemm.k->value * bytes_of(gemm.a_dtype);
  const double reread_seconds =
      static_cast<double>(reread) / (kL2Speedup * chip.memory_bytes_per_second);
  return gemm.m.is_constant() && std::max(seconds, reread_seconds) < chip.launch_seconds();
}

/// Whether all that the GEMM reads of the prologue's stores is A, and values of a whole row for
/// its epilogue.
bool reads_only_own_rows(const loops::Module& module, const Kernel& gemm,
                         const std::vector<Store>& prologue) {
  std::vector<Scalar> beside_a;
  for (const Part& part : gemm.parts) {
    for (const Scalar heavy : heavy_scalars(module, part)) {
      const std::span<const Scalar> others = std::span(heavy->operands).subspan(1);
      std::ranges::copy(loops::all_of_kind(others, loops::Kind::Load), back_inserter(beside_a));
    }
  }
  const Scalar a = first_heavy(module, gemm)->gemm_operands().a;
  const auto is_allowed = [&](Scalar load) {
    const auto store = std::ranges::find(prologue, load->buffer(), &Store::buffer);
    if (store == prologue.end()) return true;
    if (contains(beside_a, load)) return false;
    return load == a || (store->offset == load->index && !load->uses(kColumn) && load->guard == 1 &&
                         store->guard == 1 && !store->value->uses(kColumn) && load->inputs.empty());
  };
  return std::ranges::all_of(
      loops::all_of_kind(module.pool.roots_of(gemm.all_stores()), loops::Kind::Load), is_allowed);
}

/// Why the row kernel that makes a GEMM's A cannot be its prologue.
Refusal refusal(const loops::Module& module, const Kernel& rows, const Kernel& gemm,
                const Target& target) {
  if (rows.condition != gemm.condition) return kOtherBranch;
  const select::GemmProblem problem = gemm_problem(module, gemm);
  if (const Refusal why = select::prologue_refusal(problem, target); !why.empty()) return why;

  const Scalar a = first_heavy(module, gemm)->gemm_operands().a;
  const std::vector<Store>& stores = rows.parts[0].stores;
  const Store& made = *std::ranges::find(stores, a->buffer(), &Store::buffer);
  const Expr offset =
      replaced(a->index, Expr::index(loops::kK, problem.k), Expr::index(kColumn, problem.k));
  if (rows.rows != gemm.rows || rows.parts[0].columns != problem.k || a->guard != 1 ||
      made.offset != offset || made.guard != 1)
    return "that one does not work in the GEMM's rows, so it cannot be its prologue";

  // Blocks run at different times, so none may write what another's prologue reads or writes.
  const std::vector<BufferId> read = module.buffers_read(stores);
  const auto is_read = [&](const Store& store) { return contains(read, store.buffer); };
  const auto is_touched = [&](const Store& store) {
    return is_read(store) || std::ranges::count(stores, store.buffer, &Store::buffer) > 0;
  };
  if (std::ranges::any_of(stores, is_read) || std::ranges::any_of(gemm.all_stores(), is_touched))
    return kOverwrites;
  if (!reads_only_own_rows(module, gemm, stores))
    return "it needs more of that one's result than a prologue keeps";
  return is_cheaper_than_a_launch(module, rows, problem, target.chip())
             ? ""
             : "repeating that one in every block would cost more than a launch";
}

/// The row kernel that becomes the GEMM's prologue, or the end.
std::vector<Kernel>::iterator find_prologue(const loops::Module& module,
                                            std::vector<Kernel>& before, Kernel& gemm,
                                            const Target& target) {
  const Scalar a = first_heavy(module, gemm)->gemm_operands().a;
  for (size_t back = 1; a->kind == loops::Kind::Load && back <= std::min(kReach, before.size());
       ++back) {
    const auto rows = before.end() - static_cast<ptrdiff_t>(back);
    if (rows->kind != Kind::Rows ||
        std::ranges::count(rows->parts[0].stores, a->buffer(), &Store::buffer) == 0)
      continue;
    const Refusal why = refusal(module, *rows, gemm, target);
    gemm.boundaries.note(rows->boundaries, why);
    const auto depends = [&](const Kernel& between) { return depend(module, *rows, between); };
    return why.empty() && std::none_of(rows + 1, before.end(), depends) ? rows : before.end();
  }
  return before.end();
}

}  // namespace

void fuse_prologues(loops::Module& module, std::vector<Kernel>& kernels, const Target& target) {
  std::vector<int> readers(module.buffers.size());
  for (const Kernel& kernel : kernels) {
    for (const BufferId buffer : module.buffers_read(kernel.all_stores())) ++readers[buffer];
  }
  std::vector<Kernel> fused;
  for (Kernel& kernel : kernels) {
    const auto rows = kernel.kind == Kind::Contraction
                          ? find_prologue(module, fused, kernel, target)
                          : fused.end();
    if (rows != fused.end()) {
      const std::vector<BufferId> read = module.buffers_read(kernel.all_stores());
      const BufferId a = first_heavy(module, kernel)->gemm_operands().a->buffer();
      kernel.prologue = rows->parts[0].stores;
      std::iter_swap(kernel.prologue.begin(),
                     std::ranges::find(kernel.prologue, a, &Store::buffer));
      for (const Store& store : kernel.prologue) {
        Place& place = module.buffers[store.buffer].place;
        if (place == Place::Temporary && readers[store.buffer] == 1 && contains(read, store.buffer))
          place = Place::Nowhere;
      }
      // The whole starts where the prologue did, so its origins and its reasons come first.
      rows->inherit(kernel);
      kernel.origins = std::move(rows->origins);
      kernel.boundaries = std::move(rows->boundaries);
      fused.erase(rows);
    }
    fused.push_back(std::move(kernel));
  }
  kernels = std::move(fused);
}

}  // namespace flyback::schedule

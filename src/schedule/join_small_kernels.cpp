#include "base/util.h"
#include "schedule/schedule.h"

namespace flyback::schedule {
namespace {

/// How many kernels may lie between two that join.
constexpr size_t kJoinReach = 8;

bool only_checks(const loops::Module& module, const Kernel& kernel) {
  return kernel.kind == Kind::Rows && kernel.rows == 1 && kernel.parts[0].columns == 1 &&
         std::ranges::all_of(kernel.parts[0].stores, [&](const Store& store) {
           return module.buffers[store.buffer].place == loops::Buffer::Place::Nowhere;
         });
}

/// Its spare rows must not read what its own rows write, so it may not work in place.
bool is_launch_bound(const loops::Module& module, const Kernel& kernel) {
  if (kernel.kind != Kind::Rows || !kernel.rows.is_constant() || kernel.rows == 0 ||
      (kernel.rows * kernel.parts[0].columns)->high >= kLaunchBoundElements)
    return false;
  const std::vector<Store>& stores = kernel.parts[0].stores;
  const std::vector<BufferId> read = module.buffers_read(stores);
  return std::ranges::none_of(stores,
                              [&](const Store& store) { return contains(read, store.buffer); });
}

/// The rows that it gains repeat its last, and store nothing.
std::vector<Store> padded_stores(loops::Pool& pool, const Kernel& kernel, Expr rows) {
  if (kernel.rows == rows) return kernel.parts[0].stores;
  const Expr row = Expr::index(loops::kRow, rows);
  loops::Substitution padded(pool, {{loops::kRow, min(row, kernel.rows - 1)}});
  return mapped(kernel.parts[0].stores, [&](const Store& own) {
    Store store = padded(own);
    store.guard = store.guard * less(row, kernel.rows);
    return store;
  });
}

/// An earlier kernel that this one can move up to, and share rows with.
Kernel* partner_of(const loops::Module& module, const Kernel& kernel, std::vector<Kernel>& before) {
  if (!is_launch_bound(module, kernel)) return nullptr;
  for (size_t back = 1; back <= std::min(kJoinReach, before.size()); ++back) {
    Kernel& earlier = before[before.size() - back];
    if (earlier.condition != kernel.condition || depend(module, earlier, kernel)) break;
    if (is_launch_bound(module, earlier) && earlier.parts[0].columns == kernel.parts[0].columns &&
        scalar_count(module, earlier.parts[0]) + scalar_count(module, kernel.parts[0]) <=
            kMostMergedScalars)
      return &earlier;
  }
  return nullptr;
}

}  // namespace

void join_small_kernels(loops::Module& module, std::vector<Kernel>& kernels, const Target& target) {
  if (!target.is_cuda()) return;
  std::vector<Kernel> joined;
  for (Kernel& kernel : kernels) {
    if (!joined.empty() && only_checks(module, joined.back()) && kernel.kind == Kind::Rows &&
        kernel.rows->low > 0 && kernel.condition == joined.back().condition &&
        !depend(module, joined.back(), kernel)) {
      std::ranges::copy(joined.back().parts[0].stores, std::back_inserter(kernel.parts[0].stores));
      kernel.inherit(joined.back());
      joined.pop_back();
    }
    Kernel* partner = partner_of(module, kernel, joined);
    if (partner == nullptr) {
      joined.push_back(std::move(kernel));
      continue;
    }
    const Expr rows = max(partner->rows, kernel.rows);
    std::vector<Store> stores = padded_stores(module.pool, *partner, rows);
    std::ranges::copy(padded_stores(module.pool, kernel, rows), std::back_inserter(stores));
    partner->rows = rows, partner->parts[0].stores = std::move(stores);
    partner->inherit(kernel);
  }
  kernels = std::move(joined);
}

}  // namespace flyback::schedule

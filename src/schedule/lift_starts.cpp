#include <numeric>
#include <unordered_set>

#include "base/text.h"
#include "base/util.h"
#include "schedule/schedule.h"
#include "symbolic/terms.h"

namespace flyback::schedule {
namespace {

/// A buffer that more kernels than this reach, each from another start, gets its starts lifted.
constexpr size_t kFewStarts = 8;

/// The part of an address that no loop variable changes.
Expr start_of(Expr offset) {
  Expr start = 0;
  for (const symbolic::Term& term : terms_of(offset))
    start = start + (term.product->indices == 0 ? term.expr() : 0);
  return start;
}

struct Starts {
  std::unordered_set<Expr> first_in_a_kernel;
  int64_t alignment = 16;  ///< It divides all of them, which keeps vector accesses provable.
};

}  // namespace

void lift_starts(loops::Module& module, std::vector<Kernel>& kernels, const Target&) {
  std::vector<Starts> starts(module.buffers.size());
  for (const Kernel& kernel : kernels) {
    if (kernel.kind != Kind::Rows && kernel.kind != Kind::Segments) continue;
    std::vector<BufferId> seen;
    const auto note = [&](BufferId buffer, Expr offset) {
      const Expr start = start_of(offset);
      if (!contains(seen, buffer)) starts[buffer].first_in_a_kernel.insert(start);
      push_unique(seen, buffer);
      for (const symbolic::Term& term : terms_of(start))
        starts[buffer].alignment = std::gcd(starts[buffer].alignment, term.weight);
    };
    const std::vector<Store>& stores = kernel.parts[0].stores;
    for (const Store& store : stores) note(store.buffer, store.offset);
    for (const Scalar load : loops::all_of_kind(module.pool.roots_of(stores), loops::Kind::Load))
      note(load->buffer(), load->index);
  }

  const auto has_many = [](const Starts& own) { return own.first_in_a_kernel.size() > kFewStarts; };
  if (std::ranges::none_of(starts, has_many)) return;
  for (Kernel& kernel : kernels) {
    if (kernel.kind != Kind::Rows && kernel.kind != Kind::Segments) continue;
    const auto lifted = [&](BufferId buffer, Expr offset) {
      if (!has_many(starts[buffer])) return offset;
      const Expr start = start_of(offset), value = start / starts[buffer].alignment;
      const Expr name =
          Expr::size(text("start{}", kernel.starts.size()), std::min<int64_t>(value->low, 0),
                     std::max<int64_t>(value->high, 2), value.hint());
      kernel.starts.emplace_back(name, value);
      return offset - start + name * starts[buffer].alignment;
    };
    loops::Substitution in_loads(module.pool, {});
    in_loads.on_load = [&](Scalar load) {
      return module.pool.make(
          {load->kind, load->dtype, load->what, lifted(load->buffer(), load->index), load->guard});
    };
    for (Store& store : kernel.parts[0].stores) {
      store = in_loads(store);
      store.offset = lifted(store.buffer, store.offset);
    }
  }
}

}  // namespace flyback::schedule

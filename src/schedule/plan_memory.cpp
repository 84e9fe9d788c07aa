#include <map>

#include "base/util.h"
#include "schedule/schedule.h"

namespace flyback::schedule {
namespace {

constexpr int kSlotAlignment = 256;

/// Temporaries take turns in slots, each as large as its largest. That works for any sizes.
class Slots {
 public:
  /// The free slot whose size at the hints is nearest, within a factor of four, or a new one.
  int take(Expr bytes) {
    const int64_t wanted = bytes.hint();
    auto best = free_.lower_bound(wanted);
    if ((best == free_.end() || best->first > 4 * wanted) && best != free_.begin()) --best;
    if (best == free_.end() || best->first > 4 * wanted || 4 * best->first < wanted) {
      sizes.push_back(bytes);
      return static_cast<int>(sizes.size()) - 1;
    }
    const int slot = free_.extract(best).mapped();
    if (!contains(held_[slot], bytes)) sizes[slot] = max(sizes[slot], bytes);
    push_unique(held_[slot], bytes);
    return slot;
  }

  void release(int slot) { free_.emplace(sizes[slot].hint(), slot); }

  std::vector<Expr> sizes;

 private:
  std::multimap<int64_t, int> free_;
  std::map<int, std::vector<Expr>> held_;
};

}  // namespace

Memory plan_memory(const loops::Module& module, const std::vector<Kernel>& kernels, bool reuse) {
  if (!reuse) return {};  // The caller then allocates each temporary by itself.
  std::vector<Expr> read_sizes;
  std::vector<size_t> last_use(module.buffers.size());
  std::vector<std::vector<BufferId>> touched;
  for (const Kernel& kernel : kernels) {
    if (const auto* read = std::get_if<graph::Read>(&kernel.host)) read_sizes.push_back(read->size);
    std::vector<BufferId> buffers = module.buffers_read(kernel.all_stores());
    for (const Store& store : kernel.all_stores()) push_unique(buffers, store.buffer);
    std::erase_if(buffers, [&](BufferId buffer) {
      if (buffer < 0 || module.buffers[buffer].place != loops::Buffer::Place::Temporary)
        return true;
      return std::ranges::any_of(sizes_in(module.buffers[buffer].elements),
                                 [&](Expr size) { return contains(read_sizes, size); });
    });
    for (const BufferId buffer : buffers) last_use[buffer] = touched.size();
    touched.push_back(std::move(buffers));
  }

  Slots slots;
  std::map<BufferId, int> slot_of;
  for (size_t position = 0; position < touched.size(); ++position) {
    for (const BufferId buffer : touched[position]) {
      const loops::Buffer& held = module.buffers[buffer];
      if (!slot_of.contains(buffer))
        slot_of[buffer] = slots.take(held.elements * bytes_of(held.dtype));
    }
    for (const BufferId buffer : touched[position]) {
      if (last_use[buffer] == position) slots.release(slot_of[buffer]);
    }
  }

  Memory memory;
  const auto starts = mapped(slots.sizes, [&](Expr bytes) {
    const Expr start = memory.arena_bytes;
    // A size can be negative in a branch that does not run, or in a call that a guard refuses.
    memory.arena_bytes = start + ceil_div(max(bytes, 0), kSlotAlignment) * kSlotAlignment;
    return start;
  });
  for (const auto& [buffer, slot] : slot_of) memory.offsets[buffer] = starts[slot];
  return memory;
}

}  // namespace flyback::schedule

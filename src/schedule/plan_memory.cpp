#include <map>

#include "base/util.h"
#include "loops/loop_spans.h"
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
  std::vector<BufferId> held;  // In the order of their first uses.
  std::vector<std::pair<int, int>> lives(module.buffers.size(), {-1, -1});
  for (const int position : sequence(kernels.size())) {
    const Kernel& kernel = kernels[position];
    if (const auto* read = std::get_if<graph::Read>(&kernel.host)) read_sizes.push_back(read->size);
    std::vector<BufferId> buffers = module.buffers_read(kernel.all_stores());
    for (const Store& store : kernel.all_stores()) push_unique(buffers, store.buffer);
    for (BufferId buffer : buffers) {
      if (buffer < 0 || module.buffers[buffer].place != loops::Buffer::Place::Temporary ||
          std::ranges::any_of(
              sizes_in(module.buffers[buffer].elements),
              [&](Expr size) { return contains(read_sizes, size); }))
        continue;
      buffer = module.owner_of(buffer);
      if (lives[buffer].first < 0) lives[buffer].first = position, held.push_back(buffer);
      lives[buffer].second = position;
    }
  }
  const loops::LoopSpans spans(kernels);
  std::vector<std::vector<BufferId>> born(kernels.size()), dying(kernels.size());
  for (const BufferId buffer : held) {
    auto [first, last] = lives[buffer];
    spans.widen(first, last);
    born[first].push_back(buffer);
    dying[last].push_back(buffer);
  }

  Slots slots;
  std::map<BufferId, int> slot_of;
  for (size_t position = 0; position < kernels.size(); ++position) {
    for (const BufferId buffer : born[position])
      slot_of[buffer] =
          slots.take(module.buffers[buffer].elements * bytes_of(module.buffers[buffer].dtype));
    for (const BufferId buffer : dying[position]) slots.release(slot_of[buffer]);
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

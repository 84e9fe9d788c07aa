#include <utility>

#include "base/util.h"
#include "schedule/group.h"

namespace flyback::schedule {
namespace {

using loops::Nest;
using Place = loops::Buffer::Place;

/// How far back a nest looks for an unrelated kernel of its own shape.
constexpr int kSiblingsTried = 4;

/// Whether a store is of no use unless a later one reads it.
bool is_private(const loops::Module& module, BufferId buffer) {
  return buffer >= 0 && module.buffers[buffer].place == Place::Temporary &&
         module.buffers[buffer].alias_of < 0;
}

void drop_unread_nests(loops::Module& module) {
  std::vector<bool> is_read(module.buffers.size());
  std::vector<Nest> kept;
  for (auto nest = module.nests.rbegin(); nest != module.nests.rend(); ++nest) {
    const BufferId buffer = nest->store.buffer;
    if (is_private(module, buffer) && !is_read[buffer]) continue;
    for (const BufferId read : module.buffers_read({&nest->store, 1})) is_read[read] = true;
    kept.push_back(std::move(*nest));
  }
  module.nests.assign(kept.rbegin(), kept.rend());
}

/// Drops the stores of values that only their own kernel used.
void drop_unread_stores(loops::Module& module, std::vector<Kernel>& kernels) {
  std::vector<bool> is_read(module.buffers.size());
  for (auto kernel = kernels.rbegin(); kernel != kernels.rend(); ++kernel) {
    std::vector<Store>& stores = kernel->parts[0].stores;
    std::erase_if(stores, [&](const Store& store) {
      return is_private(module, store.buffer) && !is_read[store.buffer];
    });
    for (const BufferId read : module.buffers_read(stores)) is_read[read] = true;
    if (kernel->kind == Kind::Fourier &&
        loops::all_of_kind(module.pool.roots_of(stores), loops::Kind::Fourier).empty())
      kernel->kind = Kind::Rows;
    if (kernel->kind >= Kind::Contraction && kernel->kind != Kind::Host &&
        heavy_scalars(module, kernel->parts[0]).empty()) {
      kernel->kind = Kind::Rows;  // Its GEMM turned out to be unused.
      const Indices at = unflatten(Expr::index(loops::kRow, kernel->batches * kernel->rows),
                                   {kernel->batches, kernel->rows});
      loops::Substitution flat(module.pool, {{loops::kBatch, at[0]}, {loops::kRow, at[1]}});
      stores = mapped(stores, [&](const Store& store) { return flat(store); });
      kernel->rows = std::exchange(kernel->batches, 1) * kernel->rows;
    }
  }
  std::erase_if(kernels, [](const Kernel& kernel) { return kernel.parts[0].stores.empty(); });
}

/// Groups run in the order of their turns. A group that nothing depends on yet may take a later
/// turn, so a nest can join it whatever else that nest needs.
class Fusion {
 public:
  Fusion(loops::Module& module, const Options& options)
      : module_(module), options_(options), touches_(module.buffers.size()) {}

  void add(const Nest& nest) {
    const std::vector<BufferId> read = module_.buffers_read({&nest.store, 1});
    const std::vector<int> needs = needs_of(nest, read);
    int chosen = -1;
    std::vector<std::pair<int, Refusal>> refusals;
    for (const int candidate : candidates(nest, read)) {
      const Refusal why = can_wait_for(candidate, needs)
                              ? join(candidate, nest, read)
                              : "that one had to run before its other inputs were ready";
      if (why.empty()) {
        chosen = candidate;
        break;
      }
      refusals.emplace_back(candidate, why);
    }
    if (chosen < 0) {
      chosen = static_cast<int>(entries_.size());
      entries_.push_back({Group(module_, nest, chosen, options_.target.is_cuda()), ++turns_});
    }
    Entry& entry = entries_[chosen];
    for (const int need : needs) {
      if (resolve(need) == chosen) continue;
      Entry& other = entries_[resolve(need)];
      other.is_needed = true;
      if (other.turn > entry.turn) entry.turn = ++turns_;
      refusals.emplace_back(resolve(need), need == last_host_step_ ? kHostBetween : kOverwrites);
    }
    // The first nest that could not join a kernel is why the two are apart.
    for (const auto& [other, why] : refusals) {
      Boundaries& own = entry.group.kernel.boundaries;
      const Boundaries& theirs = entries_[other].group.kernel.boundaries;
      if (own.against(theirs).empty()) own.note(theirs, why);
    }
    for (const BufferId buffer : read) push_unique(touches_[buffer].readers, chosen);
    if (nest.store.buffer >= 0) touches_[nest.store.buffer] = {chosen, {}};
    if (nest.host.index() != 0) last_host_step_ = chosen;
    if (std::holds_alternative<graph::LoopBegin>(nest.host) ||
        std::holds_alternative<loops::Repeat>(nest.host)) {
      for (Entry& earlier : entries_) earlier.is_needed = true;  // None may move in or out.
    }
  }

  std::vector<Kernel> kernels() {
    std::erase_if(entries_, [](const Entry& entry) { return entry.absorbed_by >= 0; });
    std::ranges::sort(entries_, {}, &Entry::turn);
    return mapped(entries_, [](const Entry& entry) { return entry.group.kernel; });
  }

 private:
  struct Entry {
    Group group;
    int turn;
    bool is_needed = false;
    int absorbed_by = -1;
  };
  struct Touches {
    int writer = -1;
    std::vector<int> readers;  ///< Since that write.
  };

  int resolve(int entry) const {
    while (entries_[entry].absorbed_by >= 0) entry = entries_[entry].absorbed_by;
    return entry;
  }

  std::vector<int> writers_of(const std::vector<BufferId>& buffers) const {
    std::vector<int> writers;
    for (const BufferId buffer : buffers) {
      if (touches_[buffer].writer >= 0) push_unique(writers, resolve(touches_[buffer].writer));
    }
    std::ranges::sort(writers, std::greater(), [&](int entry) { return entries_[entry].turn; });
    return writers;
  }

  /// The groups that must run first. What follows a host step may use the size that it defines.
  std::vector<int> needs_of(const Nest& nest, std::vector<BufferId> touched) const {
    const BufferId written = nest.store.buffer;
    if (written >= 0) touched.push_back(written);
    std::vector<int> needs = writers_of(touched);
    if (written >= 0)
      needs.insert(needs.end(), touches_[written].readers.begin(), touches_[written].readers.end());
    if (last_host_step_ >= 0) needs.push_back(last_host_step_);
    return needs;
  }

  /// Producers first, those of wider elements before the others, then kernels that read the same
  /// buffers, then recent small ones.
  std::vector<int> candidates(const Nest& nest, const std::vector<BufferId>& read) const {
    std::vector<int> found = writers_of(read);
    std::ranges::stable_sort(found, std::greater(), [&](int entry) {
      const Group& group = entries_[entry].group;
      const auto own =
          std::ranges::find_if(read, [&](BufferId buffer) { return group.writes(buffer); });
      return group.kernel.kind == Kind::Contraction ? bytes_of(module_.buffers[*own].dtype) : 0;
    });
    // The imaginary part of a transform directly follows its real part.
    if (nest.store.value->kind == loops::Kind::Fourier && nest.store.value->is_imaginary() &&
        !entries_.empty())
      found.insert(found.begin(), static_cast<int>(entries_.size()) - 1);
    if (options_.runs_once) return found;
    // It may store between the elements that the last writer stored.
    if (const BufferId own = nest.store.buffer; own >= 0 && touches_[own].writer >= 0) {
      const int writer = resolve(touches_[own].writer);
      if (entries_[writer].group.interleaves_with(nest)) {
        std::erase(found, writer);
        found.insert(found.begin(), writer);
      }
    }
    const auto add_sibling = [&](int sibling) {
      const int entry = resolve(sibling);
      const Kernel& kernel = entries_[entry].group.kernel;
      // Elementwise work that merely has a row kernel's size would run there on too few threads.
      const bool alike = (nest.columns == 1) == (kernel.parts[0].columns == 1);
      if (kernel.kind == Kind::Rows && alike) push_unique(found, entry);
    };
    const int64_t elements = (element_count(nest.shape) * nest.columns).hint();
    for (const BufferId buffer : read) {
      const std::vector<int>& readers = touches_[buffer].readers;
      if (!readers.empty() && module_.buffers[buffer].elements.hint() * 8 >= elements)
        add_sibling(readers.back());
    }
    const int count = static_cast<int>(entries_.size());
    // Reductions of the same small inputs may share their arithmetic.
    const auto was_just_read = [&](BufferId buffer) {
      return contains(touches_[buffer].readers, count - 1);
    };
    if (nest.columns != 1 && !read.empty() && std::ranges::all_of(read, was_just_read))
      add_sibling(count - 1);
    for (int entry = count - 1;
         elements < kLaunchBoundElements && entry >= std::max(count - kSiblingsTried, 0); --entry) {
      add_sibling(entry);
    }
    return found;
  }

  bool can_wait_for(int entry, const std::vector<int>& needs) const {
    return !entries_[entry].is_needed || std::ranges::all_of(needs, [&](int need) {
      return entries_[resolve(need)].turn <= entries_[entry].turn;
    });
  }

  /// A nest that reads two kernels brings them together: two GEMMs of one input, as in a gated
  /// layer, or two elementwise kernels.
  Refusal join(int entry, const Nest& nest, const std::vector<BufferId>& read) {
    Entry& host = entries_[entry];
    for (const int writer : writers_of(read)) {
      Entry& other = entries_[writer];
      const bool can_move = !host.is_needed && host.group.kernel.kind == Kind::Rows;
      if (writer == entry || other.is_needed || (other.turn > host.turn && !can_move) ||
          !host.group.can_absorb(other.group))
        continue;
      Group both = host.group;
      both.absorb(other.group);
      if (!both.join(nest).empty()) continue;
      host.group = std::move(both);
      host.turn = std::max(host.turn, other.turn);
      other.absorbed_by = entry;
      return {};
    }
    return host.group.join(nest);
  }

  loops::Module& module_;
  const Options& options_;
  std::vector<Entry> entries_;
  std::vector<Touches> touches_;
  int turns_ = 0, last_host_step_ = -1;
};

}  // namespace

std::vector<Kernel> fuse(loops::Module& module, const Options& options) {
  drop_unread_nests(module);
  Fusion fusion(module, options);
  for (const Nest& nest : std::exchange(module.nests, {})) fusion.add(nest);
  std::vector<Kernel> kernels = fusion.kernels();
  drop_unread_stores(module, kernels);
  return kernels;
}

}  // namespace flyback::schedule

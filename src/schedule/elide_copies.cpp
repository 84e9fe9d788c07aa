#include "base/util.h"
#include "loops/loop_spans.h"
#include "schedule/schedule.h"

namespace flyback::schedule {
namespace {

using loops::Nest;
using Place = loops::Buffer::Place;

/// The positions of the nests that touch a buffer, or -1.
struct Life {
  int first_write = -1, last_write = -1, last_read = -1;
  BufferId merged_into = -1;
};

class Elision {
 public:
  explicit Elision(loops::Module& module) : module_(module), lives_(module.buffers.size()) {
    for (const int position : sequence(module.nests.size())) {
      const Store& store = module.nests[position].store;
      for (const BufferId read : module.buffers_read({&store, 1}))
        lives_[read].last_read = position;
      if (store.buffer < 0) continue;
      Life& life = lives_[store.buffer];
      if (life.first_write < 0) life.first_write = position;
      life.last_write = position;
    }
    const loops::LoopSpans spans(module.nests);
    for (const BufferId buffer : sequence(lives_.size())) {
      int first = place(buffer) == Place::Temporary ? lives_[buffer].first_write : -1;
      spans.widen(first, lives_[buffer].last_read);
    }
  }

  void run() {
    for_each_copy([&](int position, BufferId from, BufferId to) {
      if (can_take_over(position, from, to)) merge(to, from);
    });
    for_each_copy([&](int position, BufferId from, BufferId to) {
      if (can_be_written_directly(position, from, to)) merge(from, to);
    });
    std::erase_if(module_.nests, [&](const Nest& nest) {
      return nest.is_copy && resolve(nest.store.buffer) == resolve(nest.store.value->buffer());
    });
    loops::Substitution renamed(module_.pool, {});
    renamed.on_load = [&](Scalar load) {
      return module_.pool.make(
          {load->kind, load->dtype, resolve(load->buffer()), load->index, load->guard});
    };
    for (Nest& nest : module_.nests) {
      nest.store = renamed(nest.store);
      if (nest.store.buffer >= 0) nest.store.buffer = resolve(nest.store.buffer);
    }
  }

 private:
  Place place(BufferId buffer) const { return module_.buffers[buffer].place; }

  BufferId resolve(BufferId buffer) const {
    while (lives_[buffer].merged_into >= 0) buffer = lives_[buffer].merged_into;
    return buffer;
  }

  void for_each_copy(const std::function<void(int, BufferId, BufferId)>& visit) {
    for (const int position : sequence(module_.nests.size())) {
      const Nest& nest = module_.nests[position];
      if (!nest.is_copy) continue;
      const BufferId from = resolve(nest.store.value->buffer()), to = resolve(nest.store.buffer);
      if (from != to) visit(position, from, to);
    }
  }

  void merge(BufferId gone, BufferId kept) {
    Life &a = lives_[kept], &b = lives_[gone];
    a.last_read = std::max(a.last_read, b.last_read);
    a.last_write = std::max(a.last_write, b.last_write);
    b.merged_into = kept;
  }

  /// The source is dead after the copy, so the temporary can live in its memory. A parameter must
  /// be free again by its final write.
  bool can_take_over(int position, BufferId from, BufferId to) const {
    if (place(to) != Place::Temporary || module_.is_read_only(from) ||
        lives_[from].last_read != position)
      return false;
    return place(from) == Place::Temporary || lives_[to].last_read <= lives_[from].last_write;
  }

  /// What the destination holds now is dead before the temporary is first written.
  bool can_be_written_directly(int position, BufferId from, BufferId to) const {
    const Life& source = lives_[from];
    if (place(from) != Place::Temporary || place(to) == Place::Temporary ||
        source.last_write > position)
      return false;
    if (source.first_write < 0 || lives_[to].last_read != source.first_write)
      return lives_[to].last_read < source.first_write;
    // The writer itself reads it, which is safe only element for element.
    const Nest& writer = module_.nests[source.first_write];
    const auto loads =
        loops::all_of_kind(module_.pool.roots_of({&writer.store, 1}), loops::Kind::Load);
    return writer.whole && writer.columns == 1 && !writer.store.value->is_heavy() &&
           std::ranges::all_of(loads, [&](Scalar load) {
             return resolve(load->buffer()) != to || load->index == writer.store.offset;
           });
  }

  loops::Module& module_;
  std::vector<Life> lives_;
};

}  // namespace

void elide_copies(loops::Module& module) { Elision(module).run(); }

}  // namespace flyback::schedule

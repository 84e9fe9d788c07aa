#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace flyback {

/// Finds by their hashes items that live elsewhere. It is one array, because a standard table's
/// allocation for each entry costs a large graph more than its nodes do.
template <class Item>
class HashIndex {
 public:
  /// An item with this hash that `matches`, or null.
  const Item* find(uint64_t hash, const auto& matches) const {
    for (size_t at = hash; slot(at).item != nullptr; ++at) {
      if (slot(at).hash == hash && matches(*slot(at).item)) return slot(at).item;
    }
    return nullptr;
  }

  void add(uint64_t hash, const Item& item) {
    if (++count_ * 2 > slots_.size()) {
      for (const Slot& old : std::exchange(slots_, std::vector<Slot>(slots_.size() * 4))) {
        if (old.item != nullptr) place(old);
      }
    }
    place({hash, &item});
  }

 private:
  struct Slot {
    uint64_t hash = 0;
    const Item* item = nullptr;
  };

  const Slot& slot(size_t at) const { return slots_[at & (slots_.size() - 1)]; }

  void place(const Slot& entry) {
    size_t at = entry.hash;
    while (slot(at).item != nullptr) ++at;
    slots_[at & (slots_.size() - 1)] = entry;
  }

  std::vector<Slot> slots_ = std::vector<Slot>(16);
  size_t count_ = 0;
};

}  // namespace flyback

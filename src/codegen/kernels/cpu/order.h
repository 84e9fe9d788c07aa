// A stable sort of one row: by insertion if it is short, else by radix, from the lowest byte up.
#pragma once

#include "cpu/common.h"

namespace fly {

template <class Key>
struct Item {
  Key key, position;
};

/// Returns whichever of the two arrays holds the result.
template <class Key>
const Item<Key>* sort_items(Item<Key>* items, Item<Key>* spare, i64 count) {
  constexpr int kFewItems = 32, kDigits = 256;
  if (count <= kFewItems) {
    for (i64 next = 1; next < count; ++next) {
      const Item<Key> item = items[next];
      i64 place = next;
      for (; place > 0 && item.key < items[place - 1].key; --place) items[place] = items[place - 1];
      items[place] = item;
    }
    return items;
  }
  // Distances from the smallest key have no sign, and their high bytes are often all zero.
  Key smallest = items[0].key;
  for (i64 i = 0; i < count; ++i) smallest = minimum(smallest, items[i].key);
  const auto distance = [=](Key key) { return Wrapping<Key>(sub(key, smallest)); };
  Wrapping<Key> used_bits = 0;
  for (i64 i = 0; i < count; ++i) used_bits |= distance(items[i].key);

  for (u32 shift = 0; shift < 8 * sizeof(Key); shift += 8) {
    if (u8(used_bits >> shift) == 0) continue;
    u32 places[kDigits] = {}, total = 0;
    for (i64 i = 0; i < count; ++i) ++places[u8(distance(items[i].key) >> shift)];
    for (u32& place : places) {
      total += place;
      place = total - place;
    }
    for (i64 i = 0; i < count; ++i) spare[places[u8(distance(items[i].key) >> shift)]++] = items[i];
    Item<Key>* const sorted = spare;
    spare = items;
    items = sorted;
  }
  return items;
}

}  // namespace fly

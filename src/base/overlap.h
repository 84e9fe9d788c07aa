// Whether two strided tensors share memory.
#pragma once

#include <cstdint>
#include <span>

namespace flyback {

/// Where a tensor's elements lie. Strides count elements, and may be negative.
struct Footprint {
  const void* first;
  int element_bytes;
  std::span<const int64_t> shape, strides;

  /// From its lowest byte to just past its highest. The two are equal if it has no elements.
  struct Extent {
    uintptr_t begin, end;
  };
  Extent extent() const;
};

/// Exact for interleaved views too, such as the keys and the values of one KV cache. Strides so
/// irregular that the search would take long count as overlapping.
bool overlap(const Footprint& a, const Footprint& b);

}  // namespace flyback

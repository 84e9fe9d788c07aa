#pragma once

#include <map>
#include <mutex>

#include "runtime/device.h"

namespace flyback::api {

/// Recycles memory, since a GPU's own allocator is slow and waits for the device. A block returns
/// only to the stream that it was taken for, where later work cannot overtake its last use.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  explicit Pool(runtime::Device& device) : device_(device) {}

  /// The result may outlive the pool, and any thread may drop it.
  runtime::Memory take(size_t bytes, runtime::Stream stream);

 private:
  using Key = std::pair<runtime::Stream, size_t>;

  runtime::Memory find_or_reserve(const Key& key);

  runtime::Device& device_;
  std::mutex mutex_;
  std::multimap<Key, runtime::Memory> idle_;
};

}  // namespace flyback::api

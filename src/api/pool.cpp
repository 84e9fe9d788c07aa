#include "api/pool.h"

#include <bit>

namespace flyback::api {
namespace {

/// When no idle block fits, and they hold more than this, sizes have moved on: all are freed.
constexpr size_t kMostIdleBytes = 64 << 20;

/// Eight sizes to each power of two, so that dynamic sizes find blocks again.
size_t block_size(size_t bytes) {
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 8, 512);
  return (bytes + step - 1) / step * step;
}

}  // namespace

runtime::Memory Pool::take(size_t bytes, runtime::Stream stream) {
  if (device_.is_capturing(stream)) {
    runtime::Memory block = device_.reserve(bytes);
    device_.keep_for_graph(block, stream);
    return block;
  }
  const std::scoped_lock lock(mutex_);
  const Key key{stream, block_size(bytes)};
  runtime::Memory block = find_or_reserve(key);
  return {block.get(), [pool = weak_from_this(), key, block](void*) {
            if (const std::shared_ptr<Pool> alive = pool.lock()) {
              const std::scoped_lock returning(alive->mutex_);
              alive->idle_.emplace(key, block);
            }
          }};
}

runtime::Memory Pool::find_or_reserve(const Key& key) {
  if (auto found = idle_.extract(key)) return std::move(found.mapped());
  size_t idle_bytes = 0;
  for (const auto& [other, block] : idle_) idle_bytes += other.second;
  if (idle_bytes > kMostIdleBytes) idle_.clear();
  return device_.reserve(key.second);
}

}  // namespace flyback::api

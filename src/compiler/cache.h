// Compiled kernels and tuning choices on disk, keyed by content.
//
// It only ever saves time. An entry appears whole or not at all, a damaged one counts as missing,
// and a folder that cannot be written is simply not used. Processes share it without locks.
#pragma once

#include <atomic>
#include <vector>

#include "base/file.h"

namespace flyback::compiler {

class Cache {
 public:
  /// In `FLYBACK_CACHE_DIR`, else the XDG cache folder. Every key also covers Flyback's version
  /// and `scope`.
  explicit Cache(std::string_view scope);
  /// If it has stored anything, removes the entries that were used longest ago, until the rest fit
  /// in `FLYBACK_CACHE_MIB`.
  ~Cache();

  /// Empty if there is no such entry.
  std::vector<Bytes> find(std::string_view key) const;
  void store(std::string_view key, const std::vector<Bytes>& parts) const;

 private:
  std::string name_of(std::string_view key) const;

  std::string folder_, scope_;
  uint64_t limit_bytes_;
  mutable std::atomic<bool> has_grown_ = false;
};

}  // namespace flyback::compiler

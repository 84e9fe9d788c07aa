// Compiled kernels and tuning choices on disk, keyed by content.
//
// It only ever saves time. An entry appears whole or not at all, a damaged one counts as missing,
// and a folder that cannot be written is simply not used.
#pragma once

#include <vector>

#include "base/file.h"

namespace flyback::compiler {

class Cache {
 public:
  /// In `FLYBACK_CACHE_DIR`, else the XDG cache folder.
  Cache();

  /// Empty if there is no such entry.
  std::vector<Bytes> find(std::string_view key) const;
  void store(std::string_view key, const std::vector<Bytes>& parts) const;

 private:
  std::string path_of(std::string_view key) const;

  std::string folder_;
};

}  // namespace flyback::compiler

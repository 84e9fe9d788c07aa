// Zip archives. Stored entries are mapped, not copied.
#pragma once

#include <map>
#include <vector>

#include "base/file.h"

namespace flyback::import {

class Zip {
 public:
  explicit Zip(const std::string& path);

  std::vector<std::string> names() const;
  bool has(const std::string& name) const { return entries_.contains(name); }
  /// The same bytes each time, at an address fit for any element type.
  Bytes read(const std::string& name);

 private:
  struct Entry {
    uint64_t directory_offset;
    Bytes content;
  };

  Bytes file_;
  std::shared_ptr<void> archive_;
  std::map<std::string, Entry> entries_;
};

}  // namespace flyback::import

// Zip archives. Stored entries are mapped, not copied.
#pragma once

#include <map>
#include <vector>

#include "base/file.h"

namespace flyback::import {

class Zip {
 public:
  explicit Zip(Bytes file);
  Zip(Zip&&) = delete;

  std::vector<std::string> names() const;
  bool has(const std::string& name) const { return directory_offsets_.contains(name); }
  /// As the archive states it, before anything is unpacked.
  uint64_t size_of(const std::string& name);
  /// Up to `wanted` bytes from the entry's start, at an address fit for any element type.
  Bytes read(const std::string& name, uint64_t wanted);
  /// Throws if an entry that `read` has mapped does not match its checksum.
  void check_mapped() const;

  /// What the zip library reads from.
  struct Cursor {
    Bytes file;
    uint64_t position = 0;
  };

 private:
  struct Mapped {
    std::string name;
    Bytes content;
    uint32_t checksum;
  };

  Cursor cursor_;
  std::shared_ptr<void> archive_;
  std::map<std::string, uint64_t> directory_offsets_;
  std::vector<Mapped> mapped_;
};

}  // namespace flyback::import

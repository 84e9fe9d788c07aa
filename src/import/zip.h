// Zip archives. Stored entries are mapped, not copied.
//
// This reads the directory itself: minizip 1.1, which Debian and Ubuntu ship, misreads every offset
// past 4 GiB, and libzip does not tell where an entry lies.
#pragma once

#include <map>
#include <vector>

#include "base/file.h"

namespace flyback::import {

class Zip {
 public:
  explicit Zip(Bytes file);

  std::vector<std::string> names() const;
  bool has(const std::string& name) const { return entries_.contains(name); }
  /// As the archive states it, before anything is unpacked.
  uint64_t size_of(const std::string& name) const { return entry(name).size; }
  /// Up to `wanted` bytes from the entry's start, at an address fit for any element type.
  Bytes read(const std::string& name, uint64_t wanted);
  /// Throws if an entry that `read` has given whole does not match its checksum.
  void check_all_read() const;

 private:
  struct Entry {
    uint64_t flags, method, checksum, packed_size, size, header_offset;
  };

  const Entry& entry(const std::string& name) const;

  Bytes file_;
  std::map<std::string, Entry> entries_;
  std::vector<std::pair<std::string, Bytes>> to_check_;
};

}  // namespace flyback::import

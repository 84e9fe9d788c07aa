// Reading and writing whole files.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace flyback {

/// Read-only bytes that keep alive whatever holds them.
struct Bytes {
  std::string_view view;
  std::shared_ptr<const void> owner;

  static Bytes own(std::string content);
  Bytes slice(size_t offset, size_t size) const { return {view.substr(offset, size), owner}; }
};

Bytes map_file(const std::string& path);

/// Writes beside `path` and renames, so that a failure or a kill never damages an existing file.
void write_file(const std::string& path, std::span<const std::string_view> pieces);
inline void write_file(const std::string& path, std::string_view content) {
  write_file(path, std::span(&content, 1));
}

}  // namespace flyback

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
  /// For the maker to fill. They take no memory until then.
  static Bytes zeros(size_t size);
  Bytes slice(size_t offset, size_t size) const { return {view.substr(offset, size), owner}; }
};

Bytes map_file(const std::string& path);
/// Stops holding in memory these bytes of a mapped file, which stay readable. Leaves others alone.
void release_pages(const Bytes& bytes);

/// Writes beside `path` and renames, so that a failure or a kill never damages an existing file.
void write_file(const std::string& path, std::span<const Bytes> pieces);
inline void write_file(const std::string& path, std::string_view content) {
  const Bytes whole{content, nullptr};
  write_file(path, std::span(&whole, 1));
}

}  // namespace flyback

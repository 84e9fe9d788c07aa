#include "import/zip.h"

#include <minizip/unzip.h>

#include <array>

#include "base/error.h"
#include "base/target.h"
#include "base/util.h"

namespace flyback::import {
namespace {

/// Deflate cannot shrink data by more than this.
constexpr uint64_t kMaxCompression = 1040;
constexpr uint64_t kLongestFirstHeader = 1024;

std::string inflate_current(void* archive, uint64_t size, const std::string& name) {
  std::string content(size, '\0');
  for (uint64_t done = 0; done < size;) {
    const auto wanted = static_cast<unsigned>(std::min<uint64_t>(size - done, 1 << 30));
    const int got = unzReadCurrentFile(archive, content.data() + done, wanted);
    if (got <= 0) fail("its entry {} is damaged", name);
    done += got;
  }
  return content;
}

}  // namespace

Zip::Zip(const std::string& path) : file_(map_file(path)) {
  void* archive = unzOpen64(path.c_str());
  if (archive != nullptr) archive_ = {archive, unzClose};
  // The end record of a truncated archive may be that of another archive inside it.
  const bool is_whole = archive != nullptr && unzGoToFirstFile(archive) == UNZ_OK &&
                        unzOpenCurrentFile(archive) == UNZ_OK &&
                        unzGetCurrentFileZStreamPos64(archive) < kLongestFirstHeader;
  if (!is_whole) fail(file_.view.starts_with("PK") ? "it is truncated" : "it is not a zip archive");
  for (int status = unzGoToFirstFile(archive); status == UNZ_OK;
       status = unzGoToNextFile(archive)) {
    std::array<char, 4096> name{};
    unzGetCurrentFileInfo64(archive, nullptr, name.data(), name.size() - 1, nullptr, 0, nullptr, 0);
    entries_[name.data()].directory_offset = unzGetOffset64(archive);
  }
}

std::vector<std::string> Zip::names() const {
  return mapped(entries_, [](const auto& entry) { return entry.first; });
}

Bytes Zip::read(const std::string& name) {
  const auto found = entries_.find(name);
  if (found == entries_.end()) fail("it has no entry {}", name);
  Bytes& content = found->second.content;
  if (content.owner) return content;

  void* archive = archive_.get();
  unz_file_info64 info{};
  if (unzSetOffset64(archive, found->second.directory_offset) != UNZ_OK ||
      unzGetCurrentFileInfo64(archive, &info, nullptr, 0, nullptr, 0, nullptr, 0) != UNZ_OK ||
      unzOpenCurrentFile(archive) != UNZ_OK) {
    fail("its entry {} is damaged, encrypted or compressed in an unknown way", name);
  }
  const uint64_t start = unzGetCurrentFileZStreamPos64(archive), size = info.uncompressed_size;
  const uint64_t room = file_.view.size() - std::min<uint64_t>(start, file_.view.size());
  const bool stored = info.compression_method == 0;
  if (size > room * (stored ? 1 : kMaxCompression)) fail("its entry {} is truncated", name);
  content = stored && start % kVectorBytes == 0 ? file_.slice(start, size)
                                                : Bytes::own(inflate_current(archive, size, name));
  if (unzCloseCurrentFile(archive) != UNZ_OK) fail("its entry {} is damaged", name);
  return content;
}

}  // namespace flyback::import

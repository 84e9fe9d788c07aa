#include "import/zip.h"

#include <minizip/unzip.h>

#include <array>

#include "base/error.h"
#include "base/limits.h"
#include "base/parallel.h"
#include "base/target.h"
#include "base/util.h"

namespace flyback::import {
namespace {

/// Deflate cannot shrink data by more than this.
constexpr uint64_t kMaxCompression = 1040;
constexpr uint64_t kLongestFirstHeader = 1024;
constexpr uint64_t kStepBytes = 16 << 20;

void* open_in_memory(Zip::Cursor& cursor) {
  zlib_filefunc64_def functions{
      .zopen64_file = [](void* opaque, const void*, int) { return opaque; },
      .zread_file = [](void*, void* stream, void* to, uLong count) -> uLong {
        auto& [file, position] = *static_cast<Zip::Cursor*>(stream);
        if (position >= file.view.size()) return 0;
        count = file.view.copy(static_cast<char*>(to), count, position);
        position += count;
        return count;
      },
      .ztell64_file = [](void*, void* stream) -> ZPOS64_T {
        return static_cast<Zip::Cursor*>(stream)->position;
      },
      .zseek64_file = [](void*, void* stream, ZPOS64_T offset, int origin) -> long {
        auto& [file, position] = *static_cast<Zip::Cursor*>(stream);
        position = offset + (origin == ZLIB_FILEFUNC_SEEK_END   ? file.view.size()
                             : origin == ZLIB_FILEFUNC_SEEK_CUR ? position
                                                                : 0);
        return 0;
      },
      .zclose_file = [](void*, void*) { return 0; },
      .zerror_file = [](void*, void*) { return 0; },
      .opaque = &cursor};
  return unzOpen2_64("", &functions);
}

/// Makes the entry the archive's current one.
unz_file_info64 go_to(void* archive, const std::map<std::string, uint64_t>& offsets,
                      const std::string& name) {
  if (!offsets.contains(name)) fail("it has no entry {}", name);
  unz_file_info64 info{};
  if (unzSetOffset64(archive, offsets.at(name)) != UNZ_OK ||
      unzGetCurrentFileInfo64(archive, &info, nullptr, 0, nullptr, 0, nullptr, 0) != UNZ_OK) {
    fail("its entry {} is damaged", name);
  }
  return info;
}

Bytes copy_current(void* archive, uint64_t size, const std::string& name) {
  Bytes content = Bytes::zeros(size);
  for (uint64_t done = 0; done < size;) {
    const int got = unzReadCurrentFile(archive, const_cast<char*>(content.view.data()) + done,
                                       std::min(size - done, kStepBytes));
    if (got <= 0) fail("its entry {} is damaged", name);
    done += got;
  }
  return content;
}

}  // namespace

Zip::Zip(Bytes file) : cursor_{std::move(file)} {
  if (cursor_.file.view.empty()) fail("it is empty");
  if (!cursor_.file.view.starts_with("PK")) fail("it is not a zip archive");
  void* archive = open_in_memory(cursor_);
  if (archive != nullptr) archive_ = {archive, unzClose};
  unz_global_info64 whole{};
  if (archive != nullptr) unzGetGlobalInfo64(archive, &whole);
  const auto check_count = [](uint64_t entries) {
    if (entries > limits::kArchiveEntries)
      fail("it has more entries than the limit of {}", limits::kArchiveEntries);
  };
  check_count(whole.number_entry);
  // The end record of a truncated archive may be that of another archive inside it.
  const bool is_whole = archive != nullptr && unzGoToFirstFile(archive) == UNZ_OK &&
                        unzOpenCurrentFile(archive) == UNZ_OK &&
                        unzGetCurrentFileZStreamPos64(archive) < kLongestFirstHeader;
  if (!is_whole) fail("it is truncated, or its directory is damaged");
  for (int status = unzGoToFirstFile(archive); status == UNZ_OK;
       status = unzGoToNextFile(archive)) {
    std::array<char, 4096> name{};
    unzGetCurrentFileInfo64(archive, nullptr, name.data(), name.size() - 1, nullptr, 0, nullptr, 0);
    directory_offsets_[name.data()] = unzGetOffset64(archive);
    check_count(directory_offsets_.size());
  }
}

std::vector<std::string> Zip::names() const {
  return mapped(directory_offsets_, [](const auto& entry) { return entry.first; });
}

uint64_t Zip::size_of(const std::string& name) {
  return go_to(archive_.get(), directory_offsets_, name).uncompressed_size;
}

Bytes Zip::read(const std::string& name, uint64_t wanted) {
  void* archive = archive_.get();
  const unz_file_info64 info = go_to(archive, directory_offsets_, name);
  if ((info.flag & 1) != 0) fail("its entry {} is encrypted", name);
  const bool stored = info.compression_method == 0;
  if (!stored && info.compression_method != Z_DEFLATED)
    fail("its entry {} is compressed, but not by deflate", name);
  if (unzOpenCurrentFile(archive) != UNZ_OK) fail("its entry {} is damaged", name);
  const Bytes& file = cursor_.file;
  const uint64_t start = unzGetCurrentFileZStreamPos64(archive), size = info.uncompressed_size;
  if (start > file.view.size() ||
      size > (file.view.size() - start) * (stored ? 1 : kMaxCompression)) {
    fail("its entry {} is truncated", name);
  }
  const bool has_checksum = info.crc != 0;  // PyTorch can be told to write none.
  if (stored && start % kVectorBytes == 0) {
    if (has_checksum)
      mapped_.push_back({name, file.slice(start, size), static_cast<uint32_t>(info.crc)});
    return file.slice(start, std::min(size, wanted));
  }
  Bytes content = copy_current(archive, std::min(size, wanted), name);
  if (unzCloseCurrentFile(archive) != UNZ_OK && has_checksum) fail("its entry {} is damaged", name);
  if (content.view.size() >= kStepBytes) release_pages(file);
  return content;
}

void Zip::check_mapped() const {
  parallel_for(mapped_.size(), [&](size_t index) {
    const auto& [name, content, checksum] = mapped_[index];
    uLong found = 0;
    for (size_t at = 0; at < content.view.size(); at += kStepBytes) {
      const Bytes step = content.slice(at, kStepBytes);
      found = crc32_z(found, reinterpret_cast<const Bytef*>(step.view.data()), step.view.size());
      release_pages(step);
    }
    if (found != checksum) fail("its entry {} is damaged", name);
  });
}

}  // namespace flyback::import

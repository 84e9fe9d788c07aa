#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>

#include "base/error.h"

namespace flyback {
namespace {

using File = std::unique_ptr<FILE, decltype([](FILE* file) { std::fclose(file); })>;

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

Bytes Bytes::own(std::string content) {
  auto owner = std::make_shared<std::string>(std::move(content));
  return {*owner, owner};
}

Bytes map_file(const std::string& path) {
  const File file(std::fopen(path.c_str(), "rbe"));
  struct stat status{};
  if (!file || fstat(fileno(file.get()), &status) != 0) {
    fail("cannot read {}: {}", path, last_error());
  }
  if (!S_ISREG(status.st_mode)) fail("cannot read {}: it is not a regular file", path);
  const size_t size = status.st_size;
  if (size == 0) return {};
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fileno(file.get()), 0);
  if (address == MAP_FAILED) fail("cannot read {}: {}", path, last_error());
  return {{static_cast<const char*>(address), size},
          std::shared_ptr<void>(address, [size](void* mapped) { munmap(mapped, size); })};
}

void write_file(const std::string& path, std::span<const std::string_view> pieces) {
  struct stat status{};
  if (stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    fail("cannot write {}: it is not a regular file", path);
  }
  const std::string draft = text("{}.{:08x}.part", path, std::random_device()());
  const File file(std::fopen(draft.c_str(), "wbxe"));
  if (!file) fail("cannot write {}: {}", path, last_error());
  bool written = true;
  for (const std::string_view piece : pieces) {
    if (piece.empty()) continue;
    written = written && std::fwrite(piece.data(), 1, piece.size(), file.get()) == piece.size();
  }
  if (!written || std::fflush(file.get()) != 0 || std::rename(draft.c_str(), path.c_str()) != 0) {
    const std::string cause = last_error();
    unlink(draft.c_str());
    fail("cannot write {}: {}", path, cause);
  }
}

}  // namespace flyback

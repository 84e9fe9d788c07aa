#include "base/file.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <system_error>

#include "base/draft.h"
#include "base/error.h"
#include "base/progress.h"

namespace flyback {
namespace {

using File = std::unique_ptr<FILE, decltype([](FILE* file) { std::fclose(file); })>;

std::string last_error() { return std::generic_category().message(errno); }

struct Unmap {
  size_t size;
  void operator()(void* address) const { munmap(address, size); }
};

/// Large files go out in steps of this size, so that mapped pieces need not stay in memory.
constexpr size_t kWriteBytes = 64 << 20;

}  // namespace

Bytes Bytes::zeros(size_t size) {
  void* memory = std::calloc(std::max<size_t>(size, 1), 1);
  if (memory == nullptr) fail("out of memory: cannot allocate {} bytes", size);
  return {{static_cast<char*>(memory), size}, std::shared_ptr<void>(memory, std::free)};
}

Bytes Bytes::own(std::string content) {
  auto owner = std::make_shared<std::string>(std::move(content));
  return {*owner, owner};
}

Bytes map_file(const std::string& path) {
  struct stat status{};
  // Opening a named pipe would wait for its writer.
  if (stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode))
    fail("cannot read {}: it is not a regular file", path);
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file || fstat(fileno(file.get()), &status) != 0) {
    fail("cannot read {}: {}", path, last_error());
  }
  const size_t size = status.st_size;
  if (size == 0) return {};
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fileno(file.get()), 0);
  if (address == MAP_FAILED) fail("cannot read {}: {}", path, last_error());
  return {{static_cast<const char*>(address), size}, std::shared_ptr<void>(address, Unmap{size})};
}

void release_pages(const Bytes& bytes) {
  if (std::get_deleter<Unmap>(bytes.owner) == nullptr) return;
  const size_t before = reinterpret_cast<uintptr_t>(bytes.view.data()) % getpagesize();
  madvise(const_cast<char*>(bytes.view.data()) - before, before + bytes.view.size(), MADV_DONTNEED);
}

void write_file(const std::string& path, std::span<const Bytes> pieces) {
  const Draft draft(path);
  size_t total = 0;
  for (const Bytes& piece : pieces) total += piece.view.size();
  std::optional<Progress> progress;
  if (total > kWriteBytes) progress.emplace("writing", total);
  for (const Bytes& piece : pieces) {
    for (size_t at = 0; at < piece.view.size(); at += kWriteBytes) {
      const Bytes step = piece.slice(at, kWriteBytes);
      draft.append(step.view);
      release_pages(step);
      if (progress) progress->advance(step.view.size());
    }
  }
  draft.publish();
}

}  // namespace flyback

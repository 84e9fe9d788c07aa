#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <random>
#include <system_error>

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

/// A file in the making. It gets a name only once it is whole, so a kill leaves nothing behind.
/// Some file systems, such as NFS, have no files without names, and there it has one all along.
class Draft {
 public:
  explicit Draft(const std::string& path)
      : path_(path), name_(text("{}.{:08x}.part", path, std::random_device()())) {
    const std::filesystem::path folder = std::filesystem::path(path).remove_filename() / ".";
    const int flags = O_TMPFILE | O_WRONLY | O_CLOEXEC;
    const int nameless =
        access(kOwnFiles, X_OK) == 0 ? open(folder.c_str(), flags, DEFFILEMODE) : -1;
    is_named_ = nameless < 0;
    file_.reset(is_named_ ? std::fopen(name_.c_str(), "wbxe") : fdopen(nameless, "wb"));
    check(file_ != nullptr);
  }
  ~Draft() { unlink(name_.c_str()); }
  Draft(Draft&&) = delete;

  void set_mode(mode_t mode) const { fchmod(fileno(file_.get()), mode); }
  void append(std::string_view bytes) const {
    check(std::fwrite(bytes.data(), bytes.size(), 1, file_.get()) == 1);
  }

  void publish() const {
    const auto link_as = [&](const std::string& name) {
      const std::string own = text("{}/{}", kOwnFiles, fileno(file_.get()));
      return linkat(AT_FDCWD, own.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
    };
    check(std::fflush(file_.get()) == 0);
    if (!is_named_ && link_as(path_)) return;
    // Only a rename can replace a file.
    check((is_named_ || link_as(name_)) && std::rename(name_.c_str(), path_.c_str()) == 0);
  }

 private:
  void check(bool succeeded) const {
    if (!succeeded) fail("cannot write {}: {}", path_, last_error());
  }

  static constexpr const char* kOwnFiles = "/proc/self/fd";

  std::string path_, name_;
  File file_;
  bool is_named_;
};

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
  struct stat status{};
  const bool exists = stat(path.c_str(), &status) == 0;
  if (exists && !S_ISREG(status.st_mode)) fail("cannot write {}: it is not a regular file", path);
  const Draft draft(path);
  if (exists) draft.set_mode(status.st_mode & ACCESSPERMS);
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

#include "base/draft.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>

#include "base/error.h"

namespace flyback {
namespace {

constexpr const char* kOwnFiles = "/proc/self/fd";

/// Negative if there can be no such file beside `path`, or no way to name it later.
int open_nameless(const std::string& path) {
  if (access(kOwnFiles, X_OK) != 0) return -1;
  const std::filesystem::path folder = std::filesystem::path(path).remove_filename() / ".";
  return open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, DEFFILEMODE);
}

/// The file that a symbolic link leads to, which need not exist yet.
std::string followed(const std::string& path) {
  constexpr int kMostLinks = 40;  // As Linux has it.
  std::filesystem::path file = path;
  std::error_code unknown;
  for (int links = 0; is_symlink(file, unknown); ++links) {
    if (links == kMostLinks) fail("cannot write {}: its symbolic links form a loop", path);
    file = file.parent_path() / read_symlink(file);
  }
  return file;
}

}  // namespace

Draft::Draft(const std::string& path)
    : path_(followed(path)),
      name_(text("{}.{:08x}.part", path_, std::random_device()())),
      file_(nullptr, std::fclose) {
  struct stat status{};
  const bool exists = stat(path.c_str(), &status) == 0;
  if (exists && !S_ISREG(status.st_mode)) fail("cannot write {}: it is not a regular file", path);
  const int nameless = open_nameless(path_);
  is_named_ = nameless < 0;
  file_.reset(is_named_ ? std::fopen(name_.c_str(), "wbxe") : fdopen(nameless, "wb"));
  check(file_ != nullptr);
  if (exists) fchmod(fileno(file_.get()), status.st_mode & ACCESSPERMS);
}

Draft::~Draft() { unlink(name_.c_str()); }

void Draft::append(std::string_view bytes) const {
  check(std::fwrite(bytes.data(), bytes.size(), 1, file_.get()) == 1);
}

void Draft::publish() const {
  const auto link_as = [&](const std::string& name) {
    const std::string own = text("{}/{}", kOwnFiles, fileno(file_.get()));
    return linkat(AT_FDCWD, own.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
  };
  check(std::fflush(file_.get()) == 0);
  if (!is_named_ && link_as(path_)) return;
  // Only a rename can replace a file.
  check((is_named_ || link_as(name_)) && std::rename(name_.c_str(), path_.c_str()) == 0);
}

void Draft::check(bool succeeded) const {
  if (!succeeded) fail("cannot write {}: {}", path_, std::generic_category().message(errno));
}

}  // namespace flyback

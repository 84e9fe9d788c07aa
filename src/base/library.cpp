#include "base/library.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace flyback {
namespace {

/// The loader takes a path that it has seen for the library that it loaded from there, and
/// descriptors are reused. So each load spells its path differently, with a counter in binary.
std::string unseen_path_to(int descriptor) {
  static std::atomic<uint64_t> loads;
  std::string path = "/proc/self/fd/";
  for (uint64_t bits = ++loads; bits != 0; bits >>= 1) path += (bits & 1) != 0 ? "./" : "/";
  return path + std::to_string(descriptor);
}

}  // namespace

std::optional<Library> Library::open(const std::string& name) {
  void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (handle == nullptr) return std::nullopt;
  return Library({handle, dlclose});
}

Library Library::from_image(std::string_view image) {
  const int descriptor = memfd_create("flyback", MFD_CLOEXEC);
  const bool written =
      descriptor >= 0 && write(descriptor, image.data(), image.size()) == std::ssize(image);
  const std::string cause = std::generic_category().message(errno);
  void* handle = written ? dlopen(unseen_path_to(descriptor).c_str(), RTLD_NOW) : nullptr;
  if (descriptor >= 0) close(descriptor);
  if (handle == nullptr) fail("cannot load a CPU kernel: {}", written ? dlerror() : cause);
  return Library({handle, dlclose});
}

void* Library::find(const char* name) const {
  void* address = dlsym(handle_.get(), name);
  if (address == nullptr) fail("{}", dlerror());
  return address;
}

}  // namespace flyback

#include "base/library.h"

#include <dlfcn.h>
#include <elf.h>
#include <gnu/lib-names.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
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

/// Empty if `image` does not start with an ELF header.
std::string processor_of(std::string_view image) {
  Elf64_Ehdr header{};
  if (image.size() < sizeof header || !image.starts_with(ELFMAG)) return "";
  std::memcpy(&header, image.data(), sizeof header);
  switch (header.e_machine) {
    case EM_X86_64: return "x86-64";
    case EM_AARCH64: return "aarch64";
    case EM_PPC64: return "ppc64";
    case EM_RISCV: return "riscv";
    default: return text("the ELF machine {}", header.e_machine);
  }
}

}  // namespace

void Library::require_this_processor(std::string_view image) {
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&processor_of), &own);
  const std::string wanted = processor_of(image),
                    here =
                        processor_of({static_cast<const char*>(own.dli_fbase), sizeof(Elf64_Ehdr)});
  if (wanted.empty() || wanted == here) return;
  fail("the program is for {} processors, but this one is {}: compile it again on {}", wanted, here,
       here);
}

std::optional<Library> Library::open(const std::string& name) {
  void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (handle == nullptr) return std::nullopt;
  return Library({handle, dlclose});
}

bool Library::is_loaded(const std::string& name) {
  void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr && dlclose(handle) == 0;
}

Library Library::from_image(std::string_view image) {
  // Kernels name no library, so they look for its functions among those that all can see.
  [[maybe_unused]] static const void* const math = dlopen(LIBM_SO, RTLD_NOW | RTLD_GLOBAL);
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

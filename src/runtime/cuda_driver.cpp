#include "runtime/cuda_driver.h"

#include "base/error.h"
#include "base/library.h"
#include "runtime/device.h"

namespace flyback::runtime::cuda {
namespace {

const char* describe(const Driver& loaded, int status) {
  const char* description = nullptr;
  loaded.error_string(status, &description);
  return description != nullptr ? description : "an unknown error";
}

Driver load() {
  const std::optional<Library> library = Library::open("libcuda.so.1");
  if (!library)
    fail(
        "the device cuda needs an NVIDIA driver, and this machine has none (libcuda.so.1 was not "
        "found)");
  Driver loaded;
  try {
#define FLYBACK_BIND(name, exported, ...) library->bind(loaded.name, #exported);
    FLYBACK_CUDA_FUNCTIONS(FLYBACK_BIND)
#undef FLYBACK_BIND
  } catch (const Error& error) {
    fail("the NVIDIA driver is too old: Flyback needs CUDA 12.3 or later ({})", error.what());
  }
  if (const int status = loaded.init(0); status != 0)
    fail("the NVIDIA driver cannot start: {}", describe(loaded, status));
  return loaded;
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = load();
  return loaded;
}

void check(int status, const char* doing) {
  if (status == kOutOfMemory) throw OutOfMemory(text("cannot {}: out of GPU memory", doing));
  if (status != 0) fail("cannot {}: {}", doing, describe(driver(), status));
}

Current::~Current() {
  Handle context = nullptr;
  driver().pop_context(&context);
}

}  // namespace flyback::runtime::cuda

#include "runtime/openmp.h"

#include <pthread.h>

#include "base/error.h"
#include "base/library.h"

namespace flyback::runtime::openmp {
namespace {

constexpr const char* kName = "libgomp.so.1";

struct Functions {
  Functions() {
    const std::optional<Library> library = Library::open(kName);
    if (!library) fail("CPU kernels need {}: install libgomp1, or import torch first", kName);
    library->bind(max_threads, "omp_get_max_threads");
    library->bind(own_thread, "omp_get_thread_num");
    library->bind(parallel, "GOMP_parallel");
    library->bind(pause, "omp_pause_resource_all");
  }

  int (*max_threads)() = nullptr;
  int (*own_thread)() = nullptr;
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
  int (*pause)(int kind) = nullptr;
};

const Functions& functions() {
  static const Functions loaded;
  return loaded;
}

/// A forked child has none of its parent's threads, but OpenMP would wait for them. So the forking
/// thread ends its pool first, and both processes start a new one when they need it.
void end_pool() {
  constexpr int kSoftPause = 1;
  if (Library::is_loaded(kName)) functions().pause(kSoftPause);
}
[[maybe_unused]] const int kForkHandler = pthread_atfork(end_pool, nullptr, nullptr);

}  // namespace

int max_threads() { return functions().max_threads(); }

void on_each_thread(const std::function<void(int)>& work) {
  using Work = std::function<void(int)>;
  const auto start = [](void* own) { (*static_cast<Work*>(own))(functions().own_thread()); };
  functions().parallel(start, const_cast<Work*>(&work), 0, 0);
}

}  // namespace flyback::runtime::openmp

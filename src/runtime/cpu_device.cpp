#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "base/error.h"
#include "base/library.h"
#include "base/processor.h"
#include "runtime/device.h"

namespace flyback::runtime {
namespace {

constexpr std::align_val_t kAlignment{64};
using Kernel = void(const void* arguments, int64_t task, char* scratch);

Memory allocate_aligned(size_t bytes) {
  // The library would round a size near the largest up to a small one.
  void* memory = bytes > PTRDIFF_MAX ? nullptr : operator new(bytes, kAlignment, std::nothrow);
  if (memory == nullptr) throw OutOfMemory(text("cannot allocate {} bytes: out of memory", bytes));
  return {memory, [](void* held) { operator delete(held, kAlignment); }};
}

class CpuReplay : public Replay {
 public:
  void run(std::span<const Dispatch> dispatches, Stream) override {
    for (const Dispatch& dispatch : dispatches) {
      auto* kernel = reinterpret_cast<Kernel*>(dispatch.kernel);
      const int threads =
          static_cast<int>(std::min<int64_t>(omp_get_max_threads(), dispatch.blocks));
      if (threads <= 0) continue;
      const size_t stride = (dispatch.scratch_bytes + size_t{4095}) & ~size_t{4095};
      if (threads * stride > scratch_bytes_) {
        scratch_ = allocate_aligned(threads * stride);
        scratch_bytes_ = threads * stride;
      }
      char* scratch = static_cast<char*>(scratch_.get());
      // The team keeps one size, since OpenMP would otherwise end and start threads between
      // kernels.
#pragma omp parallel if (threads > 1)
      if (const int thread = omp_get_thread_num(), team = std::min(threads, omp_get_num_threads());
          thread < team) {
        for (int64_t task = dispatch.blocks * thread / team;
             task < dispatch.blocks * (thread + 1) / team; ++task) {
          kernel(dispatch.arguments.data(), task, scratch + thread * stride);
        }
      }
    }
  }

 private:
  Memory scratch_;
  size_t scratch_bytes_ = 0;
};

class CpuDevice : public Device {
 public:
  Target target() const override { return Target::this_cpu(); }

  Memory reserve(size_t bytes) override { return allocate_aligned(bytes); }

  Memory allocate(size_t bytes, uint8_t byte) override {
    Memory memory = allocate_aligned(bytes);
    std::memset(memory.get(), byte, bytes);
    return memory;
  }

  void upload(void* to, std::string_view from, Stream) override {
    from.copy(static_cast<char*>(to), from.size());
  }

  void upload_all(std::span<const std::pair<void*, Bytes>> copies, Stream) override {
    for (const auto& [to, from] : copies) upload(to, from.view, nullptr);
  }

  void download(std::span<const Download> copies, Stream) override {
    for (const auto& [to, from, bytes] : copies)
      std::copy_n(static_cast<const char*>(from), bytes, static_cast<char*>(to));
  }

  Memory load(const program::Code& code, const Target& compiled_for) override {
    if (compiled_for.level > target().level) {
      fail("the program is for {}, but this processor lacks {}: compile it with --arch {}",
           compiled_for.arch(), join(missing_instructions(compiled_for.level)), target().arch());
    }
    const auto library = std::make_shared<Library>(Library::from_image(code.binary.view));
    Kernel* kernel = nullptr;
    library->bind(kernel, code.name.c_str());
    return {library, reinterpret_cast<void*>(kernel)};
  }

  std::unique_ptr<Replay> make_replay(const Target&, const LaunchOptions&) override {
    return std::make_unique<CpuReplay>();
  }

  double time(const std::function<void()>& enqueue, Stream) override {
    const auto start = std::chrono::steady_clock::now();
    enqueue();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  int32_t* fault() override {
    thread_local int32_t flag = 0;
    return &flag;
  }

  std::shared_ptr<int32_t> new_fault() override { return std::make_shared<int32_t>(0); }
};

}  // namespace

Device& cpu_device() {
  static CpuDevice device;
  return device;
}

}  // namespace flyback::runtime

#include "runtime/cpu_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "base/error.h"
#include "base/library.h"
#include "base/processor.h"
#include "runtime/cpu_replay.h"

namespace flyback::runtime {
namespace {

constexpr size_t kCacheLine = 64, kHugePage = 2 << 20;

/// Huge pages save TLB misses, and spread a large tile evenly over the sets of L2.
Memory allocate_aligned(size_t bytes) {
  const std::align_val_t alignment{bytes < kHugePage ? kCacheLine : kHugePage};
  // The library would round a size near the largest up to a small one.
  void* memory = bytes > PTRDIFF_MAX ? nullptr : operator new(bytes, alignment, std::nothrow);
  if (memory == nullptr) throw OutOfMemory(text("cannot allocate {} bytes: out of memory", bytes));
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
  return {memory, [alignment](void* held) { operator delete(held, alignment); }};
}

}  // namespace

Memory CpuDevice::reserve(size_t bytes) { return allocate_aligned(bytes); }

Memory CpuDevice::allocate(size_t bytes, uint8_t byte) {
  Memory memory = allocate_aligned(bytes);
  std::memset(memory.get(), byte, bytes);
  return memory;
}

void CpuDevice::upload(void* to, std::string_view from, Stream) {
  from.copy(static_cast<char*>(to), from.size());
}

void CpuDevice::upload_all(std::span<const std::pair<void*, Bytes>> copies, Stream) {
  for (const auto& [to, from] : copies) upload(to, from.view, nullptr);
}

void CpuDevice::download(std::span<const Download> copies, Stream) {
  for (const auto& [to, from, bytes] : copies)
    std::copy_n(static_cast<const char*>(from), bytes, static_cast<char*>(to));
}

Memory CpuDevice::load(const program::Code& code, const Target& compiled_for) {
  Library::require_this_processor(code.binary.view);
  if (const auto missing = missing_instructions(compiled_for.cpu()); !missing.empty()) {
    fail("the program is for {}, but this processor lacks {}: compile it with --arch {}",
         compiled_for.arch(), join(missing), target().arch());
  }
  const auto library = std::make_shared<Library>(Library::from_image(code.binary.view));
  CpuKernel* kernel = nullptr;
  library->bind(kernel, code.name.c_str());
  return {library, reinterpret_cast<void*>(kernel)};
}

std::unique_ptr<Replay> CpuDevice::make_replay(const Target&, const LaunchOptions&) {
  return make_cpu_replay(*this);
}

double CpuDevice::time(const std::function<void()>& enqueue, Stream) {
  const auto start = std::chrono::steady_clock::now();
  enqueue();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

int32_t* CpuDevice::fault() {
  thread_local int32_t flag = 0;
  return &flag;
}

Device& cpu_device() {
  static CpuDevice device;
  return device;
}

}  // namespace flyback::runtime

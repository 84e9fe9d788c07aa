#include "compiler/toolchain.h"

#include <sched.h>

#include <atomic>
#include <future>

#include "base/text.h"
#include "codegen/kernel_sources.h"
#include "compiler/cache.h"

namespace flyback::compiler {
namespace {

size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace

std::unique_ptr<Toolchain> Toolchain::for_target(const Target& target) {
  return target.is_cuda() ? nvrtc_toolchain(target) : system_toolchain(target);
}

void Toolchain::build(std::span<program::Code> codes) const {
  const Cache cache;
  std::string common = identity();
  for (const codegen::KernelSource& header : codegen::kernel_sources()) common += header.content;
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < codes.size(); i = next++) {
      program::Code& code = codes[i];
      const std::string key = common + code.source;
      std::vector<Bytes> parts = cache.find(key);
      if (parts.size() != 2) {
        Built built = compile(code.source);
        parts = {Bytes::own(std::move(built.binary)), Bytes::own(std::move(built.ptx))};
        cache.store(key, parts);
      }
      code.binary = parts[0];
      code.ptx = parts[1];
    }
  };
  std::vector<std::future<void>> workers;
  while (workers.size() < std::min(usable_cores(), codes.size()))
    workers.push_back(std::async(std::launch::async, work));
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace flyback::compiler

#include "base/target.h"

#include <array>

#include "base/error.h"
#include "base/processor.h"
#include "base/util.h"

namespace flyback {
namespace {

constexpr std::array<std::string_view, 4> kCpuLevels = {"portable", "avx2", "avx512",
                                                        "avx512_bf16"};

/// The processor count is that of a typical chip; it only steers the choice of tiles.
struct Gpu {
  int sm, processors, shared_kib;
  std::string str() const { return text("sm_{}", sm); }
};
constexpr auto kGpus = std::to_array<Gpu>({{80, 108, 163},
                                           {86, 84, 99},
                                           {87, 16, 163},
                                           {89, 58, 99},
                                           {90, 132, 227},
                                           {100, 148, 227},
                                           {103, 148, 227},
                                           {120, 170, 99},
                                           {121, 48, 99}});

CpuLevel best_cpu_level() {
  auto level = static_cast<CpuLevel>(kCpuLevels.size() - 1);
  while (!missing_instructions(level).empty())
    level = static_cast<CpuLevel>(static_cast<int>(level) - 1);
  return level;
}

}  // namespace

std::string_view name_of(DeviceKind device) { return device == DeviceKind::Cuda ? "cuda" : "cpu"; }

DeviceKind parse_device(std::string_view name) {
  if (name == "cpu") return DeviceKind::Cpu;
  if (name == "cuda") return DeviceKind::Cuda;
  unsupported("the device '{}' is not supported: use cpu or cuda", name);
}

Target Target::this_cpu() {
  static const CpuLevel level = best_cpu_level();
  return {.level = level};
}

Target Target::named(DeviceKind device, std::string_view arch) {
  if (device == DeviceKind::Cpu) {
    for (const int level : sequence(kCpuLevels.size())) {
      if (kCpuLevels[level] == arch) return {.level = static_cast<CpuLevel>(level)};
    }
    fail("'{}' is not an architecture of the device cpu: use one of {}{}", arch, join(kCpuLevels),
         arch.starts_with("sm_") ? ", or the device cuda" : "");
  }
  for (const Gpu& gpu : kGpus) {
    if (gpu.str() != arch) continue;
    return {.device = device,
            .sm = gpu.sm,
            .processors = gpu.processors,
            .shared_bytes = gpu.shared_kib * 1024};
  }
  fail("'{}' is not a supported architecture of the device cuda: use one of {}", arch, join(kGpus));
}

std::string Target::arch() const {
  return is_cuda() ? text("sm_{}", sm) : std::string(kCpuLevels[static_cast<size_t>(level)]);
}

}  // namespace flyback

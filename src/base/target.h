// The machine that a program is compiled for.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace flyback {

enum class DeviceKind : uint8_t { Cpu, Cuda };
std::string_view name_of(DeviceKind device);
DeviceKind parse_device(std::string_view name);

/// Each level has all the instructions of those before it. `Avx512` includes VNNI.
enum class CpuLevel : uint8_t { Portable, Avx2, Avx512, Avx512Bf16 };

struct Target {
  DeviceKind device = DeviceKind::Cpu;
  CpuLevel level = CpuLevel::Portable;
  int sm = 0;            ///< The compute capability, such as 90.
  int processors = 1;    ///< A GPU's multiprocessors.
  int shared_bytes = 0;  ///< The most shared memory that a block can have.

  static Target this_cpu();
  /// From a name such as `sm_80` or `avx2`.
  static Target named(DeviceKind device, std::string_view arch);

  std::string arch() const;
  bool is_cuda() const { return device == DeviceKind::Cuda; }
  bool has_dependent_launch() const { return sm >= 90; }
};

/// Every buffer that a kernel sees starts at a multiple of this many bytes.
inline constexpr int kVectorBytes = 16;

}  // namespace flyback

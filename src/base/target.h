// The machine that a program is compiled for.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace flyback {

enum class DeviceKind : uint8_t { Cpu, Cuda };
std::string_view name_of(DeviceKind device);
DeviceKind parse_device(std::string_view name);

/// A level of CPU instructions. No other code tells levels apart by their names.
struct Cpu {
  struct Features {
    bool int16_dot = false;    ///< `vpmaddwd`
    bool int8_dot = false;     ///< VNNI, or Arm's `sdot`.
    bool int8_matrix = false;  ///< Arm's `smmla`.
    bool bf16_dot = false;     ///< `vdpbf16ps`
    bool tiles = false;        ///< AMX, for bfloat16 and int8.
  };

  std::string_view name;
  std::string_view machine = {};  ///< As `uname -m` has it. Any serves, if it is empty.
  int vector_bytes = 16, registers = 16;
  Features has = {};
  // Both are lists of words.
  std::string_view instructions = {};  ///< The sets that it needs beyond its machine's own.
  std::string_view flags = {};         ///< For the C++ compiler.
};

/// A GPU architecture's features and rates. No other code tells chips apart by their numbers.
struct Chip {
  struct Features {
    bool fp8_mma = false;   ///< Tensor cores take e4m3.
    bool pdl = false;       ///< Programmatic dependent launch.
    bool clusters = false;  ///< Thread block clusters, with distributed shared memory.
    bool tma = false;       ///< Bulk tensor copies, and bulk prefetches into L2.
    bool wgmma = false;     ///< Only the `a` variant of an architecture has it, so no PTX ships.
  };
  /// Dense operations in one multiprocessor and cycle, as NVIDIA publishes them.
  struct Flops {
    double half = 0, f32 = 0, f64 = 0;
  };

  int sm = 0;  ///< The compute capability, such as 90.
  Features has = {};
  int shared_kib = 0;  ///< The most shared memory that a block can have.
  // The rest is of a typical card, and only steers the choice of kernels.
  int processors = 0;
  double clock_hz = 0, memory_bytes_per_second = 0;
  Flops flops = {};

  /// From one kernel's end to the next one's first load, within a CUDA graph.
  double launch_seconds() const { return has.pdl ? 1.1e-6 : 1.5e-6; }
  std::string str() const;
};

struct Target {
  DeviceKind device = DeviceKind::Cpu;
  int level = 1;         ///< Which `cpu`. This one is `portable`.
  int sm = 0;            ///< The compute capability, such as 90.
  int processors = 1;    ///< A GPU's multiprocessors.
  int shared_bytes = 0;  ///< The most shared memory that a block can have.

  static Target this_cpu();
  /// From a name such as `sm_80` or `avx2`.
  static Target named(DeviceKind device, std::string_view arch);

  std::string arch() const;
  bool is_cuda() const { return device == DeviceKind::Cuda; }
  /// The newest known architecture up to `sm`. A CPU's has no features.
  const Chip& chip() const;
  const Cpu& cpu() const;
};

/// Every buffer that a kernel sees starts at a multiple of this many bytes.
inline constexpr int kVectorBytes = 16;

}  // namespace flyback

#include "base/target.h"

#include <array>

#include "base/error.h"
#include "base/processor.h"
#include "base/util.h"

namespace flyback {
namespace {

#define FLYBACK_AVX2 "AVX2 FMA F16C BMI1 BMI2 LZCNT MOVBE"
#define FLYBACK_AVX512 FLYBACK_AVX2 " AVX512F AVX512BW AVX512CD AVX512DQ AVX512VL AVX512_VNNI"
// In the red zone, GCC 12 can misalign an array that it then reads with aligned loads.
#define FLYBACK_V4 "-march=x86-64-v4 -mno-red-zone -mavx512vnni -mprefer-vector-width=512"

/// The last that a processor can run is its default.
// clang-format off
constexpr auto kCpus = std::to_array<Cpu>({
  {"amx_emulated", "", 16, 16, {.tiles = true}, "", "-DFLY_EMULATES_AMX"},
  {"portable"},
  {"avx2", "x86_64", 32, 16, {.int16_dot = true}, FLYBACK_AVX2, "-march=x86-64-v3 -mno-red-zone"},
  {"avx512", "x86_64", 64, 32, {.int16_dot = true, .int8_dot = true}, FLYBACK_AVX512, FLYBACK_V4},
  {"avx512_bf16", "x86_64", 64, 32, {.int16_dot = true, .int8_dot = true, .bf16_dot = true},
   FLYBACK_AVX512 " AVX512_BF16", FLYBACK_V4 " -mavx512bf16"},
  {"amx", "x86_64", 64, 32, {.int16_dot = true, .int8_dot = true, .bf16_dot = true, .tiles = true},
   FLYBACK_AVX512 " AVX512_BF16 AMX", FLYBACK_V4 " -mavx512bf16"},
  {"neon", "aarch64", 16, 32},
  {"neon_dot", "aarch64", 16, 32, {.int8_dot = true}, "DOTPROD", "-march=armv8.2-a+dotprod"},
  {"neon_i8mm", "aarch64", 16, 32, {.int8_dot = true, .int8_matrix = true}, "DOTPROD I8MM",
   "-march=armv8.2-a+dotprod+i8mm"},
});
// clang-format on

constexpr Chip::Features kAmpere = {}, kAda = {.fp8_mma = true};
constexpr Chip::Features kBlackwell = {.fp8_mma = true, .pdl = true, .clusters = true, .tma = true};
constexpr Chip::Features kHopper = {
    .fp8_mma = true, .pdl = true, .clusters = true, .tma = true, .wgmma = true};

// clang-format off
constexpr auto kChips = std::to_array<Chip>({
  // sm  features   KiB  SMs  clock   memory   half  f32  f64
  {80,  kAmpere,    163, 108, 1.40e9, 1.6e12, {2048, 128, 128}},  // A100
  {86,  kAmpere,    99,  84,  1.75e9, 4.0e11, {1024, 256, 4}},    // A10, A40
  {87,  kAmpere,    163, 16,  1.30e9, 1.7e11, {2048, 256, 4}},    // Jetson Orin
  {89,  kAda,       99,  58,  1.75e9, 4.0e11, {1024, 256, 4}},    // L4, L40
  {90,  kHopper,    227, 132, 1.75e9, 3.0e12, {4096, 256, 256}},  // H100
  {100, kBlackwell, 227, 148, 1.85e9, 7.0e12, {8192, 256, 128}},  // B200
  {103, kBlackwell, 227, 148, 1.85e9, 7.0e12, {8192, 256, 4}},    // B300
  {110, kBlackwell, 227, 20,  1.55e9, 2.3e11, {8192, 256, 4}},    // Jetson Thor
  {120, kBlackwell, 99,  170, 2.40e9, 1.6e12, {1024, 256, 4}},    // RTX 5090
  {121, kBlackwell, 99,  48,  2.40e9, 2.3e11, {1024, 256, 4}},    // GB10
});
// clang-format on

int best_cpu_level() {
  int level = static_cast<int>(kCpus.size()) - 1;
  while (!is_this_machine(kCpus[level]) || !missing_instructions(kCpus[level]).empty()) --level;
  return level;
}

}  // namespace

std::string_view name_of(DeviceKind device) { return device == DeviceKind::Cuda ? "cuda" : "cpu"; }

DeviceKind parse_device(std::string_view name) {
  if (name == "cpu") return DeviceKind::Cpu;
  if (name == "cuda") return DeviceKind::Cuda;
  unsupported("the device '{}' is not supported: use cpu or cuda", name);
}

std::string Chip::str() const { return text("sm_{}", sm); }

const Chip& Target::chip() const {
  static constexpr Chip kNone;
  const auto newer = std::ranges::upper_bound(kChips, sm, {}, &Chip::sm);
  return newer == kChips.begin() ? kNone : *std::prev(newer);
}

const Cpu& Target::cpu() const { return kCpus.at(level); }

Target Target::this_cpu() {
  static const int level = best_cpu_level();
  return {.level = level};
}

Target Target::named(DeviceKind device, std::string_view arch) {
  if (device == DeviceKind::Cpu) {
    for (const int level : sequence(kCpus.size())) {
      if (kCpus[level].name == arch) return {.level = level};
    }
    fail("'{}' is not an architecture of the device cpu: use one of {}{}", arch,
         join(mapped(kCpus, [](const Cpu& cpu) { return cpu.name; })),
         arch.starts_with("sm_") ? ", or the device cuda" : "");
  }
  for (const Chip& gpu : kChips) {
    if (gpu.str() != arch) continue;
    return {.device = device,
            .sm = gpu.sm,
            .processors = gpu.processors,
            .shared_bytes = gpu.shared_kib * 1024};
  }
  fail("'{}' is not a supported architecture of the device cuda: use one of {}", arch,
       join(kChips));
}

std::string Target::arch() const { return is_cuda() ? text("sm_{}", sm) : std::string(cpu().name); }

}  // namespace flyback

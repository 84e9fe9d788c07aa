#include "base/processor.h"

#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/text.h"
#include "base/util.h"

// Unlike the compiler's own test, the C library's follows `GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX2`.
#if defined(__x86_64__) && __has_include(<sys/platform/x86.h>)
#include <sys/platform/x86.h>
#define FLYBACK_HAS(name, spelled) {#name, CPU_FEATURE_ACTIVE(name)}
#else  // Before glibc 2.33.
#define FLYBACK_HAS(name, spelled) {#name, __builtin_cpu_supports(spelled) != 0}
#endif

namespace flyback {
namespace {

using Instructions = std::vector<std::pair<std::string_view, bool>>;

#ifdef __x86_64__
constexpr std::string_view kMachine = "x86_64";

/// Linux lets a process use the tile registers only once it has asked for them.
bool may_use_tiles() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

Instructions probe() {
  Instructions found = {FLYBACK_HAS(AVX2, "avx2"),
                        FLYBACK_HAS(FMA, "fma"),
                        FLYBACK_HAS(F16C, "f16c"),
                        FLYBACK_HAS(BMI1, "bmi"),
                        FLYBACK_HAS(BMI2, "bmi2"),
                        FLYBACK_HAS(LZCNT, "lzcnt"),
                        FLYBACK_HAS(MOVBE, "movbe"),
                        FLYBACK_HAS(AVX512F, "avx512f"),
                        FLYBACK_HAS(AVX512BW, "avx512bw"),
                        FLYBACK_HAS(AVX512CD, "avx512cd"),
                        FLYBACK_HAS(AVX512DQ, "avx512dq"),
                        FLYBACK_HAS(AVX512VL, "avx512vl"),
                        FLYBACK_HAS(AVX512_VNNI, "avx512vnni"),
                        FLYBACK_HAS(AVX512_BF16, "avx512bf16")};
  const Instructions tiles = {FLYBACK_HAS(AMX_BF16, "amx-bf16"), FLYBACK_HAS(AMX_INT8, "amx-int8")};
  found.emplace_back("AMX", tiles[0].second && tiles[1].second && may_use_tiles());
  return found;
}
#elif defined(__aarch64__)
constexpr std::string_view kMachine = "aarch64";

Instructions probe() {
  constexpr uint64_t kDotProduct = 1 << 20, kInt8Matrices = 1 << 13;
  return {{"DOTPROD", (getauxval(AT_HWCAP) & kDotProduct) != 0},
          {"I8MM", (getauxval(AT_HWCAP2) & kInt8Matrices) != 0}};
}
#else
constexpr std::string_view kMachine = "another";
Instructions probe() { return {}; }
#endif

}  // namespace

bool is_this_machine(const Cpu& level) {
  return level.machine.empty() || level.machine == kMachine;
}

std::vector<std::string> missing_instructions(const Cpu& level) {
  static const Instructions known = probe();
  std::vector<std::string> missing = words_of(level.instructions);
  std::erase_if(missing,
                [](std::string_view name) { return contains(known, std::pair(name, true)); });
  return missing;
}

}  // namespace flyback

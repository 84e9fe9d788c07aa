#include "base/processor.h"

#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/text.h"
#include "base/util.h"

// Unlike the compiler's own test, the C library's follows `GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX2`.
#ifdef __x86_64__
#include <sys/platform/x86.h>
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

#define FLYBACK_HAS(name) {#name, CPU_FEATURE_ACTIVE(name)}
Instructions probe() {
  return {FLYBACK_HAS(AVX2),
          FLYBACK_HAS(FMA),
          FLYBACK_HAS(F16C),
          FLYBACK_HAS(BMI1),
          FLYBACK_HAS(BMI2),
          FLYBACK_HAS(LZCNT),
          FLYBACK_HAS(MOVBE),
          FLYBACK_HAS(AVX512F),
          FLYBACK_HAS(AVX512BW),
          FLYBACK_HAS(AVX512CD),
          FLYBACK_HAS(AVX512DQ),
          FLYBACK_HAS(AVX512VL),
          FLYBACK_HAS(AVX512_VNNI),
          FLYBACK_HAS(AVX512_BF16),
          {"AMX", CPU_FEATURE_ACTIVE(AMX_BF16) && CPU_FEATURE_ACTIVE(AMX_INT8) && may_use_tiles()}};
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

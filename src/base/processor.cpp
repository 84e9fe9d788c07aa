#include "base/processor.h"

// Unlike the compiler's own test, the C library's follows `GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX2`.
#ifdef __x86_64__
#include <sys/platform/x86.h>
#define FLYBACK_FEATURE(name) #name, CPU_FEATURE_ACTIVE(name)
#else
#define FLYBACK_FEATURE(name) #name, false
#endif

namespace flyback {

std::vector<std::string_view> missing_instructions(CpuLevel level) {
  const struct {
    CpuLevel needed_from;
    std::string_view name;
    bool is_present;
  } features[] = {{CpuLevel::Avx2, FLYBACK_FEATURE(AVX2)},
                  {CpuLevel::Avx2, FLYBACK_FEATURE(FMA)},
                  {CpuLevel::Avx2, FLYBACK_FEATURE(F16C)},
                  {CpuLevel::Avx2, FLYBACK_FEATURE(BMI1)},
                  {CpuLevel::Avx2, FLYBACK_FEATURE(BMI2)},
                  {CpuLevel::Avx2, FLYBACK_FEATURE(LZCNT)},
                  {CpuLevel::Avx2, FLYBACK_FEATURE(MOVBE)},
                  {CpuLevel::Avx512, FLYBACK_FEATURE(AVX512F)},
                  {CpuLevel::Avx512, FLYBACK_FEATURE(AVX512BW)},
                  {CpuLevel::Avx512, FLYBACK_FEATURE(AVX512CD)},
                  {CpuLevel::Avx512, FLYBACK_FEATURE(AVX512DQ)},
                  {CpuLevel::Avx512, FLYBACK_FEATURE(AVX512VL)},
                  {CpuLevel::Avx512, FLYBACK_FEATURE(AVX512_VNNI)},
                  {CpuLevel::Avx512Bf16, FLYBACK_FEATURE(AVX512_BF16)}};
  std::vector<std::string_view> missing;
  for (const auto& [needed_from, name, is_present] : features) {
    if (level >= needed_from && !is_present) missing.push_back(name);
  }
  return missing;
}

}  // namespace flyback

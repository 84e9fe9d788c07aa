// What Flyback refuses to read, so that a hostile or broken file costs little time and memory.
// docs/limits.md lists them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace flyback::limits {

inline constexpr size_t kJsonBytes = size_t{256} << 20;
inline constexpr size_t kJsonValues = 20'000'000;
inline constexpr int kJsonDepth = 256;

inline constexpr size_t kArchiveEntries = 1'000'000;
inline constexpr size_t kNodes = 250'000;
/// Of a repeated difference, which is unrolled.
inline constexpr int64_t kRecurrentSteps = 20'000;
inline constexpr int64_t kTensorElements = int64_t{1} << 44;

inline constexpr int kFormulaDepth = 200;
inline constexpr int kFormulaParts = 10'000;
inline constexpr int64_t kFormulaSteps = 1'000'000;

}  // namespace flyback::limits

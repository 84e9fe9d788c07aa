// What the fuzzers share. Each defines `fuzz`, which may throw `Error` and nothing else.
#pragma once

#include <cstdint>

#include "base/error.h"
#include "base/file.h"

namespace flyback {
void fuzz(const Bytes& input);
}

// NOLINTNEXTLINE(misc-definitions-in-headers): one file of each program includes this.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    flyback::fuzz({{reinterpret_cast<const char*>(data), size}, nullptr});
  } catch (const flyback::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
  return 0;
}

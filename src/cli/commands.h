// What the parts of the `flyback` program share.
#pragma once

#include <CLI/App.hpp>
#include <filesystem>

#include "base/error.h"

namespace flyback::cli {

inline void refuse_to_overwrite(const std::string& output, const std::string& input) {
  std::error_code missing;
  if (std::filesystem::equivalent(output, input, missing))
    fail("the output {} would replace an input", output);
}

/// Adds `explain`, `bench` and `diff`. The last sets `status` to 1 if it finds a difference.
void add_reports(CLI::App& app, int& status);

}  // namespace flyback::cli

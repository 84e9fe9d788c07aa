// How two `.fly` files differ in structure. Names of buffers and kernels, and line numbers, do not
// count.
#pragma once

#include "report/report.h"

namespace flyback::report {

/// Kernels by their positions in the two reports. One that a side lacks is -1 there.
struct Change {
  int before = -1, after = -1;
  bool is_tuning = false;  ///< The same work in another tile.
};

struct EntryDiff {
  std::string name;
  Report before, after;
  std::vector<Change> changes = {};
};

struct Diff {
  std::string title;
  std::vector<EntryDiff> entries;     ///< Those that both sides have.
  std::vector<std::string> findings;  ///< Lines for people. None if nothing differs.
};

Diff diff(const program::Package& before, const program::Package& after);
Diff diff(const std::string& before, const std::string& after);

std::string to_text(const Diff& diff);
std::string to_json(const Diff& diff);
std::string to_html(const Diff& diff);

}  // namespace flyback::report

// The work on one row by a team of threads. It is a kernel's body, or a contraction's prologue.
#pragma once

#include "codegen/printer.h"

namespace flyback::codegen::cuda {

struct RowTeam {
  /// How many neighbouring columns a thread takes at a time. Unless it divides their number, the
  /// row's work must be free of checks.
  int64_t width = 1;
  int64_t threads = 1;
  /// Neighbouring threads have neighbouring rows, and a team is a warp apart.
  bool across_warps = false;
  /// Blocks wait for room to run. Then registers are not spent on loading early what rows share.
  bool is_crowded = false;
};

/// A prologue also hands one store's values to `keep`, and may note values of the whole row in
/// `kept`. It calls `meanwhile` once it has waited, and made its first loads.
struct PrologueExits {
  BufferId operand = -1;
  std::vector<BufferId> kept = {};
};

/// The code around it defines `row`, `thread`, and `publishes`, which says whether to store. It
/// waits for the previous kernel, after loading what it can.
void emit_row(Printer& out, const std::vector<Store>& stores, Expr columns, const RowTeam& team,
              const PrologueExits& exits = {});

/// Rounds a team's size up to one that can join its values: a power of two, or whole warps.
int64_t whole_team(int64_t threads);

}  // namespace flyback::codegen::cuda

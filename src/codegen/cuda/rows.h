// The work on one row by a team of threads. It is a kernel's body, or a GEMM's prologue.
#pragma once

#include "codegen/printer.h"

namespace flyback::codegen::cuda {

struct RowTeam {
  /// The length of a thread's runs. Unless it divides the row's, the row must be free of checks.
  int64_t width = 1;
  int64_t threads = 1;
  /// A warp's lanes take neighbouring rows, and a team is the same lane of several warps.
  bool across_warps = false;
  /// Registers limit how many blocks run, so none are spent on preloading what all rows share.
  bool needs_occupancy = false;
};

/// The stores that a prologue also hands to its GEMM. See `WithPrologue`.
struct PrologueOutputs {
  BufferId a = -1;
  std::vector<BufferId> row_values = {};
};

/// The code around it defines `row`, `thread`, and `publishes`, which says whether to store. It
/// does the PDL wait, after loading what it can.
void emit_row(Printer& out, const std::vector<Store>& stores, Expr columns, const RowTeam& team,
              const PrologueOutputs& outputs = {});

/// Rounds a team's size up to one that `AllReduce` takes: a power of two, or whole warps.
int64_t round_up_team(int64_t threads);

}  // namespace flyback::codegen::cuda

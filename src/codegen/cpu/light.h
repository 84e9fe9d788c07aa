// What the emitters of kernels without a GEMM or attention share: the loop over a task's rows.
#pragma once

#include "codegen/cpu/cpu.h"

namespace flyback::codegen::cpu {

/// Less work than this is not worth waking a thread for.
inline constexpr int64_t kElementsPerTask = 8192;

/// How many accumulators a reduction has. They fill a vector even when elements are bytes.
inline constexpr int64_t kLanes = 64;
/// Fewer elements than this are not worth a vector.
inline constexpr int64_t kLeastVector = 8;

/// The sum of `OpTraits::cost` over the arithmetic among `steps`.
int cost_of(const std::vector<Scalar>& steps);

/// Whether the kernel reads what it writes, so that no element may be computed twice.
bool updates_in_place(const Job& job);

/// Opens the vectorized loop of `slot` over a piece that starts at `first`, in which `lane` is the
/// place in the run. See `open_lanes` for `roots`.
void open_slots(Printer& out, std::span<const Scalar> roots = {});

/// Deals out `count` items of `elements` each to tasks. An item is a row, or a few rows.
class TaskLoop {
 public:
  /// Opens the kernel's function, and in it a loop whose `variable` goes over one task's items.
  TaskLoop(Printer& out, std::string_view variable, Expr count, Expr elements);

  Generated finish(const Job& job, std::string_view header = "cpu/common.h") const;

  const int64_t per_task;

 private:
  Printer& out_;
  Expr count_;
};

/// For a kernel that is vectorized across its rows. A piece is up to `kLanes` rows of one run.
class PieceLoop {
 public:
  /// Opens a `TaskLoop` over the pieces, in which `row` counts the runs.
  PieceLoop(Printer& out, const Runs& rows, Expr columns);

  Generated finish(const Job& job) const;

 private:
  Expr rows_per_piece_;
  TaskLoop tasks_;
};

}  // namespace flyback::codegen::cpu

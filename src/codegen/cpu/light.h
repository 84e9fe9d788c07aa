// What the emitters of kernels without a GEMM or attention share: the loop over a task's rows.
#pragma once

#include "codegen/cpu/cpu.h"

namespace flyback::codegen::cpu {

/// Less work than this is not worth waking a thread for.
inline constexpr int64_t kElementsPerTask = 8192;

/// Whether the kernel reads what it writes, so that no element may be computed twice.
bool updates_in_place(const Job& job);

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

}  // namespace flyback::codegen::cpu

// Kernels for the CPU. Each is a function of a task's number; the runtime spreads tasks over
// threads. A thread's scratch lasts from task to task, and its first 8 bytes start as zeros.
#pragma once

#include "codegen/codegen.h"

namespace flyback::codegen::cpu {

Generated generate(const Job& job);

/// Elementwise work and reductions.
Generated generate_rows(const Job& job);
Generated generate_scan(const Job& job);
/// A scatter whose columns must be applied in order.
Generated generate_scatter(const Job& job);
Generated generate_rank(const Job& job);
Generated generate_order(const Job& job);
Generated generate_search(const Job& job);
Generated generate_segments(const Job& job);
// These two are empty unless the kernel suits them.
std::optional<Generated> generate_stencil(const Job& job);
std::optional<Generated> generate_winograd(const Job& job);
std::optional<Generated> generate_swapped_gemm(const Job& job);
Generated generate_tiled_gemm(const Job& job);
Generated generate_skinny_gemm(const Job& job);
Generated generate_attention(const Job& job);

/// How many quotients and remainders in it depend on the lane. Each keeps a loop scalar.
int lane_divisions(Expr formula);

/// The length of the runs of `variable` within which the stores' formulas have the fewest
/// divisions, so that loops over such runs have plain strides. It is the whole extent if nothing
/// divides.
Expr plain_run_length(const loops::Pool& pool, const std::vector<Store>& stores, Expr variable);

/// Before a loop over up to `lanes` lanes: points each load that is padding for all of them or for
/// none at its elements or at zeros, so that the loop has no condition.
void hoist_padding(Printer& out, std::span<const Scalar> roots, Expr lanes);

/// Opens a vectorized loop of `variable` up to `count`, which computes `roots`.
void open_lanes(Printer& out, std::span<const Scalar> roots, std::string_view variable,
                std::string_view count);

/// The exported function, which calls `call` with `p`, `task` and `scratch`.
std::string entry_point(const Job& job, std::string_view call);

}  // namespace flyback::codegen::cpu

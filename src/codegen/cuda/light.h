// The kernels without a GEMM or attention, and what their emitters share. Each gives one row to a
// team of threads.
#pragma once

#include "codegen/cuda/cuda.h"
#include "codegen/cuda/rows.h"

namespace flyback::codegen::cuda {

Generated generate_elementwise(const Job& job);
/// The teams that are worth timing for a kernel with reductions along its rows, the best first.
std::vector<RowTeam> reduction_teams(const Job& job);
Generated generate_reduction(const Job& job, const RowTeam& team);
// These are empty unless the kernel suits them. The best comes first.
std::vector<Candidate> stencil_candidates(const Job& job, double seconds);
std::vector<Candidate> register_transposition_candidates(const Job& job, double seconds);
std::vector<Candidate> shared_transposition_candidates(const Job& job, double seconds);
Generated generate_scan(const Job& job);
/// A scatter whose columns must be applied in order.
Generated generate_scatter(const Job& job);
Generated generate_rank(const Job& job);
Generated generate_order(const Job& job);
Generated generate_fft(const Job& job);
Generated generate_search(const Job& job);
Generated generate_segments(const Job& job);

inline constexpr int64_t kMaxThreads = 1024;
/// With fewer threads than this, a kernel is bound by latency.
inline int64_t threads_to_fill(const Target& target) { return target.processors * int64_t{768}; }

/// Whether calls may have rows enough to fill the GPU, however few the example has.
inline bool may_have_many_rows(const Job& job) {
  return !job.kernel.rows.is_constant() && job.kernel.rows->high > threads_to_fill(job.target);
}

/// Opens the kernel's function, and defines `row`, `thread` and `publishes` for `emit_row`.
Launch open_kernel(Printer& out, Expr rows, const RowTeam& team);
Generated close_kernel(const Job& job, Printer& out, Launch launch,
                       std::string_view header = "cuda/common.h");

/// Does the PDL wait, and writes a loop in which the team's `threads` go over the columns in order,
/// one each at a time, and make the kernel's one store. `before_loop` and `before_store` write what
/// else it needs.
Generated generate_in_order(const Job& job, int64_t threads,
                            const std::function<void(Printer&)>& before_loop = {},
                            const std::function<void(Printer&)>& before_store = {});

/// Whether neighbouring rows are closer in memory than neighbouring columns, in the largest input.
bool is_column_major(const Job& job);
/// Whether the kernel checks an index or an assertion.
bool has_checks(const Job& job);

}  // namespace flyback::codegen::cuda

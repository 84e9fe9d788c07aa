#include "codegen/cuda/light.h"

#include "base/util.h"

namespace flyback::codegen::cuda {

using loops::kColumn;
using loops::kRow;

Launch open_kernel(Printer& out, Expr rows, const RowTeam& team) {
  // A GPU starts about one block a nanosecond, which for small blocks is slower than its memory.
  constexpr int64_t kMostSmallBlocks = 4096;
  const int64_t usual_threads = rows.hint() * team.threads > kMostSmallBlocks * 128 ? 256 : 128;
  const int64_t per_block = team.across_warps   ? 32
                            : team.threads > 32 ? 1
                                                : usual_threads / team.threads;
  out.open("FLY_INLINE void run(const Params& p)");
  out.line("pdl_launch_dependents();");
  out.line("const int thread = {};",
           team.across_warps ? "threadIdx.x / 32" : text("threadIdx.x % {}", team.threads));
  out.line("const Index own_row = Index(blockIdx.x) * {} + {};", per_block,
           team.across_warps ? "threadIdx.x % 32" : text("threadIdx.x / {}", team.threads));
  out.line("const bool publishes = own_row < {};", out.index(rows));
  // Spare threads repeat the last row, so that every thread reaches every barrier.
  out.line("const Index row = publishes ? own_row : {};", out.index(rows - 1));
  return {.blocks = ceil_div(rows, per_block),
          .threads = static_cast<int>(per_block * team.threads),
          .tile = text("{} threads per row, vector width {}", team.threads, team.width)};
}

Generated close_kernel(const Job& job, Printer& out, Launch launch, std::string_view header) {
  out.close();
  return finish(job, out, header, "fly::run(p)", std::move(launch));
}

Generated generate_in_order(const Job& job, int64_t threads,
                            const std::function<void(Printer&)>& before_loop,
                            const std::function<void(Printer&)>& before_store) {
  Printer out(job.module, DeviceKind::Cuda);
  const Launch launch = open_kernel(out, job.kernel.rows, {.width = 1, .threads = threads});
  out.line("pdl_wait();");
  if (before_loop) before_loop(out);
  if (threads == 1) out.line("if (!publishes) return;");
  const std::string count = out.index(job.kernel.parts[0].columns);
  out.open("for (Index first = 0; first < {}; first += {})", count, threads);
  out.line("const Index column = minimum<Index>(first + thread, {} - 1);", count);
  if (before_store) before_store(out);
  out.line("if (!publishes || first + thread != column) continue;");
  out.store(job.kernel.parts[0].stores[0]);
  out.close();
  return close_kernel(job, out, launch);
}

bool is_column_major(const Job& job) {
  const Expr row = Expr::index(kRow, job.kernel.rows),
             column = Expr::index(kColumn, job.kernel.parts[0].columns);
  Scalar largest = nullptr;
  // What neighbouring rows share counts for less, even as a slice of a larger tensor.
  const auto size_of = [&](Scalar load) {
    const int64_t elements = job.module.elements_under(load);
    return first_step(load->index, row) == 0 && load->guard == 1 ? elements / 8 : elements;
  };
  for (const Scalar load : loops::all_of_kind(job.module.pool.roots_of(job.kernel.parts[0].stores),
                                              loops::Kind::Load)) {
    if (load->uses(kRow) && load->uses(kColumn) &&
        (largest == nullptr || size_of(load) > size_of(largest)))
      largest = load;
  }
  if (largest == nullptr) return false;
  const auto stride = [&](Expr variable) { return std::abs(first_step(largest->index, variable)); };
  // The windows of neighbouring rows overlap or touch, as those of pooling in NCHW do.
  constexpr int64_t kLongestWindow = 128, kWidestWindowStride = 4;
  const int64_t columns = job.kernel.parts[0].columns.hint();
  const bool has_windows = columns <= kLongestWindow && stride(row) < columns &&
                           stride(row) <= kWidestWindowStride &&
                           (stride(row) != 0 || largest->guard != 1);
  return (has_windows || (stride(row) != 0 && stride(row) < stride(column))) &&
         job.kernel.rows.hint() >= 16;
}

bool has_checks(const Job& job) {
  return std::ranges::any_of(loops::in_order(job.module.pool.roots_of(job.kernel.parts[0].stores)),
                             &loops::ScalarNode::may_fail);
}

namespace {

std::vector<Candidate> transposition_candidates(const Job& job, double seconds) {
  // A smaller kernel needs more threads rather than better loads.
  constexpr int64_t kLeastElements = 1 << 18;
  // Each scalar is compiled once for each element of a thread.
  constexpr size_t kMostScalars = 48;
  const std::vector<Scalar> roots = job.module.pool.roots_of(job.kernel.parts[0].stores);
  if (job.kernel.rows.hint() < kLeastElements || loops::in_order(roots).size() > kMostScalars)
    return {};
  const std::vector<Candidate> found = register_transposition_candidates(job, seconds);
  return found.empty() ? shared_transposition_candidates(job, seconds) : found;
}

}  // namespace

std::vector<Candidate> light_candidates(const Job& job) {
  using schedule::Kind;
  // These kernels load little before the PDL wait, so less of their launch is hidden.
  constexpr double kLaunches = 1.5;
  const Chip& chip = job.target.chip();
  const double seconds = kLaunches * chip.launch_seconds() +
                         static_cast<double>(bytes_moved(job.module, job.kernel).hint()) /
                             chip.memory_bytes_per_second;
  const auto only = [&](Generated (*generate)(const Job&)) {
    return std::vector<Candidate>{{seconds, [=] { return generate(job); }}};
  };
  if (job.kernel.kind == Kind::Rank) return only(generate_rank);
  if (job.kernel.kind == Kind::Order) return only(generate_order);
  if (job.kernel.kind == Kind::Fourier) return only(generate_fft);
  if (job.kernel.kind == Kind::Search) return only(generate_search);
  if (job.kernel.kind == Kind::Segments) return only(generate_segments);
  if (job.kernel.kind == Kind::Scan) return only(generate_scan);
  if (job.kernel.kind == Kind::Scatter) return only(generate_scatter);
  if (job.kernel.parts[0].columns == 1) {
    const std::vector<Candidate> tiled = transposition_candidates(job, seconds);
    return tiled.empty() ? only(generate_elementwise) : tiled;
  }
  // A smaller reduction needs more threads rather than wider loads.
  constexpr int64_t kLeastStencilElements = 1 << 16;
  std::vector<Candidate> found;
  if ((job.kernel.rows * job.kernel.parts[0].columns).hint() >= kLeastStencilElements)
    found = stencil_candidates(job, seconds);
  for (const RowTeam& team : reduction_teams(job))
    found.push_back({seconds, [=] { return generate_reduction(job, team); }});
  return found;
}

}  // namespace flyback::codegen::cuda

// Kernels that reduce along rows, with any elementwise work around that: sums, norms, softmax.
#include "base/util.h"
#include "codegen/cuda/lanes.h"
#include "codegen/cuda/light.h"

namespace flyback::codegen::cuda {
namespace {

/// A thread should have no more of a row than this, so that it can keep its part in registers.
constexpr int64_t kMaxPerThread = 40;
/// Threads with less of a row than this gain little where rows are few, and lose much where not.
constexpr int64_t kShortestShare = 16;

constexpr int64_t kLongestOnFewSms = 512;
/// One thread takes a row of up to this many scalars, and L1 makes up for its loads' stride.
constexpr int64_t kLongestUncoalesced = 4;

/// The lanes of a warp take neighbouring rows, so that their loads coalesce.
RowTeam column_major_team(const Job& job, int64_t columns, int64_t wanted_threads) {
  const schedule::Part& part = job.kernel.parts[0];
  const int64_t threads = std::clamp<int64_t>(
      std::min(std::max(wanted_threads, ceil_div(columns, 32)), columns / 4), 1, 32);
  // A row-major output needs vector stores, or each element would be a transaction of its own.
  const auto is_row_major = [&](const Store& store) {
    return Runs(Expr::index(loops::kColumn, part.columns), 8).is_vector(store.offset);
  };
  if (threads > 1 && !has_checks(job) && std::ranges::any_of(part.stores, is_row_major)) {
    return {.width = 8,
            .threads = std::clamp<int64_t>(ceil_div(columns, 16), 2, 32),
            .across_warps = true};
  }
  return {.width = 1, .threads = threads, .across_warps = threads > 1};
}

}  // namespace

std::vector<RowTeam> reduction_teams(const Job& job) {
  const schedule::Part& part = job.kernel.parts[0];
  const int64_t columns = std::max<int64_t>(
      part.columns->high <= 4 * part.columns.hint() ? part.columns->high : part.columns.hint(), 1);
  // Many rows want few threads each, and few rows want many.
  int64_t wanted_threads =
      ceil_div(threads_to_fill(job.target), std::max<int64_t>(job.kernel.rows.hint(), 1));
  if (may_have_many_rows(job))
    wanted_threads = std::min(wanted_threads, ceil_div(columns, kShortestShare));
  // A column-major block takes 32 rows, so a few long ones would leave most SMs idle.
  const bool has_few_long_rows =
      job.kernel.rows->high <= 2 * job.target.processors && columns > kLongestOnFewSms;
  if (is_column_major(job) && !has_few_long_rows)
    return {column_major_team(job, columns, wanted_threads)};

  const bool loads_only_bytes = std::ranges::all_of(
      loops::all_of_kind(job.module.pool.roots_of(part.stores), loops::Kind::Load),
      [](Scalar load) { return bytes_of(load->dtype) == 1; });
  Printer scratch(job.module, DeviceKind::Cuda);
  const int64_t width =
                    choose_width(scratch, part.stores, Expr::index(loops::kColumn, part.columns),
                                 loads_only_bytes ? 16 : 8),
                runs = ceil_div(columns, width);
  // A team also spans at least 32 elements, for its loads to coalesce.
  const int64_t min_threads =
      std::max(ceil_div(columns, kMaxPerThread), std::min<int64_t>(runs, 32 / width));
  const int64_t iterations =
      ceil_div(runs, std::min(std::max(min_threads, wanted_threads), kMaxThreads));
  std::vector<RowTeam> teams = {
      {.width = width, .threads = round_up_team(ceil_div(runs, iterations))}};
  teams[0].needs_occupancy = iterations > 2 && teams[0].threads > 2 * wanted_threads;
  if (wanted_threads >= 2 * runs && width >= 4 && 2 * runs <= kMaxThreads)
    teams.push_back({.width = width / 2, .threads = round_up_team(2 * runs)});
  // With one load in flight for each thread, DRAM is not kept busy.
  if (wanted_threads == 1 && iterations == 1 && runs > 1 &&
      (runs == 2 || columns <= kLongestUncoalesced))
    teams.insert(teams.begin(), {.width = width, .threads = 1});
  return teams;
}

Generated generate_reduction(const Job& job, const RowTeam& team) {
  Printer out(job.module, DeviceKind::Cuda);
  const Launch launch = open_kernel(out, job.kernel.rows, team);
  emit_row(out, job.kernel.parts[0].stores, job.kernel.parts[0].columns, team);
  return close_kernel(job, out, launch);
}

}  // namespace flyback::codegen::cuda

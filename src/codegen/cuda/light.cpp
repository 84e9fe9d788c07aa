// The kernels without a heavy primitive: rows, scans, ordered scatters and ranks.
#include "base/util.h"
#include "codegen/cuda/cuda.h"
#include "codegen/cuda/lanes.h"
#include "codegen/cuda/rows.h"
#include "codegen/passes.h"

namespace flyback::codegen::cuda {
namespace {

using loops::kColumn;
using loops::kRow;
using schedule::Kind;

constexpr int64_t kMostThreads = 1024, kUsualThreads = 128;
/// With fewer threads than this for each multiprocessor, a kernel waits on latency.
constexpr int64_t kBusyThreads = 768;

/// Opens the function, and defines `row`, `thread` and `publishes`. Returns how to launch it.
Launch open_kernel(Printer& out, Expr rows, const RowTeam& team) {
  const int64_t per_block = team.across_warps   ? 32
                            : team.threads > 32 ? 1
                                                : kUsualThreads / team.threads;
  out.open("FLY_INLINE void run(const Params& p)");
  out.line("let_next_start();");
  out.line("const int thread = {};",
           team.across_warps ? "threadIdx.x / 32" : text("threadIdx.x % {}", team.threads));
  out.line("const Index wanted = Index(blockIdx.x) * {} + {};", per_block,
           team.across_warps ? "threadIdx.x % 32" : text("threadIdx.x / {}", team.threads));
  out.line("const bool publishes = wanted < {};", out.index(rows));
  // Spare threads repeat the last row, so that every thread meets every barrier.
  out.line("const Index row = publishes ? wanted : {};", out.index(rows - 1));
  return {.blocks = ceil_div(rows, per_block),
          .threads = static_cast<int>(per_block * team.threads),
          .tile = text("{} threads a row, {} columns at a time", team.threads, team.width)};
}

Generated close_kernel(const Job& job, Printer& out, Launch launch,
                       std::string_view header = "cuda/common.h") {
  out.close();
  return finish(job, out, header, "fly::run(p)", std::move(launch));
}

/// Whether memory runs along the rows rather than the columns, judged by the largest buffer read.
bool lies_along_rows(const Job& job, Expr row, Expr column) {
  Scalar largest = nullptr;
  const auto size_of = [&](Scalar load) {
    return job.module.buffers[load->buffer()].elements.hint();
  };
  for (const Scalar load : loops::all_of_kind(job.module.pool.roots_of(job.kernel.parts[0].stores),
                                              loops::Kind::Load)) {
    if (load->uses(kRow) && load->uses(kColumn) &&
        (largest == nullptr || size_of(load) > size_of(largest)))
      largest = load;
  }
  if (largest == nullptr) return false;
  const auto step = [&](Expr variable) {
    return std::abs(
        evaluate(largest->index, [&](Expr leaf) { return leaf == variable ? 1 : leaf.hint(); }) -
        largest->index.hint());
  };
  return step(row) != 0 && step(row) < step(column) && job.kernel.rows.hint() >= 16;
}

bool has_checks(const Job& job) {
  return std::ranges::any_of(loops::in_order(job.module.pool.roots_of(job.kernel.parts[0].stores)),
                             &loops::ScalarNode::may_fail);
}

/// If the first store fills lines whose length may not be a multiple of `width`, the stores over
/// lines that are lengthened to one. The new positions store nothing.
std::pair<std::vector<Store>, Expr> in_whole_runs(const Job& job, int64_t width) {
  const std::vector<Store>& stores = job.kernel.parts[0].stores;
  const Expr row = Expr::index(kRow, job.kernel.rows);
  Expr length = job.kernel.rows;
  walk(stores[0].offset, [&](Expr part) {
    if (part->kind == symbolic::Kind::Mod && part->operands[0] == row) length = part->operands[1];
  });
  const std::optional<Expr> lines = exact_quotient(job.kernel.rows, length);
  // Zeros in place of loads could fail a check, so there the new positions repeat the last one.
  const bool repeats = has_checks(job);
  if (!lines || symbolic::divides(width, length) || length->low < 1 || length.hint() < 8 * width)
    return {stores, job.kernel.rows};
  const Expr runs = ceil_div(length, width), rows = *lines * runs * width,
             padded = Expr::index(kRow, rows);
  const Expr column = padded / width % runs * width + padded % width;
  // In two steps, since the first simplifies most while its column is known to lie in the line.
  loops::Substitution in_lines(job.module.pool, kRow,
                               Expr::index(0, *lines) * length + Expr::index(1, length));
  const Expr line = padded / width / runs, inside = less(column, length);
  loops::Substitution placed(job.module.pool, {{0, line}, {1, column}}, inside),
      clamped(job.module.pool, {{0, line}, {1, min(column, length - 1)}});
  const auto lengthened = [&](const Store& whole) {
    const Store store = in_lines(whole);
    return Store{store.buffer, placed(store.offset), placed(store.guard) * inside,
                 (repeats ? clamped : placed)(store.value)};
  };
  return {mapped(stores, lengthened), rows};
}

Generated generate_elementwise(const Job& job) {
  Printer out(job.module, DeviceKind::Cuda);
  const bool is_small = job.kernel.rows.hint() < job.target.processors * kBusyThreads;
  const int64_t most = is_small ? 4 : 8;
  auto [stores, count] = in_whole_runs(job, most);
  int64_t width = choose_width(out, stores, Expr::index(kRow, count), most);
  if (width < most) {
    std::tie(stores, count) = std::pair(job.kernel.parts[0].stores, job.kernel.rows);
    width = choose_width(out, stores, Expr::index(kRow, count), most);
  }
  const Expr rows = count / width;
  loops::Substitution folded(out.pool(), kRow,
                             Expr::index(kRow, rows) * width + Expr::index(kColumn, width));
  const Launch launch = open_kernel(out, rows, {width, 1});
  emit_row(out, mapped(stores, [&](const Store& store) { return folded(store); }), width,
           {width, 1});
  return close_kernel(job, out, launch);
}

Generated generate_rows(const Job& job, const RowTeam& team) {
  Printer out(job.module, DeviceKind::Cuda);
  const Launch launch = open_kernel(out, job.kernel.rows, team);
  emit_row(out, job.kernel.parts[0].stores, job.kernel.parts[0].columns, team);
  return close_kernel(job, out, launch);
}

/// Many rows want few threads each, and few rows want many.
std::vector<RowTeam> row_teams(const Job& job) {
  Printer scratch(job.module, DeviceKind::Cuda);
  const schedule::Part& part = job.kernel.parts[0];
  const Expr row = Expr::index(kRow, job.kernel.rows), column = Expr::index(kColumn, part.columns);
  const int64_t columns = std::max<int64_t>(
      part.columns->high <= 4 * part.columns.hint() ? part.columns->high : part.columns.hint(), 1);
  const int64_t to_fill =
      ceil_div(job.target.processors * kBusyThreads, std::max<int64_t>(job.kernel.rows.hint(), 1));
  if (lies_along_rows(job, row, column)) {
    const int64_t threads =
        std::clamp<int64_t>(std::min(std::max(to_fill, ceil_div(columns, 32)), columns / 4), 1, 32);
    // A store along the columns would otherwise send each element to memory by itself.
    const auto takes_runs = [&](const Store& store) {
      return Runs(column, 8).is_vector(store.offset);
    };
    if (threads > 1 && !has_checks(job) && std::ranges::any_of(part.stores, takes_runs))
      return {{8, std::clamp<int64_t>(ceil_div(columns, 16), 2, 32), true}};
    return {{1, threads, threads > 1}};
  }
  const bool takes_bytes = std::ranges::all_of(
      loops::all_of_kind(job.module.pool.roots_of(part.stores), loops::Kind::Load),
      [](Scalar load) { return bytes_of(load->dtype) == 1; });
  const int64_t width = choose_width(scratch, part.stores, column, takes_bytes ? 16 : 8),
                runs = ceil_div(columns, width);
  const int64_t fewest = std::max(ceil_div(columns, 40), std::min<int64_t>(runs, 32 / width));
  const int64_t turns = ceil_div(runs, std::min(std::max(fewest, to_fill), kMostThreads));
  std::vector<RowTeam> teams = {{width, whole_team(ceil_div(runs, turns))}};
  teams[0].is_crowded = turns > 2 && teams[0].threads > 2 * to_fill;
  if (to_fill >= 2 * runs && width >= 4 && 2 * runs <= kMostThreads)
    teams.push_back({width / 2, whole_team(2 * runs)});
  // With one load in flight for each thread, memory is not kept busy.
  if (to_fill == 1 && turns == 1 && runs == 2) teams.insert(teams.begin(), {width, 1});
  return teams;
}

Generated generate_in_order(const Job& job) {
  Printer out(job.module, DeviceKind::Cuda);
  const Store& store = job.kernel.parts[0].stores[0];
  const Expr columns = job.kernel.parts[0].columns;
  const bool is_scan = job.kernel.kind == Kind::Scan;
  const bool is_shared =
      is_scan && columns.hint() > 16 &&
      !lies_along_rows(job, Expr::index(kRow, job.kernel.rows), Expr::index(kColumn, columns));
  const int64_t threads = !is_shared ? 1
                          : job.kernel.rows.hint() * 32 > job.target.processors * kBusyThreads
                              ? 32
                              : std::min<int64_t>(whole_team(columns.hint()), 512);
  const Launch launch =
      open_kernel(out, job.kernel.rows, {1, std::max<int64_t>(threads, is_shared ? 32 : 1)});
  out.line("wait_for_previous();");
  if (is_scan)
    out.line("{} running = {};", Accumulator(store.value).type, Accumulator(store.value).start);
  if (!is_shared) out.line("if (!publishes) return;");
  const std::string count = out.index(columns);
  out.open("for (Index first = 0; first < {}; first += {})", count,
           is_shared ? std::max<int64_t>(threads, 32) : 1);
  out.line("const Index column = minimum<Index>(first + thread, {} - 1);", count);
  if (is_scan) {
    const Accumulator total(store.value);
    const std::string element = out.value(store.value->operands[0]);
    out.line("{}", is_shared ? text("const auto scanned = scan_neighbours<{}>({}, running, {});",
                                    std::max<int64_t>(threads, 32), element, total.join)
                             : total.update("running", element, "column"));
    out.bind(store.value, is_shared ? "scanned" : "running");
  }
  out.line("if (!publishes || first + thread != column) continue;");
  out.store(store);
  out.close();
  return close_kernel(job, out, launch);
}

Generated generate_rank(const Job& job) {
  Printer out(job.module, DeviceKind::Cuda);
  const Store& store = job.kernel.parts[0].stores[0];
  const Scalar rank = store.value;
  const std::vector<Store> keys = {{.value = rank->operands[0]}};
  const Expr column = Expr::index(kColumn, rank->index);
  const int64_t width = choose_width(out, keys, column, 4);
  const bool has_few_long_rows =
      rank->index.hint() > 16 * kMostThreads && job.kernel.rows.hint() * 8 <= job.target.processors;
  const int blocks = job.target.sm >= 90 && has_few_long_rows ? 8 : 1;
  out.open("struct Problem");
  out.line("using Params = fly::Params;");
  out.line("using Key = {};", stored_type(rank->dtype));
  out.line("static constexpr int kThreads = {}, kWidth = {}, kBlocks = {};", kMostThreads, width,
           blocks);
  out.line("static Index columns(const Params& p) {{ return {}; }}", out.index(rank->index));
  out.open("static FLY_INLINE Pack<Key, kWidth> keys(const Params& p, Index row, Index column)");
  out.line(
      "return {};",
      Lanes(out, width).gather(split_into_runs(out.pool(), keys, Runs(column, width))[0].value));
  out.close();
  out.close(";");
  out.open("FLY_INLINE void run(const Params& p)");
  out.line("let_next_start();");
  out.line("const Index row = blockIdx.x / {};", blocks);
  out.line("wait_for_previous();");
  out.line("const auto found = find_rank<Problem>(p, row, {});", out.index(rank->guard));
  out.line("if (threadIdx.x != 0 || blockIdx.x % {} != 0) return;", blocks);
  out.bind(rank, "found");
  out.store(store);
  return close_kernel(job, out,
                      {.blocks = job.kernel.rows * blocks,
                       .threads = kMostThreads,
                       .cluster = blocks,
                       .tile = text("{} threads a row", blocks * kMostThreads)},
                      "cuda/rank.h");
}

}  // namespace

std::vector<Candidate> light_candidates(const Job& job) {
  const Rates rates(job.target);
  const double seconds =
      1.5 * rates.launch_seconds +
      static_cast<double>(bytes_moved(job.module, job.kernel).hint()) / rates.memory_bytes;
  const auto only = [&](Generated (*generate)(const Job&)) {
    return std::vector<Candidate>{{seconds, [=] { return generate(job); }}};
  };
  if (job.kernel.kind == Kind::Rank) return only(generate_rank);
  if (job.kernel.kind != Kind::Rows) return only(generate_in_order);
  if (job.kernel.parts[0].columns == 1) return only(generate_elementwise);
  return mapped(row_teams(job), [&](const RowTeam& team) {
    return Candidate{seconds, [=] { return generate_rows(job, team); }};
  });
}

}  // namespace flyback::codegen::cuda

// Kernels in which each element runs a loop of its own: over a segment, or in a binary search.
#include <bit>

#include "codegen/cuda/lanes.h"
#include "codegen/cuda/light.h"
#include "codegen/passes.h"
#include "codegen/search.h"

namespace flyback::codegen::cuda {
namespace {

/// The items that a thread has in flight. Each is at the end of a chain of dependent loads.
constexpr int kInFlight = 4;

/// Writes what the lanes share, level by level, so that no item's loads wait for another's checks.
void emit_addresses(Printer& out, const std::vector<Scalar>& items) {
  std::vector<Scalar> shared = out.missing(items);
  std::erase_if(shared, [](Scalar scalar) { return scalar->uses(kLane); });
  std::unordered_map<Scalar, int> level;
  for (const Scalar scalar : shared) {
    int deepest = 0;
    for (const Scalar input : scalar->inputs) deepest = std::max(deepest, level[input]);
    level[scalar] = deepest + 1;
  }
  std::ranges::stable_sort(shared, {}, [&](Scalar scalar) { return level[scalar]; });
  for (const Scalar scalar : shared) out.value(scalar);
}

/// The team's threads take the items in turn, and then join their totals.
void emit_segment(Printer& out, Scalar segment, const RowTeam& team) {
  const Accumulator total(segment);
  const std::string totals = out.fresh("totals"), own = totals + "[lane]";
  const auto for_each_lane = [&](const std::string& value) {
    out.line("#pragma unroll");
    out.line("for (int lane = 0; lane < {}; ++lane) {} = {};", team.width, own, value);
  };
  out.line("{} {}[{}];", total.type, totals, team.width);
  for_each_lane(total.start);
  const std::string begin = out.value(segment->operands[1]), end = out.value(segment->operands[2]);
  out.line("#pragma unroll 1");
  out.open("for (Index first = Index({}) + thread, end = {}; first < end; first += {})", begin, end,
           kInFlight * team.threads);
  const std::vector<Scalar> items = mapped(sequence(kInFlight), [&](int i) {
    out.line("const Index k{} = minimum<Index>(first + {}, end - 1);", i, i * team.threads);
    out.name_variable(i, text("k{}", i));
    return loops::Substitution(out.pool(), loops::kK,
                               Expr::index(i, segment->extent()))(segment->operands[0]);
  });
  emit_addresses(out, items);
  Lanes(out, team.width).emit(items, {}, "", [&] {
    for (const int i : sequence(kInFlight))
      out.line("if (first + {} < end) {}", i * team.threads,
               total.update(own, out.value(items[i]), ""));
  });
  out.close();
  if (team.threads > 1)
    for_each_lane(text("all_reduce<{}>({}, {})", team.threads, own, total.join));
  out.bind(segment, team.width > 1 ? own : totals + "[0]");
}

}  // namespace

Generated generate_segments(const Job& job) {
  Printer out(job.module, DeviceKind::Cuda);
  const std::vector<Store>& whole = job.kernel.parts[0].stores;
  const Expr row = Expr::index(loops::kRow, job.kernel.rows);
  const auto segments_of = [&](const std::vector<Store>& stores) {
    return loops::all_of_kind(out.pool().roots_of(stores), loops::Kind::Segment);
  };
  const auto shares_bounds = [&](Scalar segment) {
    return !segment->operands[1]->uses(kLane) && !segment->operands[2]->uses(kLane);
  };
  RowTeam team{.width = choose_width(out, whole, row)};
  while (!std::ranges::all_of(segments_of(split_into_runs(out.pool(), whole, {row, team.width})),
                              shares_bounds))
    team.width /= 2;
  const std::vector<Store> stores = split_into_runs(out.pool(), whole, {row, team.width});
  const Expr runs = job.kernel.rows / team.width;
  // A warp should read at least four neighbouring runs of each item.
  team.threads = static_cast<int64_t>(std::bit_floor<uint64_t>(
      std::clamp<int64_t>(3 * threads_to_fill(job.target) / std::max<int64_t>(runs.hint(), 1), 1,
                          team.width > 1 ? 8 : 32)));

  const Launch launch = open_kernel(out, runs, team);
  out.line("pdl_wait();");
  for (const Scalar segment : segments_of(stores)) emit_segment(out, segment, team);
  out.line("if (!publishes || thread != 0) return;");
  Lanes(out, team.width).emit(out.pool().roots_of(stores), stores);
  return close_kernel(job, out, launch);
}

Generated generate_search(const Job& job) {
  Printer out(job.module, DeviceKind::Cuda);
  const std::vector<Store>& stores = job.kernel.parts[0].stores;
  const Launch launch = open_kernel(out, job.kernel.rows, {});
  out.line("pdl_wait();");
  out.line("if (!publishes) return;");
  emit_searches(out, stores);
  Lanes(out, 1).emit(out.pool().roots_of(stores), stores);
  return close_kernel(job, out, launch);
}

}  // namespace flyback::codegen::cuda

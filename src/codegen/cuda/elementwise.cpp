// Elementwise kernels. Each thread takes one run of the flattened iteration space.
#include "base/util.h"
#include "codegen/cuda/lanes.h"
#include "codegen/cuda/light.h"
#include "codegen/digits.h"

namespace flyback::codegen::cuda {
namespace {

using loops::kColumn;
using loops::kRow;

/// The elements of each thread of a large kernel that has no vectors.
constexpr int64_t kCoarsening = 4;

/// If the first store's innermost extent may not be a multiple of `width`, pads it so that no run
/// crosses the end of a line. Returns the stores, which skip the padding, and the padded size.
std::pair<std::vector<Store>, Expr> padded_to_runs(const Job& job, int64_t width) {
  const std::vector<Store>& stores = job.kernel.parts[0].stores;
  const Expr row = Expr::index(kRow, job.kernel.rows);
  Expr length = job.kernel.rows;
  walk(stores[0].offset, [&](Expr part) {
    if (part->kind == symbolic::Kind::Mod && part->operands[0] == row) length = part->operands[1];
  });
  const std::optional<Expr> lines = exact_quotient(job.kernel.rows, length);
  // Zeros in place of loads could fail a check, so there the padding repeats the last element.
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
  const auto pad = [&](const Store& whole) {
    const Store store = in_lines(whole);
    return Store{store.buffer, placed(store.offset), placed(store.guard) * inside,
                 (repeats ? clamped : placed)(store.value)};
  };
  return {mapped(stores, pad), rows};
}

/// A thread takes several runs of one line of a large tensor, where that saves work on indices.
std::optional<Generated> generate_by_lines(const Job& job) {
  constexpr int64_t kWidth = 8, kRuns = 4, kLeastThreads = 4, kMostThreads = 32, kLeastLookups = 2;
  if (job.kernel.rows.hint() < 2 * kWidth * kRuns * threads_to_fill(job.target))
    return std::nullopt;
  const Shape periods = periods_of(job, Expr::index(kRow, job.kernel.rows));
  const auto length =
      std::ranges::find_if(periods, [](Expr period) { return divides(kWidth, period); });
  if (length == periods.end() || !length->is_constant()) return std::nullopt;
  const Expr rows = job.kernel.rows / *length, column = Expr::index(kColumn, *length);
  loops::Substitution folded(job.module.pool, kRow, Expr::index(kRow, rows) * *length + column);
  const auto stores =
      mapped(job.kernel.parts[0].stores, [&](const Store& store) { return folded(store); });
  const int64_t threads = ceil_div(length->hint(), kWidth * kRuns);

  // In a short line, as of a stem's patches, divisions of the column fold to constants.
  const bool folds_divisions =
      threads == 1 && !divides(periods[0], kWidth) && periods[0] != *length &&
      std::ranges::all_of(
          stores, [&](const Store& store) { return Runs(column, kWidth).is_vector(store.offset); });
  // A resize's channels share the pixels that they look up.
  const auto lookups = loops::all_of_kind(job.module.pool.roots_of(stores), loops::Kind::Checked);
  Printer out(job.module, DeviceKind::Cuda);
  const bool shares_lookups =
      threads >= kLeastThreads && threads <= kMostThreads && std::ssize(lookups) >= kLeastLookups &&
      std::ranges::none_of(lookups, [](Scalar lookup) { return lookup->uses(kColumn); }) &&
      choose_width(out, stores, column, kWidth) == kWidth;
  if (!folds_divisions && !shares_lookups) return std::nullopt;
  const RowTeam team{.width = kWidth, .threads = round_up_team(threads)};
  const Launch launch = open_kernel(out, rows, team);
  emit_row(out, stores, *length, team);
  return close_kernel(job, out, launch);
}

/// A thread takes one pixel in several planes, which share the places that it looks up, as the
/// channels of `grid_sample` do. A warp's pixels lie side by side.
std::optional<Generated> generate_by_planes(const Job& job) {
  constexpr int64_t kMostPlanes = 8, kLeastPixels = 256, kLeastLookups = 2;
  loops::Pool& pool = job.module.pool;
  const auto lookups_of = [&](const std::vector<Store>& stores) {
    return loops::all_of_kind(pool.roots_of(stores), loops::Kind::Checked);
  };
  if (std::ssize(lookups_of(job.kernel.parts[0].stores)) < kLeastLookups) return std::nullopt;
  const Shape periods = periods_of(job, Expr::index(kRow, job.kernel.rows));
  for (size_t i = 0; i + 1 < periods.size(); ++i) {
    const Digits digits(job, periods[i], periods[i + 1]);
    int64_t planes = std::min(kMostPlanes, job.kernel.rows.hint() / threads_to_fill(job.target));
    while (planes > 1 && !divides(planes, digits.middle)) --planes;
    if (planes <= 1 || digits.inner.hint() < kLeastPixels) continue;
    const std::vector<Store> split =
        digits.placed(job.kernel.parts[0].stores, Expr::index(Digits::kMiddle, digits.middle), 1);
    const auto is_of_a_pixel = [&](Scalar lookup) {
      return !lookup->uses(Digits::kMiddle) &&
             std::ranges::any_of(
                 loops::all_of_kind({&lookup, 1}, loops::Kind::Load), [&](Scalar load) {
                   return first_step(load->index, Expr::index(Digits::kInner, digits.inner)) != 0 &&
                          job.module.elements_under(load) >= digits.inner.hint();
                 });
    };
    if (!std::ranges::all_of(lookups_of(split), is_of_a_pixel)) continue;
    const Shape shape = {digits.outer, digits.middle / planes, digits.inner};
    const Expr rows = element_count(shape);
    Indices at = unflatten(Expr::index(kRow, rows), shape);
    at[Digits::kMiddle] = at[Digits::kMiddle] * planes + Expr::index(kColumn, planes);
    loops::Substitution placed = loops::Substitution::of_axes(pool, at);
    Printer out(job.module, DeviceKind::Cuda);
    const auto stores = mapped(split, [&](const Store& store) { return placed(store); });
    // In NHWC, a pixel's planes are one vector.
    const RowTeam team{
        .width = choose_width(out, stores, Expr::index(kColumn, planes), kMostPlanes),
        .threads = 1};
    Launch launch = open_kernel(out, rows, team);
    launch.tile = text("{} planes per thread", planes);
    emit_row(out, stores, planes, team);
    return close_kernel(job, out, launch);
  }
  return std::nullopt;
}

/// Without vectors, one load for each thread is too little in flight to keep memory busy. So a warp
/// takes several times its own width, and each load stays coalesced.
Generated generate_coarsened(const Job& job) {
  constexpr int64_t kPerWarp = 32 * kCoarsening;
  const Expr count = job.kernel.rows, rows = ceil_div(count, kPerWarp),
             own = Expr::index(kRow, rows) * kPerWarp + Expr::index(kColumn, kPerWarp);
  const bool is_whole = divides(kPerWarp, count);
  loops::Substitution placed(job.module.pool, kRow, is_whole ? own : min(own, count - 1));
  const auto stores = mapped(job.kernel.parts[0].stores, [&](const Store& whole) {
    Store store = placed(whole);
    if (!is_whole) store.guard = store.guard * less(own, count);
    return store;
  });
  Printer out(job.module, DeviceKind::Cuda);
  const RowTeam team{.width = 1, .threads = 32};
  const Launch launch = open_kernel(out, rows, team);
  emit_row(out, stores, kPerWarp, team);
  return close_kernel(job, out, launch);
}

}  // namespace

Generated generate_elementwise(const Job& job) {
  if (std::optional<Generated> by_lines = generate_by_lines(job)) return *by_lines;
  if (std::optional<Generated> by_planes = generate_by_planes(job)) return *by_planes;
  Printer out(job.module, DeviceKind::Cuda);
  const bool is_small = job.kernel.rows.hint() < threads_to_fill(job.target);
  const int64_t max_width = is_small ? 4 : 8;
  auto [stores, count] = padded_to_runs(job, max_width);
  int64_t width = choose_width(out, stores, Expr::index(kRow, count), max_width);
  if (width < max_width) {
    std::tie(stores, count) = std::pair(job.kernel.parts[0].stores, job.kernel.rows);
    width = choose_width(out, stores, Expr::index(kRow, count), max_width);
  }
  if (width == 1 && count->low > 0 && count.hint() >= 2 * kCoarsening * threads_to_fill(job.target))
    return generate_coarsened(job);
  const Expr rows = count / width;
  loops::Substitution folded(out.pool(), kRow,
                             Expr::index(kRow, rows) * width + Expr::index(kColumn, width));
  const RowTeam team{.width = width, .threads = 1};
  const Launch launch = open_kernel(out, rows, team);
  emit_row(out, mapped(stores, [&](const Store& store) { return folded(store); }), width, team);
  return close_kernel(job, out, launch);
}

}  // namespace flyback::codegen::cuda

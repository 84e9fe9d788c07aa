// Instantiates `kernels/cuda/fft.h`.
#include "select/families/fft.h"

#include <bit>

#include "codegen/cuda/light.h"

namespace flyback::codegen::cuda {
namespace {

using loops::kColumn;
using loops::kK;
using loops::kRow;

/// Whether an access moves less from row to row than along a row.
bool runs_down(Expr offset, Expr row, Expr along) {
  const int64_t step = std::abs(first_step(offset, row));
  return step != 0 && step < std::abs(first_step(offset, along));
}

/// By the largest tensor that the transform reads.
bool loads_run_down(const Job& job, Scalar transform) {
  std::vector<Scalar> loads = loops::all_of_kind(transform->operands, loops::Kind::Load);
  std::erase_if(loads, [](Scalar load) { return !load->uses(kRow) || !load->uses(kK); });
  const auto largest = std::ranges::max_element(
      loads, {}, [&](Scalar load) { return job.module.elements_under(load); });
  return largest != loads.end() && runs_down((*largest)->index, Expr::index(kRow, job.kernel.rows),
                                             Expr::index(kK, transform->extent()));
}

/// Enough for a block's threads, and for whole sectors if they lie side by side in memory. A
/// small problem takes fewer, to reach more SMs.
int64_t rows_of_block(const Job& job, int64_t n, int64_t butterflies, bool has_rows_together) {
  constexpr int64_t kUsualThreads = 256, kSectorRows = 8;
  const int64_t least = std::max(has_rows_together ? kSectorRows : 1, 32 / butterflies),
                rows = std::min(kUsualThreads / butterflies,
                                job.kernel.rows.hint() / job.target.processors),
                fitting = std::min(std::max(rows, least), select::kMostFftPoints / n);
  return has_rows_together ? static_cast<int64_t>(std::bit_floor<uint64_t>(fitting)) : fitting;
}

}  // namespace

Generated generate_fft(const Job& job) {
  constexpr int64_t kMostThreads = 512;
  const schedule::Part& part = job.kernel.parts[0];
  const std::vector<Scalar> parts =
      loops::all_of_kind(job.module.pool.roots_of(part.stores), loops::Kind::Fourier);
  const Scalar transform = parts.at(0);
  const int64_t n = transform->extent()->value;
  const bool loads_down = loads_run_down(job, transform),
             stores_down = runs_down(part.stores.back().offset, Expr::index(kRow, job.kernel.rows),
                                     Expr::index(kColumn, part.columns));
  // In a single pass each thread has a whole row, and stores along the rows would not coalesce.
  std::vector<int64_t> radices = select::fft_radices(n, transform->dtype, job.target, 2);
  if (stores_down || radices.empty())
    radices = select::fft_radices(n, transform->dtype, job.target);
  const int64_t butterflies = n / std::ranges::min(radices),
                rows = rows_of_block(job, n, butterflies, loads_down || stores_down),
                threads = std::min(round_up(rows * butterflies, 32), kMostThreads),
                pitch = (n + n / 16) | 1;

  Printer out(job.module, DeviceKind::Cuda);
  out.open("struct Problem");
  out.line("using Params = fly::Params;");
  out.line("static constexpr int kRows = {}, kPitch = {}, kThreads = {};", rows, pitch, threads);
  out.line("static constexpr bool kLoadsRunDown = {}, kStoresRunDown = {};", loads_down,
           stores_down);
  out.line("static Index rows(const Params& p) {{ return {}; }}", out.index(job.kernel.rows));
  out.line("static Index columns(const Params& p) {{ return {}; }}", out.index(part.columns));
  out.open("static FLY_INLINE Complex load(const Params& p, Index row, Index k)");
  const auto loaded = mapped(transform->operands, [&](Scalar each) { return out.value(each); });
  out.line("return {{{}}};", join(loaded));
  out.close();
  out.open("static FLY_INLINE void store(const Params& p, Index row, Index column, Complex z)");
  for (const Scalar each : parts) out.bind(each, each->is_imaginary() ? "z.im" : "z.re");
  // Every load comes first, since a store may be in place.
  for (const Scalar root : job.module.pool.roots_of(part.stores)) out.value(root);
  for (const Store& store : part.stores) out.store(store);
  out.close();
  out.close(";");
  return finish(job, out, "cuda/fft.h", text("fly::Fft<fly::Problem, {}>::run(p)", join(radices)),
                {.blocks = ceil_div(job.kernel.rows, rows),
                 .threads = static_cast<int>(threads),
                 .shared_bytes = static_cast<int>(radices.size() > 1 ? rows * pitch * 8 : 0),
                 .tile = text("FFT, radices {}, {} per block", join(radices, "x"), rows)});
}

}  // namespace flyback::codegen::cuda

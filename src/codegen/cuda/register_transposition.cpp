// Elementwise kernels that read along another axis than they write, as from NCHW to NHWC.
//
// A thread loads vectors along the one axis and stores vectors along the other, so its registers
// transpose a tile of up to 8 x 8. A warp's tiles make whole sectors in both directions.
#include <bit>

#include "codegen/cuda/lanes.h"
#include "codegen/cuda/light.h"
#include "codegen/digits.h"

namespace flyback::codegen::cuda {
namespace {

using loops::Kind;

constexpr int64_t kTransposingThreads = 256, kMostBlockRuns = 16, kTilesSideBySide = 4;

enum Variable : uint8_t { kStep = Digits::kInner + 1, kBlock };

struct Transposition {
  Digits digits;
  int64_t tile, width;  ///< Along the middle digit, and along the inner one.
  std::vector<Store> stores = {};
  std::vector<Scalar> transposed = {};  ///< The loads whose vectors run along the middle digit.
};

int64_t vector_along(Expr extent, int bytes) {
  for (const int64_t width : {8, 4}) {
    if (width * bytes <= kVectorBytes && divides(width, extent)) return width;
  }
  return 0;
}

std::optional<Transposition> tiling_for(const Job& job, const Digits& digits, int bytes) {
  const std::vector<Store>& whole = job.kernel.parts[0].stores;
  Transposition tiling{digits, vector_along(digits.middle, bytes),
                       vector_along(digits.inner, bytes_of(whole[0].value->dtype))};
  if (tiling.tile == 0 || tiling.width == 0) return std::nullopt;
  const Expr step = Expr::index(kStep, tiling.tile),
             first = Expr::index(Digits::kMiddle, digits.middle / tiling.tile) * tiling.tile;
  tiling.stores = digits.placed(whole, first + step, tiling.width);

  Printer scratch(job.module, DeviceKind::Cuda);
  const Lanes lanes(scratch, tiling.width);
  for (const Scalar load : loops::all_of_kind(scratch.pool().roots_of(tiling.stores), Kind::Load)) {
    const Expr start = load->index - step;
    if (load->uses(kLane) && !(start + load->guard).uses(step->indices) &&
        divides(tiling.tile, start) && bytes_of(load->dtype) == bytes)
      tiling.transposed.push_back(load);
  }
  const auto is_vector = [&](const Store& store) {
    return lanes.is_vector(store.offset, store.guard, store.value->dtype);
  };
  if (tiling.transposed.empty() || !std::ranges::all_of(tiling.stores, is_vector))
    return std::nullopt;
  return tiling;
}

Launch open(Printer& out, const Transposition& tiling) {
  const Digits& digits = tiling.digits;
  const Expr runs = digits.inner / tiling.width, tiles = digits.middle / tiling.tile;
  const auto covering = [](Expr count, int64_t least, int64_t most) {
    return std::clamp(static_cast<int64_t>(std::bit_ceil<uint64_t>(count.hint())), least, most);
  };
  const int64_t block_runs = covering(runs, 1, kMostBlockRuns),
                block_tiles = covering(tiles, kTilesSideBySide, kTransposingThreads / block_runs);
  const Shape grid = {digits.outer, ceil_div(tiles, block_tiles), ceil_div(runs, block_runs)};
  const Indices block = unflatten(Expr::index(kBlock, element_count(grid)), grid);
  out.open("FLY_INLINE void run(const Params& p)");
  Digits::name_variables(out);
  out.name_variable(kStep, "step");
  out.name_variable(kBlock, "Index(blockIdx.x)");
  out.line("pdl_launch_dependents();");
  out.line("const Index outer = {};", out.index(block[0]));
  out.line("const Index middle = {0} + int(threadIdx.x / {1} * {2} + threadIdx.x % {2});",
           out.index(block[1] * block_tiles), kTilesSideBySide * block_runs, kTilesSideBySide);
  out.line("const Index inner = {} + int(threadIdx.x / {} % {});", out.index(block[2] * block_runs),
           kTilesSideBySide, block_runs);
  out.line("pdl_wait();");
  out.line("if (middle >= {} || inner >= {}) return;", out.index(tiles), out.index(runs));
  return {.blocks = element_count(grid),
          .threads = static_cast<int>(block_runs * block_tiles),
          .tile = text("transposed in tiles of {}x{}", tiling.tile, tiling.width)};
}

Generated generate(const Job& job, const Transposition& tiling) {
  Printer out(job.module, DeviceKind::Cuda);
  const Launch launch = open(out, tiling);
  for (const Scalar load : tiling.transposed) {
    const std::string name = out.fresh("tile"), from = out.buffer(load->buffer()),
                      start = out.index(load->index - Expr::index(kStep, tiling.tile));
    out.line("Pack<{}, {}> {}[{}];", stored_type(load->dtype), tiling.tile, name, tiling.width);
    out.line("#pragma unroll");
    out.line("for (int lane = 0; lane < {}; ++lane) {}[lane] = load<{}>({} + ({}), {});",
             tiling.width, name, tiling.tile, from, start, out.condition(load->guard));
    out.bind(load, name + "[lane][step]");
  }
  out.line("#pragma unroll");
  out.open("for (int step = 0; step < {}; ++step)", tiling.tile);
  Lanes(out, tiling.width).emit(out.pool().roots_of(tiling.stores), tiling.stores);
  out.close();
  return close_kernel(job, out, launch);
}

}  // namespace

std::vector<Candidate> register_transposition_candidates(const Job& job, double seconds) {
  const std::vector<Scalar> scalars =
      loops::in_order(job.module.pool.roots_of(job.kernel.parts[0].stores));
  const auto is_checked = [](Scalar scalar) {
    return scalar->kind == Kind::Checked || scalar->may_fail();
  };
  if (std::ranges::any_of(scalars, is_checked)) return {};

  const Expr row = Expr::index(loops::kRow, job.kernel.rows);
  const Shape periods = periods_of(job, row);
  for (const Scalar load : scalars) {
    const auto offset_at = [&](Expr place) { return replaced(load->index, row, place).hint(); };
    // Only a large input that the plain kernel would read in strides is worth it.
    if (load->kind != Kind::Load || std::abs(offset_at(1) - offset_at(0)) < 4 ||
        job.module.elements_under(load) < job.kernel.rows.hint() / 4)
      continue;
    for (size_t i = 0; i + 1 < periods.size(); ++i) {
      if (offset_at(periods[i]) != offset_at(0) + 1) continue;
      const Digits digits(job, periods[i], periods[i + 1]);
      if (const std::optional<Transposition> tiling =
              tiling_for(job, digits, bytes_of(load->dtype)))
        return {{seconds, [=] { return generate(job, *tiling); }}};
    }
  }
  return {};
}

}  // namespace flyback::codegen::cuda

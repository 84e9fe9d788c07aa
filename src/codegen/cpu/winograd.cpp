// Instantiates `kernels/cpu/winograd.h`.
#include <cmath>

#include "base/util.h"
#include "codegen/cpu/hooks.h"

namespace flyback::codegen::cpu {
namespace {

constexpr int64_t kCellMr = 6, kMostCells = 72;
/// A thread keeps about this much of transformed inputs.
constexpr int64_t kMostInputBytes = 4 << 20;
// Costs for each point, in multiplications of the GEMMs: to transform the weights of a pair of
// channels, and one channel of a cell's input and of its output.
constexpr double kWeightCost = 5, kInputCost = 18, kOutputCost = 10;
/// It must save this share, since its GEMMs are shorter than the plain one.
constexpr double kLeastSaving = 0.15;

}  // namespace

std::optional<Generated> generate_winograd(const Job& job) {
  const std::vector<Scalar> gemms = heavy_scalars(job.module, job.kernel.parts[0]);
  const Scalar gemm = gemms[0];
  const std::optional<graph::Window>& window = gemm->gemm().window;
  const DType dtype = gemm->operands[0]->dtype;
  const Expr n = job.kernel.parts[0].columns;
  const select::CpuPanels panels(n, dtype, job.target);
  const auto is_plain = [](const graph::Window::Axis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1 && axis.positions->low > 0;
  };
  if (!window || !window->channels_last || window->is_transposed || window->axes.size() < 2 ||
      !std::ranges::all_of(std::span(window->axes).last(2), is_plain) || gemms.size() > 1 ||
      gemm->dtype != DType::F32 || panels.uses_tiles || !gemm->k().is_constant() ||
      !is_in_panels(job, gemm, panels))
    return std::nullopt;

  const Expr height = window->axes.end()[-2].positions, width = window->axes.back().positions;
  const int64_t channels = window->channels.hint(), depth = gemm->k()->value / 9;
  const auto cells_of = [&](int64_t side) {
    return job.kernel.rows / (height * width) * ceil_div(height, side) * ceil_div(width, side);
  };
  const auto cost_of = [&](int64_t side) {
    const auto cells = static_cast<double>(cells_of(side).hint());
    return static_cast<double>((side + 2) * (side + 2)) *
           (cells * (1 + kInputCost / static_cast<double>(n.hint()) +
                     kOutputCost / static_cast<double>(depth)) +
            kWeightCost * std::ceil(cells / kMostCells));
  };
  // Cells of 4 x 4 lose three more bits, which only half precision can spare.
  const int64_t side = is_half(dtype) && cost_of(4) < cost_of(2) ? 4 : 2,
                points = (side + 2) * (side + 2);
  const double plain =
      9 * static_cast<double>(job.kernel.rows.hint()) / static_cast<double>(panels.per_word);
  if (cost_of(side) > (1 - kLeastSaving) * plain) return std::nullopt;

  const int64_t tile_k = std::min<int64_t>(side == 2 ? 128 : 64,
                                           2048 / panels.columns * (side == 2 ? 2 : 1)),
                block_k = round_up(ceil_div(channels, ceil_div(channels, tile_k)), 16),
                padded_depth = depth / channels * round_up(channels, block_k);
  const int64_t most_cells = std::clamp(
      kMostInputBytes / (4 * points * padded_depth) / kCellMr * kCellMr, 2 * kCellMr, kMostCells);
  const Expr cells = cells_of(side), column_tasks = job.kernel.batches * ceil_div(n, kTileGrain),
             per_task = rows_per_task(cells, most_cells, kCellMr, column_tasks);

  Hooks hooks(job, DType::F32, DType::F32);
  hooks.size("height", height);
  hooks.size("width", width);
  hooks.size("cells_per_task", per_task);
  hooks.constants({{"kSide", side}, {"kChannels", channels}, {"kDepthTaps", depth / channels}});
  hooks.constants({{"kMaxCells", most_cells}, {"kTileN", kTileGrain}, {"kTileK", block_k}});
  hooks.constants({{"kMr", kCellMr}, {"kNrVectors", panels.vectors}, {"kGemms", 1}});
  hooks.flags({{"kBInPlace", false}});
  hooks.write_load({.name = "a",
                    .across = loops::kRow,
                    .along = loops::kK,
                    .extent = gemm->k(),
                    .grain = channels},
                   gemm->operands[0]);
  hooks.write_b_address();
  hooks.write_panel_load(panels.columns);
  hooks.write_gemm_epilogue();

  // An upper bound on `Winograd::Scratch`.
  const int64_t scratch_words =
      points * (padded_depth / block_k * (most_cells * block_k + 16) +
                (block_k + most_cells) * panels.columns + padded_depth + 48) +
      most_cells * side * side * kTileGrain + 16;
  Generated generated = hooks.finish("Winograd", "cpu/winograd.h", 4 * scratch_words);
  generated.blocks = column_tasks * ceil_div(cells, per_task);
  generated.tile = text("Winograd F({0}x{0}, 3x3), up to {1} cells", side, most_cells);
  return generated;
}

}  // namespace flyback::codegen::cpu

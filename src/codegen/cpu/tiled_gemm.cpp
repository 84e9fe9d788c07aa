// Instantiates `kernels/cpu/tiled_gemm.h`.
#include "base/util.h"
#include "codegen/cpu/hooks.h"

namespace flyback::codegen::cpu {
namespace {

using loops::kColumn;
using loops::kDepth;
using loops::kRow;

constexpr int64_t kMostTileRows = 288, kMostTileColumns = 256;
constexpr int64_t kFewestTasks = 8, kMostKeptBytes = 4 << 20;

/// Whether each row starts a fixed distance after the last.
bool has_even_rows(Scalar load, Expr row) {
  if (row.is_constant()) return true;
  const Expr first = replaced(load->index, row, 0);
  return load->index == first + row * (replaced(load->index, row, 1) - first);
}

bool lies_along_depth(Scalar load, Expr column, Expr depth) {
  return load == nullptr || slope(load->index, column) == 0 ||
         slope(load->index, depth) <= slope(load->index, column);
}

/// Stretches of the depth are as even as they can be.
int64_t stretch_length(Expr depth, int64_t longest) {
  const int64_t most =
      std::max<int64_t>(depth.is_constant() ? depth->value : std::min(depth->high, longest), 1);
  return round_up(ceil_div(most, ceil_div(most, longest)), kTileGrain);
}

}  // namespace

Generated generate_contraction(const Job& job) {
  const loops::Module& module = job.module;
  const CpuLevel level = job.target.level;
  const Scalar product = heavy_scalars(module, job.kernel.parts[0])[0], left = product->operands[0];
  const DType packed = packed_type(left->dtype, level);
  Hooks hooks(job, packed, product->dtype);
  const Expr rows = job.kernel.rows, columns = job.kernel.parts[0].columns, depths = product->index;
  const Expr depth = Expr::index(kDepth, depths);
  const int sum_bytes = bytes_of(product->dtype), lanes = vector_bytes(level) / sum_bytes,
            per_word = sum_bytes / bytes_of(packed);

  const auto is_in_place = [&](Scalar operand, int multiple) {
    return operand->dtype == packed && is_contiguous(module, operand, depth) &&
           symbolic::divides(multiple, depths);
  };
  const bool left_in_place =
      is_in_place(left, per_word) && has_even_rows(left, Expr::index(kRow, rows));
  const bool right_in_place = std::ranges::all_of(
      hooks.heavy, [&](Scalar each) { return is_in_place(each->operands[1], per_word * lanes); });
  const bool along_depth =
      right_in_place || lies_along_depth(main_load(module, product->operands[1]),
                                         Expr::index(kColumn, columns), depth);

  const int64_t block_rows =
      std::clamp<int64_t>(rows->high, 1, level == CpuLevel::Portable ? 4 : 6);
  int vectors = level >= CpuLevel::Avx512 ? 4 : 2;
  while (vectors > 1 && columns->high <= vectors / 2 * lanes) vectors /= 2;
  // Tall tiles pack the right operand seldom, and wide ones the left.
  const int64_t most_rows = kMostTileRows * (left_in_place ? 2 : 1);
  const int64_t typical_rows =
      std::max<int64_t>(rows.is_constant() ? rows.hint() : std::min(rows->high, kMostTileRows), 1);
  int64_t tile_rows =
      round_up(ceil_div(typical_rows, ceil_div(typical_rows, most_rows)), block_rows);
  const int64_t tile_depth =
                    stretch_length(depths, (level >= CpuLevel::Avx512 ? 512 : 256) * per_word),
                tile_words = tile_depth / per_word,
                most_stretches =
                    std::max<int64_t>(kMostKeptBytes / (tile_rows * tile_words * sum_bytes), 1);
  const bool keeps_left = depths.hint() <= most_stretches * tile_depth;
  const int64_t stretches =
      left_in_place || !keeps_left
          ? 1
          : std::clamp<int64_t>(ceil_div(std::min(depths->high, kMostKeptBytes), tile_depth), 1,
                                most_stretches);
  int64_t tile_columns = !left_in_place && !keeps_left ? kMostTileColumns
                         : level >= CpuLevel::Avx512   ? kTileGrain
                                                       : 2 * kTileGrain;
  const auto tasks = [&] {
    return job.kernel.batches * ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns);
  };
  while (tile_columns > kTileGrain && tasks().hint() < kFewestTasks) tile_columns /= 2;
  while (tile_rows > kTileGrain && tasks().hint() < kFewestTasks)
    tile_rows = round_up(ceil_div(tile_rows, 2), block_rows);

  hooks.size("depth", depths);
  hooks.constants({{"kBlockRows", block_rows},
                   {"kLastRows", rows.is_constant() ? rows->value % block_rows : 1},
                   {"kBlockVectors", vectors},
                   {"kProducts", std::ssize(hooks.heavy)}});
  hooks.constants({{"kTileRows", tile_rows},
                   {"kTileColumns", tile_columns},
                   {"kTileDepth", tile_depth},
                   {"kStretches", stretches}});
  hooks.flags({{"kLeftInPlace", left_in_place},
               {"kRightInPlace", right_in_place},
               {"kRightLiesAlongDepth", along_depth}});
  const Hooks::Line left_line{"left", kRow, kDepth, depths};
  left_in_place ? hooks.address(left_line, left) : hooks.line(left_line, left);
  hooks.right_address();
  if (!along_depth) hooks.right_line({"", kDepth, kColumn, columns, 1, "Packed", vectors * lanes});
  if (along_depth && !right_in_place) hooks.right_line({"", kColumn, kDepth, depths});
  hooks.epilogue_of_sums();

  const int64_t scratch_words =
      std::ssize(hooks.heavy) * tile_rows * tile_columns + tile_words * vectors * lanes +
      ((left_in_place ? 1 : stretches * tile_rows) + lanes) * (tile_words + 16) + tile_rows + 32;
  Generated generated = hooks.finish("Contraction", "cpu/tiled_gemm.h", scratch_words * sum_bytes);
  generated.blocks = tasks();
  generated.tile = text("{}x{}x{} in {}", tile_rows, tile_columns, tile_depth, packed);
  return generated;
}

}  // namespace flyback::codegen::cpu

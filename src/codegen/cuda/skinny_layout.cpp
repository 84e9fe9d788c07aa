#include "codegen/cuda/skinny_layout.h"

#include "base/target.h"
#include "base/util.h"

namespace flyback::codegen::cuda {
namespace {

/// `FixedPointA`: per row, three padded planes of limbs, and four floats for every 128 elements.
int64_t fixed_point_a_bytes(const SkinnyShape& shape) {
  return shape.max_m * (3 * (shape.k + 16) + shape.k / 128 * 16);
}

/// `SharedA`: padded rows, either whole, or for each warp as much as one step needs.
int64_t plain_a_bytes(const SkinnyShape& shape, const SkinnyConfig& config) {
  const int64_t row_bytes = config.a_is_resident
                                ? shape.k * bytes_of(shape.dtype)
                                : SkinnyShape::kStepChunks * shape.expansion() * kVectorBytes;
  return (config.a_is_resident ? 1 : config.warps()) * shape.max_m *
         (round_up(row_bytes, 128) + 32);
}

}  // namespace

int64_t SkinnyShape::expansion() const {
  return format == graph::Packing::Nibbles ? 2 * bytes_of(dtype)
         : format == graph::Packing::Bytes ? 2
                                           : 1;
}

SkinnyLayout skinny_layout(const SkinnyShape& shape, const SkinnyConfig& config) {
  constexpr int64_t kAccBytes = 4;
  const int64_t block_n = config.tiles * SkinnyShape::kTileN;
  // `DequantizerTable` makes its pitch odd.
  const int64_t table_pitch = shape.group_size == 0 ? 0 : (shape.k / shape.group_size) | 1;
  SkinnyLayout layout{
      .stage = config.warps() * SkinnyShape::kTileN * SkinnyShape::kStepChunks * kVectorBytes,
      .partial_c = config.split_k * shape.max_m * (block_n + 4) * kAccBytes,
      .quant_params = block_n * table_pitch * (shape.has_offsets_or_wide_scales ? 8 : 4),
      .a = config.uses_fixed_point ? fixed_point_a_bytes(shape) : plain_a_bytes(shape, config)};
  layout.beside_stages =
      (config.k_outermost ? 0 : layout.partial_c) + layout.quant_params + layout.a;
  layout.total = std::max(config.stages * layout.stage + layout.beside_stages, layout.partial_c);
  return layout;
}

}  // namespace flyback::codegen::cuda

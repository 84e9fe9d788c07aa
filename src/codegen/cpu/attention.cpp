// Instantiates `kernels/cpu/attention.h`.
#include "base/util.h"
#include "codegen/cpu/hooks.h"

namespace flyback::codegen::cpu {
namespace {

using loops::kColumn;
using loops::kDepth;
using loops::kKey;
using loops::kRow;

/// Up to this many queries each read the keys for themselves.
constexpr int64_t kMostDecodingRows = 3;
constexpr int64_t kMostTileRows = 288, kMostTileKeys = 512, kFewestTasks = 8;

}  // namespace

Generated generate_attention(const Job& job) {
  const CpuLevel level = job.target.level;
  const Scalar attend = heavy_scalars(job.module, job.kernel.parts[0])[0];
  const auto& how = std::get<graph::Attention>(attend->what);
  const Expr rows = job.kernel.rows, keys = attend->guard;
  const int64_t depth = attend->index->value, width = job.kernel.parts[0].columns->value;
  const bool is_decoding = rows->high <= kMostDecodingRows;
  const DType packed = is_decoding ? DType::F32 : packed_type(attend->operands[0]->dtype, level);

  // The values' panels are as wide as the registers allow, and as even as they can be.
  const int64_t lanes = vector_bytes(level) / 4, key_vectors = level >= CpuLevel::Avx512 ? 4 : 2;
  const int64_t vectors = ceil_div(width, lanes),
                panels = ceil_div(vectors, level >= CpuLevel::Avx512 ? 5 : 2),
                value_vectors = ceil_div(vectors, panels);
  const int64_t block_rows = level == CpuLevel::Portable ? 4 : value_vectors == 5 ? 5 : 6;
  const int64_t most_rows = std::min(rows->high, rows.is_constant() ? rows->high : kMostTileRows);
  int64_t tile_rows = round_up(ceil_div(most_rows, ceil_div(most_rows, kMostTileRows)), block_rows);
  while (tile_rows > kTileGrain &&
         (job.kernel.batches * ceil_div(rows, tile_rows)).hint() < kFewestTasks)
    tile_rows = round_up(ceil_div(tile_rows, 2), block_rows);
  if (is_decoding) tile_rows = 1;
  const int64_t tile_keys = round_up(std::clamp<int64_t>(keys->high, 1, kMostTileKeys), kTileGrain);

  Hooks hooks(job, packed, DType::F32);
  hooks.size("key_count", keys);
  hooks.constants(
      {{"kDepth", depth}, {"kWidth", width}, {"kTileRows", tile_rows}, {"kTileKeys", tile_keys}});
  hooks.constants(
      {{"kBlockRows", block_rows}, {"kKeyVectors", key_vectors}, {"kValueVectors", value_vectors}});
  hooks.flags({{"kCausal", how.causal}, {"kHasBias", attend->operands.size() > 3}});
  hooks.out.line("static FLY_INLINE f32 scale() {{ return {}; }}", literal(how.scale, DType::F32));
  const Hooks::Line of_keys{"keys", kKey, kDepth, depth, keys},
      of_values{"values", kKey, kColumn, width, keys, "Packed", value_vectors * lanes};
  hooks.line({"queries", kRow, kDepth, depth, rows}, attend->operands[0]);
  hooks.line(of_keys, attend->operands[1]);
  hooks.line(of_values, attend->operands[2]);
  // A causal query may stop at any key.
  if (attend->operands.size() > 3)
    hooks.line({"bias", kRow, kKey, keys, 1, "f32", how.causal ? 1 : kTileGrain},
               attend->operands[3]);
  hooks.epilogue("const f32* sums, f32 share", [&](size_t, const std::string& position) {
    return text("cast<{}>(sums[{}] * share)", stored_type(attend->dtype), position);
  });

  const int64_t padded_depth = depth + 2 * lanes + 2, padded_width = panels * value_vectors * lanes;
  const int64_t scratch_words = (tile_keys + tile_rows + lanes) *
                                    (is_decoding ? 0 : padded_depth + padded_width + 2 * lanes) +
                                (block_rows + 1) * (tile_keys + 3 * lanes) + 64;
  Generated generated =
      hooks.finish(is_decoding ? "Decoding" : "Attention", "cpu/attention.h", 4 * scratch_words);
  generated.blocks = job.kernel.batches * ceil_div(rows, tile_rows);
  generated.tile = text("{} x {} keys in {}",
                        is_decoding ? "1 query" : text("{} queries", tile_rows), tile_keys, packed);
  return generated;
}

}  // namespace flyback::codegen::cpu

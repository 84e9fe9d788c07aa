// Instantiates `kernels/cpu/attention.h` or `kernels/cpu/decoding_attention.h`.
#include "base/util.h"
#include "codegen/cpu/hooks.h"

namespace flyback::codegen::cpu {
namespace {

using loops::kColumn;
using loops::kDepth;
using loops::kKey;
using loops::kRow;

/// Up to this many queries each read the keys for themselves.
constexpr int64_t kMaxDecodingQueries = 3;
constexpr int64_t kMaxTileM = 288, kMaxTileN = 512;

}  // namespace

Generated generate_attention(const Job& job) {
  const CpuLevel level = job.target.level;
  const Scalar op = heavy_scalars(job.module, job.kernel.parts[0])[0];
  const auto& how = std::get<graph::Attention>(op->what);
  const Expr queries = job.kernel.rows, keys = op->guard;
  const int64_t head_dim = op->index->value, head_dim_v = job.kernel.parts[0].columns->value;
  const bool is_decoding = queries->high <= kMaxDecodingQueries, has_bias = op->operands.size() > 3;
  const DType packed = is_decoding ? DType::F32 : packed_type(op->operands[0]->dtype, level);

  // V's panels are as wide as the registers allow, and as even as they can be.
  const int64_t lanes = vector_bytes(level) / 4, nr_vectors_k = level >= CpuLevel::Avx512 ? 4 : 2;
  const int64_t vectors = ceil_div(head_dim_v, lanes),
                panels = ceil_div(vectors, level >= CpuLevel::Avx512 ? 5 : 2),
                nr_vectors_v = ceil_div(vectors, panels);
  const int64_t mr = level == CpuLevel::Portable ? 4 : nr_vectors_v == 5 ? 5 : 6;
  const int64_t max_queries =
      std::min(queries->high, queries.is_constant() ? queries->high : kMaxTileM);
  int64_t tile_m = round_up(ceil_div(max_queries, ceil_div(max_queries, kMaxTileM)), mr);
  while (tile_m > kTileGrain && (job.kernel.batches * ceil_div(queries, tile_m)).hint() < kMinTasks)
    tile_m = round_up(ceil_div(tile_m, 2), mr);
  if (is_decoding) tile_m = 1;
  const int64_t tile_n = round_up(std::clamp<int64_t>(keys->high, 1, kMaxTileN), kTileGrain);

  Hooks hooks(job, packed, DType::F32);
  hooks.size("keys", keys);
  hooks.constants(
      {{"kHeadDim", head_dim}, {"kHeadDimV", head_dim_v}, {"kTileM", tile_m}, {"kTileN", tile_n}});
  hooks.constants({{"kMr", mr}, {"kNrVectorsK", nr_vectors_k}, {"kNrVectorsV", nr_vectors_v}});
  hooks.flags({{"kCausal", how.causal}, {"kHasBias", has_bias}});
  hooks.out.line("static FLY_INLINE f32 scale() {{ return {}; }}", literal(how.scale, DType::F32));
  hooks.write_load(
      {.name = "q", .across = kRow, .along = kDepth, .extent = head_dim, .lines = queries},
      op->operands[0]);
  hooks.write_load(
      {.name = "k", .across = kKey, .along = kDepth, .extent = head_dim, .lines = keys},
      op->operands[1]);
  hooks.write_load({.name = "v",
                    .across = kKey,
                    .along = kColumn,
                    .extent = head_dim_v,
                    .lines = keys,
                    .grain = nr_vectors_v * lanes},
                   op->operands[2]);
  if (has_bias) {
    // A causal query may stop at any key.
    hooks.write_load({.name = "bias",
                      .across = kRow,
                      .along = kKey,
                      .extent = keys,
                      .type = "f32",
                      .grain = how.causal ? 1 : kTileGrain},
                     op->operands[3]);
  }
  hooks.write_epilogue("const f32* o, f32 factor", [&](size_t, const std::string& position) {
    return text("cast<{}>(o[{}] * factor)", stored_type(op->dtype), position);
  });

  // An upper bound on the template's `Scratch`: lines of Q, K, V and O, and scores and biases.
  const int64_t padded_dim = head_dim + 2 * lanes + 2, padded_dim_v = panels * nr_vectors_v * lanes;
  const int64_t scratch_words =
      (tile_n + tile_m + lanes) * (is_decoding ? 0 : padded_dim + padded_dim_v + 2 * lanes) +
      (mr + 1) * (tile_n + 3 * lanes) + 64;
  Generated generated =
      is_decoding ? hooks.finish("DecodingAttention", "cpu/decoding_attention.h", 4 * scratch_words)
                  : hooks.finish("Attention", "cpu/attention.h", 4 * scratch_words);
  generated.blocks = job.kernel.batches * ceil_div(queries, tile_m);
  generated.tile = text("{} x {} keys in {}", is_decoding ? "1 query" : text("{} queries", tile_m),
                        tile_n, packed);
  return generated;
}

}  // namespace flyback::codegen::cpu

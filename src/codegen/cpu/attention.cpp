// Instantiates `kernels/cpu/attention.h` or `kernels/cpu/decoding_attention.h`.
#include "base/util.h"
#include "codegen/cpu/hooks.h"

namespace flyback::codegen::cpu {
namespace {

using loops::kColumn;
using loops::kK;
using loops::kKey;
using loops::kRow;

/// Up to this many queries each read the keys for themselves.
constexpr int64_t kMaxDecodingQueries = 3;
constexpr int64_t kMaxTileQueries = 288, kMaxTileKeys = 512;

}  // namespace

Generated generate_attention(const Job& job) {
  const Cpu& cpu = job.target.cpu();
  const Scalar op = first_heavy(job.module, job.kernel);
  const graph::AttentionOperands<Scalar> in = op->attention_operands();
  const Expr queries = job.kernel.rows, keys = op->keys();
  const int64_t head_dim = op->k()->value, head_dim_v = job.kernel.parts[0].columns->value;
  const bool is_decoding = queries->high <= kMaxDecodingQueries;
  const DType packed = is_decoding ? DType::F32 : select::cpu_packed_type(in.q->dtype, cpu.has);
  const bool uses_tiles = cpu.has.tiles && packed == DType::BF16,
             is_wide = cpu.registers > 16 && !uses_tiles;

  // V's panels are as wide as the registers allow, and as even as they can be.
  const int64_t lanes = uses_tiles ? 16 : cpu.vector_bytes / 4, nr_vectors_k = is_wide ? 4 : 2;
  const int64_t vectors = ceil_div(head_dim_v, lanes), panels = ceil_div(vectors, is_wide ? 5 : 2),
                nr_vectors_v = ceil_div(vectors, panels);
  const int64_t mr = uses_tiles ? 32 : cpu.machine.empty() ? 4 : nr_vectors_v == 5 ? 5 : 6;
  const int64_t max_tile_m = kMaxTileQueries * (uses_tiles ? 2 : 1),
                max_queries =
                    queries.is_constant() ? queries->high : std::min(queries->high, max_tile_m);
  const int64_t tile_m =
      is_decoding ? 1 : round_up(ceil_div(max_queries, ceil_div(max_queries, max_tile_m)), mr);
  const Expr per_task = is_decoding ? 1 : rows_per_task(queries, tile_m, mr, job.kernel.batches);
  const int64_t tile_n = round_up(std::clamp<int64_t>(keys->high, 1, kMaxTileKeys), kTileGrain);

  Hooks hooks(job, packed, DType::F32, uses_tiles);
  hooks.size("rows_per_task", per_task);
  hooks.size("keys", keys);
  hooks.constants(
      {{"kHeadDim", head_dim}, {"kHeadDimV", head_dim_v}, {"kTileM", tile_m}, {"kTileN", tile_n}});
  hooks.constants({{"kMr", mr}, {"kNrVectorsK", nr_vectors_k}, {"kNrVectorsV", nr_vectors_v}});
  hooks.flags({{"kHasScoreMod", in.score_mod != nullptr}, {"kHasBias", in.bias != nullptr}});
  hooks.flags({{"kBiasReplaces", op->attention().bias_replaces},
               {"kEmptyGivesNan", op->attention().empty_gives_nan}});
  hooks.out.line("static FLY_INLINE f32 scale() {{ return {}; }}",
                 literal(op->attention().scale, DType::F32));
  for (const auto& [name, bound, absent] : {std::tuple("key_begin", in.key_begin, "0"),
                                            {"key_end", in.key_end, "keys(p)"},
                                            {"needs_bias", in.needs_bias, "true"}}) {
    hooks.out.open("static FLY_INLINE i64 {}(Params p, Index batch, Index row)", name);
    hooks.out.line("return {};", bound != nullptr ? hooks.out.value(bound) : absent);
    hooks.out.close();
  }
  hooks.write_load({.name = "q", .across = kRow, .along = kK, .extent = head_dim, .lines = queries},
                   in.q);
  hooks.write_load({.name = "k", .across = kKey, .along = kK, .extent = head_dim, .lines = keys},
                   in.k);
  hooks.write_load({.name = "v",
                    .across = kKey,
                    .along = kColumn,
                    .extent = head_dim_v,
                    .lines = keys,
                    .grain = nr_vectors_v * lanes},
                   in.v);
  // A range may begin and end at any key. Without one, a single block holds whole rows.
  const bool is_one_block = keys.is_constant() && keys->value <= tile_n;
  const int64_t grain = in.key_begin != nullptr || in.key_end != nullptr ? 1
                        : is_one_block                                   ? keys->value
                                                                         : kTileGrain;
  for (const auto& [name, operand] : {std::pair("modified", in.score_mod), {"bias", in.bias}}) {
    if (operand == nullptr) continue;
    hooks.write_load({.name = name,
                      .across = kRow,
                      .along = kKey,
                      .extent = keys,
                      .type = "f32",
                      .grain = grain},
                     operand);
  }
  hooks.write_epilogue("const f32* o, f32 factor, f32 log_sum_exp",
                       [&](size_t, const std::string& position) {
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
  generated.blocks = job.kernel.batches * ceil_div(queries, per_task);
  generated.tile = text("{} x {} keys in {}", is_decoding ? "1 query" : text("{} queries", tile_m),
                        tile_n, packed);
  return generated;
}

}  // namespace flyback::codegen::cpu

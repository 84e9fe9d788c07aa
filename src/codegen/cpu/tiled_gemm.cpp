// Instantiates `kernels/cpu/tiled_gemm.h`.
#include "base/util.h"
#include "codegen/cpu/hooks.h"

namespace flyback::codegen::cpu {
namespace {

using loops::kColumn;
using loops::kK;
using loops::kRow;

constexpr int64_t kMaxTileM = 288, kMaxTileN = 256;
/// With fewer tasks than this, tiles are as narrow as they can be.
constexpr int64_t kLeastWideTasks = 8;
/// A thread keeps this much of packed A from one task to the next.
constexpr int64_t kMaxPackedABytes = 4 << 20;

/// AMX is faster than L2. So a panel must stay in L1, and an A that does not stay in L2 must serve
/// many panels while each of its K blocks is there.
constexpr int64_t kMaxAmxWords = 384, kMaxAmxResidentBytes = 1 << 20;

bool is_k_major(Scalar load, Expr column, Expr along_k) {
  return load == nullptr || slope(load->index, column) == 0 ||
         slope(load->index, along_k) <= slope(load->index, column);
}

/// K is cut into blocks that are as even as they can be.
int64_t k_block_length(Expr k, int64_t longest) {
  const int64_t most =
      std::max<int64_t>(k.is_constant() ? k->value : std::min(k->high, longest), 1);
  return round_up(ceil_div(most, ceil_div(most, longest)), kTileGrain);
}

void write_group_params(Hooks& hooks) {
  Printer& out = hooks.out;
  const graph::OperandFormat& format = hooks.ops[0]->gemm().b_format;
  hooks.constants({{"kGroupSize", format.is_quantized() ? format.block.k : 0}});
  if (!format.is_quantized()) return;
  out.open(
      "static FLY_INLINE void quant_params(Params p, int gemm, Index batch, Index column, Index "
      "key, f32& scale, f32& shift)");
  for (size_t i = 0; i < hooks.ops.size(); ++i) {
    out.open("if (gemm == {})", i);
    const auto params = mapped(quant_params(out.pool(), hooks.ops[i]),
                               [&](Scalar param) { return out.value(param); });
    out.line("scale = {1}, shift = ({3} - {0}) * {1} + {2};", params[0], params[1], params[2],
             format.base);
    out.close();
  }
  out.close();
}

}  // namespace

Generated generate_tiled_gemm(const Job& job) {
  const loops::Module& module = job.module;
  const Cpu& cpu = job.target.cpu();
  const Scalar gemm = heavy_scalars(module, job.kernel.parts[0])[0], a = gemm->operands[0];
  const Expr m = job.kernel.rows, n = job.kernel.parts[0].columns, k = gemm->k();
  const select::CpuPanels panels(n, a->dtype, job.target);
  const DType packed = panels.packed;
  Hooks hooks(job, packed, gemm->dtype, panels.uses_tiles);
  const Expr along_k = Expr::index(kK, k);
  const int64_t acc_bytes = bytes_of(gemm->dtype), lanes = panels.columns / panels.vectors,
                per_word = panels.per_word;

  const auto is_in_place = [&](Scalar operand, int64_t multiple) {
    return operand->dtype == packed && is_contiguous(module, operand, along_k) &&
           symbolic::divides(multiple, k);
  };
  // AMX loads 16 rows at once, of which the last may not exist.
  const bool a_in_place = !panels.uses_tiles && is_in_place(a, panels.per_step) &&
                          has_constant_pitch(a, Expr::index(kRow, m));
  const bool b_is_in_panels = std::ranges::all_of(
      hooks.ops, [&](Scalar each) { return is_float(packed) && is_in_panels(job, each, panels); });
  const bool b_is_packed = b_is_in_panels && gemm->operands[1]->dtype == packed;
  const graph::OperandFormat& format = gemm->gemm().b_format;
  const Expr stored_k = schedule::stored_k(gemm);
  const bool b_is_contiguous = std::ranges::all_of(hooks.ops, [&](Scalar each) {
    return is_contiguous(module, each->operands[1], Expr::index(kK, stored_k));
  });
  const DType stored = gemm->operands[1]->dtype;
  const bool decodes_b = format.is_quantized() || (b_is_contiguous && stored == DType::BF16 &&
                                                   packed == DType::F32 && symbolic::divides(2, k));
  const bool b_in_place =
      b_is_contiguous && (decodes_b || is_in_place(gemm->operands[1], per_word * lanes));
  const bool b_is_k_major = decodes_b || b_in_place ||
                            (!b_is_in_panels && is_k_major(main_load(module, gemm->operands[1]),
                                                           Expr::index(kColumn, n), along_k));

  // A panel of one vector takes more rows, for enough accumulators to hide an FMA's latency.
  const int64_t most_mr = cpu.machine.empty()   ? 4
                          : panels.vectors == 1 ? 8
                                                : 6,
                mr = panels.uses_tiles ? 32 : std::clamp<int64_t>(m->high, 1, most_mr);
  const bool is_wide = panels.vector_bytes == 64;
  // Tall tiles pack B seldom, and wide ones A.
  const int64_t max_tile_m = kMaxTileM * (a_in_place || panels.uses_tiles ? 2 : 1);
  const int64_t typical_m =
      std::max<int64_t>(m.is_constant() ? m.hint() : std::min(m->high, kMaxTileM), 1);
  const int64_t tile_m = round_up(ceil_div(typical_m, ceil_div(typical_m, max_tile_m)), mr);
  // A stem's patches are gathered faster in one block.
  const bool is_gathered =
      !gemm->gemm().window && a->index->divisions > 0 && k->high <= kMostUnrolledLine;
  const int64_t most_words = panels.uses_tiles ? kMaxAmxWords : is_wide || is_gathered ? 512 : 256;
  const int64_t tile_k = k_block_length(k, most_words * per_word), tile_words = tile_k / per_word,
                max_blocks_of_a =
                    std::max<int64_t>(kMaxPackedABytes / (tile_m * tile_words * acc_bytes), 1);
  const bool keeps_a = k.hint() <= max_blocks_of_a * tile_k;
  const int64_t blocks_of_a =
      a_in_place || !keeps_a
          ? 1
          : std::clamp<int64_t>(ceil_div(std::min(k->high, kMaxPackedABytes), tile_k), 1,
                                max_blocks_of_a);
  const bool outruns_l2 =
      panels.uses_tiles && tile_m * k.hint() * bytes_of(packed) > kMaxAmxResidentBytes;
  int64_t tile_n = (!a_in_place && !keeps_a) || outruns_l2 ? kMaxTileN
                   : is_wide                               ? kTileGrain
                                                           : 2 * kTileGrain;
  const auto column_tasks = [&] { return hooks.batches() * ceil_div(n, tile_n); };
  while (tile_n > kTileGrain && (column_tasks() * ceil_div(m, tile_m)).hint() < kLeastWideTasks)
    tile_n /= 2;
  const Expr per_task = rows_per_task(m, tile_m, mr, column_tasks());
  const int64_t tail_vectors = n.is_constant() && n->value % panels.columns != 0
                                   ? ceil_div(n->value % panels.columns, lanes)
                                   : panels.vectors;

  hooks.size("k", k);
  hooks.size("rows_per_task", per_task);
  hooks.constants({{"kMr", mr},
                   {"kTailMr", panels.uses_tiles                        ? 16
                               : m.is_constant() && !hooks.is_grouped() ? m->value % mr
                                                                        : -1},
                   {"kNrVectors", panels.vectors},
                   {"kTailVectors", tail_vectors},
                   {"kGemms", std::ssize(hooks.ops)}});
  hooks.constants(
      {{"kTileM", tile_m}, {"kTileN", tile_n}, {"kTileK", tile_k}, {"kBlocksOfA", blocks_of_a}});
  hooks.flags({{"kAInPlace", a_in_place},
               {"kBInPlace", b_in_place},
               {"kBIsKMajor", b_is_k_major},
               {"kBIsPacked", b_is_packed}});
  const Hooks::Line line_of_a{
      .name = "a", .across = kRow, .along = kK, .extent = k, .is_whole = k->high <= tile_k};
  a_in_place ? hooks.write_address(line_of_a, a) : hooks.write_load(line_of_a, a);
  hooks.flags({{"kDecodesB", decodes_b}});
  hooks.constants({{"kCodesPerElement", format.codes_per_element()}});
  if (decodes_b) hooks.write_fields(stored), write_group_params(hooks);
  hooks.write_b_address();
  if (b_is_in_panels) hooks.write_panel_load(panels.columns);
  if (!b_is_k_major && !b_is_in_panels)
    hooks.write_load_b({.across = kK, .along = kColumn, .extent = n, .grain = panels.columns});
  if (b_is_k_major && !b_in_place)
    hooks.write_load_b({.across = kColumn,
                        .along = kK,
                        .extent = stored_k,
                        .type = decodes_b ? "Stored" : "Packed",
                        .grain = kTileGrain / format.codes_per_element()});
  hooks.write_gemm_epilogue();

  // An upper bound on `TiledGemm::Scratch`: C, a panel, lines of A and B, and the rest.
  const int64_t scratch_words =
      std::ssize(hooks.ops) * tile_m * tile_n + tile_words * panels.columns +
      ((a_in_place ? 1 : blocks_of_a * tile_m) + lanes) * (tile_words + 16) + tile_m + 32;
  Generated generated = hooks.finish("TiledGemm", "cpu/tiled_gemm.h", scratch_words * acc_bytes);
  generated.blocks = column_tasks() * (hooks.is_grouped() ? 1 : ceil_div(m, per_task));
  generated.tile = text("{}x{}x{} in {}{}{}", tile_m, tile_n, tile_k, packed,
                        panels.uses_tiles ? ", AMX" : "", hooks.is_grouped() ? ", grouped" : "");
  return generated;
}

}  // namespace flyback::codegen::cpu

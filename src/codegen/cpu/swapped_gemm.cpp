// Instantiates `kernels/cpu/swapped_gemm.h`.
#include "base/util.h"
#include "codegen/cpu/hooks.h"

namespace flyback::codegen::cpu {

std::optional<Generated> generate_swapped_gemm(const Job& job) {
  // With more rows, packing B costs the tiled GEMM no more than transposing C costs this one.
  constexpr int64_t kSide = 32, kMostRows = 128;
  constexpr int64_t kMostPackedBytes = 1280 << 10;  // They must stay in L2.
  const std::vector<Scalar> gemms = heavy_scalars(job.module, job.kernel.parts[0]);
  const Scalar a = gemms[0]->operands[0];
  const Expr m = job.kernel.rows, n = job.kernel.parts[0].columns, k = gemms[0]->k();
  const select::CpuPanels panels(n, a->dtype, job.target);
  if (!panels.uses_tiles || !k.is_constant() || k == 0 || !divides(panels.per_step, k) ||
      !divides(kSide, n))
    return std::nullopt;
  const auto has_plain_b = [&](Scalar gemm) {
    const Scalar b = gemm->operands[1];
    return !gemm->gemm().b_format.is_quantized() && b->dtype == panels.packed &&
           is_contiguous(job.module, b, Expr::index(loops::kK, k)) &&
           has_constant_pitch(b, Expr::index(loops::kColumn, n));
  };
  const bool is_grouped = gemms[0]->gemm_operands().group_ends != nullptr;
  // A group may have twice the usual rows.
  const int64_t rows = is_grouped ? ceil_div(2 * m.hint(), gemms[0]->groups().hint()) : m.hint(),
                tile_m = round_up(std::max<int64_t>(rows, 1), kSide),
                line_bytes = k->value * bytes_of(panels.packed);
  if (!std::ranges::all_of(gemms, has_plain_b) || rows > kMostRows || n.hint() < rows ||
      (!is_grouped && m->high > kMostRows) || tile_m * line_bytes > kMostPackedBytes)
    return std::nullopt;

  Hooks hooks(job, panels.packed, gemms[0]->dtype, true);
  hooks.constants({{"kK", k->value},
                   {"kGemms", std::ssize(gemms)},
                   {"kTileM", tile_m},
                   {"kTileN", kTileGrain}});
  hooks.flags({{"kBInPlace", true}});
  hooks.write_load(
      {.name = "a", .across = loops::kRow, .along = loops::kK, .extent = k, .is_whole = true}, a);
  hooks.write_b_address();
  hooks.write_gemm_epilogue();

  // An upper bound on `SwappedGemm::Scratch`: panels and lines of A, and C twice.
  const int64_t scratch_bytes =
      (tile_m + kSide) * (line_bytes + 64 + 4 * kTileGrain * std::ssize(gemms));
  Generated generated = hooks.finish("SwappedGemm", "cpu/swapped_gemm.h", scratch_bytes);
  generated.blocks =
      hooks.batches() * ceil_div(n, kTileGrain) * (is_grouped ? 1 : ceil_div(m, tile_m));
  generated.tile = text("{}x{} in {}, AMX, swapped{}", tile_m, kTileGrain, panels.packed,
                        is_grouped ? ", grouped" : "");
  return generated;
}

}  // namespace flyback::codegen::cpu

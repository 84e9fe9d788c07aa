// Instantiates `kernels/cpu/skinny_gemm.h`.
#include <bit>

#include "base/util.h"
#include "codegen/cpu/hooks.h"

namespace flyback::codegen::cpu {
namespace {

using Codes = graph::OperandFormat::Codes;
using loops::kColumn;
using loops::kK;
using loops::kKey;

/// A task streams about this many bytes of B.
constexpr int64_t kBytesPerTask = 256 << 10, kMaxColumnsPerTask = 1024;
constexpr int64_t kMaxRegisterTileSide = 4;

void write_quant_params(Hooks& hooks, int64_t k, int64_t group_size) {
  Printer& out = hooks.out;
  out.line("template <int Bias>");
  out.open(
      "static FLY_INLINE void quant_params(Params p, int gemm, Index batch, Index column, f32* "
      "scales, "
      "f32* shifts)");
  for (size_t i = 0; i < hooks.ops.size(); ++i) {
    const Scalar gemm = hooks.ops[i];
    const graph::OperandFormat& format = gemm->gemm().b_format;
    loops::Substitution per_group(out.pool(), kKey,
                                  Expr::index(kKey, k / group_size) * group_size / format.block.k);
    out.open("if (gemm == {})", i);
    const auto roots =
        mapped(quant_params(out.pool(), gemm), [&](Scalar param) { return per_group(param); });
    out.hoist(roots, {kKey});
    out.line("FLY_LANES");
    out.open("for (Index key = 0; key < {}; ++key)", k / group_size);
    const auto params = mapped(roots, [&](Scalar param) { return out.value(param); });
    const std::string &zero_point = params[0], &scale = params[1], &offset = params[2];
    // weight = (code - zero_point) * scale + offset, and field = code - base + Bias.
    out.line("scales[key] = {};", scale);
    out.line("shifts[key] = ({} - Bias - {}) * {} + {};", format.base, zero_point, scale, offset);
    out.close();
    out.close();
  }
  out.close();
}

}  // namespace

Generated generate_skinny_gemm(const Job& job) {
  const Cpu& cpu = job.target.cpu();
  Cpu::Features without_tiles = cpu.has;
  without_tiles.tiles = false;
  const Scalar gemm = first_heavy(job.module, job.kernel);
  const graph::OperandFormat& format = gemm->gemm().b_format;
  const DType packed = format.is_quantized() && format.codes != Codes::Int4
                           ? DType::F32
                           : select::cpu_packed_type(gemm->operands[0]->dtype, without_tiles);
  Hooks hooks(job, packed, gemm->dtype);

  const int64_t k = gemm->k()->value, max_m = gemm_problem(job.module, job.kernel).most_m;
  const int64_t elements = schedule::stored_k(gemm)->value;
  const DType given = gemm->operands[1]->dtype;
  const bool has_fields =
      format.is_quantized() || given == packed || given == DType::BF16 || given == DType::I8;
  const bool in_place =
      has_fields && std::ranges::all_of(hooks.ops, [&](Scalar each) {
        return is_contiguous(job.module, each->operands[1], Expr::index(kK, elements));
      });
  const DType stored = in_place || format.is_quantized() ? given : packed;
  const int64_t bits = format.codes_per_element() > 1 ? 4 : 8 * bytes_of(stored);
  const int64_t step = cpu.vector_bytes * 8 / bits, line_bytes = k * bits / 8;
  int64_t group_size = 0;
  if (format.is_quantized()) {
    group_size = format.block.k;
    if (group_size % step != 0) group_size = std::gcd(group_size, step);
  }

  // Each accumulator of a quantized GEMM has a scaled total beside it.
  const int64_t accumulators = format.is_quantized() ? cpu.registers / 4 : cpu.registers * 9 / 16;
  const int64_t tile_n =
      std::min(round_up(ceil_div(kBytesPerTask, line_bytes), kTileGrain), kMaxColumnsPerTask);

  hooks.write_fields(stored);
  hooks.constants({{"kK", k}, {"kGroupSize", group_size}, {"kAccumulators", accumulators}});
  hooks.constants({{"kTileM", max_m}, {"kTileN", tile_n}, {"kGemms", std::ssize(hooks.ops)}});
  hooks.flags(
      {{"kBInPlace", in_place}, {"kRowsVary", hooks.is_grouped() || job.kernel.rows != max_m}});
  hooks.write_load({.name = "a", .across = loops::kRow, .along = kK, .extent = k},
                   gemm->operands[0]);
  hooks.write_b_address();
  if (!in_place)
    hooks.write_load_b({.across = kColumn, .along = kK, .extent = elements, .type = "Stored"});
  if (group_size > 0) write_quant_params(hooks, k, group_size);
  hooks.write_gemm_epilogue();

  // An upper bound on `SkinnyGemm::Scratch`: lines of A and B, quantization parameters, and C.
  const int64_t padded_m = round_up(max_m, kMaxRegisterTileSide);
  const int64_t group_bytes = round_up((group_size > 0 ? k / group_size : 1) * 4, 64);
  const int64_t scratch_bytes =
      (padded_m + 1 + kMaxRegisterTileSide) * (round_up(k, step) * bytes_of(packed) + 128) +
      (padded_m + 2 * tile_n) * group_bytes + 64 +
      std::ssize(hooks.ops) * padded_m * tile_n * bytes_of(gemm->dtype);
  Generated generated = hooks.finish("SkinnyGemm", "cpu/skinny_gemm.h", scratch_bytes);
  generated.blocks = hooks.batches() * ceil_div(job.kernel.parts[0].columns, tile_n);
  generated.tile = text("skinny N={}, {}-bit weights in {}{}", tile_n, bits, packed,
                        hooks.is_grouped() ? ", grouped" : "");
  return generated;
}

}  // namespace flyback::codegen::cpu

// Instantiates `kernels/cpu/skinny_gemm.h`.
#include <bit>

#include "base/util.h"
#include "codegen/cpu/hooks.h"

namespace flyback::codegen::cpu {
namespace {

using graph::Packing;
using loops::kColumn;
using loops::kDepth;
using loops::kKey;

/// Beyond these, plain weights are better packed into panels.
constexpr int64_t kMostRows = 8, kMostDepth = 1 << 16;
constexpr int64_t kBytesPerTask = 256 << 10, kMostTileColumns = 1024;

Packing packing_of(Scalar product) { return std::get<graph::Contraction>(product->what).packing; }

/// The most runs of codes that share their zero, scale and offset.
int64_t runs_per_group(const std::vector<Scalar>& products, int64_t runs) {
  if (runs == 1) return 1;
  std::vector<Scalar> roots;
  for (const Scalar product : products)
    roots.insert(roots.end(), product->operands.begin() + 2, product->operands.end());
  const std::vector<Scalar> scalars = loops::in_order(roots);
  for (int64_t length = runs; length > 1; --length) {
    if (runs % length != 0) continue;
    const Runs groups(Expr::index(kKey, runs), length);
    const auto is_uniform = [&](Scalar scalar) {
      return groups.is_uniform(scalar->index) && groups.is_uniform(scalar->guard);
    };
    if (std::ranges::all_of(scalars, is_uniform)) return length;
  }
  return 1;
}

void emit_parameters(Hooks& hooks, int64_t depth, int64_t group) {
  Printer& out = hooks.out;
  out.line("template <int Bias>");
  out.open(
      "static FLY_INLINE void parameters(Params p, int product, Index column, f32* scales, "
      "f32* shifts)");
  for (size_t i = 0; i < hooks.heavy.size(); ++i) {
    const Scalar product = hooks.heavy[i];
    loops::Substitution per_group(out.pool(), kKey,
                                  Expr::index(kKey, depth / group) * (group / graph::kCodeRun));
    out.open("if (product == {})", i);
    out.line("FLY_LANES");
    out.open("for (Index key = 0; key < {}; ++key)", depth / group);
    const auto numbers = mapped(std::span(product->operands).subspan(2),
                                [&](Scalar number) { return out.value(per_group(number)); });
    out.line("scales[key] = {};", numbers[1]);
    out.line("shifts[key] = ({} - Bias - {}) * {} + {};",
             std::get<graph::Contraction>(product->what).base, numbers[0], numbers[1], numbers[2]);
    out.close();
    out.close();
  }
  out.close();
}

}  // namespace

bool streams_weights(const Job& job) {
  const Scalar product = heavy_scalars(job.module, job.kernel.parts[0])[0];
  if (packing_of(product) != Packing::None) return true;
  const Expr depth = product->index;
  const Scalar load = main_load(job.module, product->operands[1]);
  return job.kernel.batches == 1 && job.kernel.rows->high <= kMostRows && depth.is_constant() &&
         depth->value >= kTileGrain && depth->value <= kMostDepth && load != nullptr &&
         slope(load->index, Expr::index(kDepth, depth)) <= 1;
}

Generated generate_skinny(const Job& job) {
  const CpuLevel level = job.target.level;
  const Scalar product = heavy_scalars(job.module, job.kernel.parts[0])[0];
  const Packing packing = packing_of(product);
  const DType packed =
      packing == Packing::Bytes ? DType::F32 : packed_type(product->operands[0]->dtype, level);
  Hooks hooks(job, packed, product->dtype);

  const int64_t depth = product->index->value, rows = job.kernel.rows->high;
  const int64_t elements = schedule::stored_depth(product)->value;
  const DType given = product->operands[1]->dtype;
  const bool has_fields =
      packing != Packing::None || given == packed || given == DType::BF16 || given == DType::I8;
  const bool in_place =
      has_fields && std::ranges::all_of(hooks.heavy, [&](Scalar each) {
        return is_contiguous(job.module, each->operands[1], Expr::index(kDepth, elements));
      });
  const DType stored = in_place || packing != Packing::None ? given : packed;
  const int64_t bits = packing == Packing::Nibbles ? 4 : 8 * bytes_of(stored);
  const int64_t step = vector_bytes(level) * 8 / bits, line_bytes = depth * bits / 8;
  int64_t group = 0;
  if (packing != Packing::None) {
    group = graph::kCodeRun * runs_per_group(hooks.heavy, depth / graph::kCodeRun);
    if (group % step != 0) group = std::gcd(group, step);
  }

  const int64_t block_rows = ceil_div(rows, ceil_div(rows, 4));
  const int64_t block_columns =
      std::min<int64_t>((level >= CpuLevel::Avx512 ? 8 : 4) / block_rows, 4);
  const int64_t columns_at_once = std::bit_floor<uint64_t>(block_columns);
  const int64_t tile_columns =
      std::min(round_up(ceil_div(kBytesPerTask, line_bytes), kTileGrain), kMostTileColumns);

  hooks.out.line("using Stored = {};", stored_type(stored));
  hooks.constants({{"kDepth", depth}, {"kBits", bits}, {"kGroup", group}, {"kMostRows", rows}});
  hooks.constants({{"kBlockRows", block_rows},
                   {"kBlockColumns", columns_at_once},
                   {"kTileColumns", tile_columns},
                   {"kProducts", std::ssize(hooks.heavy)}});
  hooks.flags({{"kRightInPlace", in_place}});
  hooks.line({"left", loops::kRow, kDepth, depth}, product->operands[0]);
  hooks.right_address();
  if (!in_place) hooks.right_line({"", kColumn, kDepth, elements, 1, "Stored"});
  if (group > 0) emit_parameters(hooks, depth, group);
  hooks.epilogue_of_sums();

  const int64_t held_rows = round_up(rows, block_rows);
  const int64_t group_bytes = round_up((group > 0 ? depth / group : 1) * 4, 64);
  const int64_t scratch_bytes =
      (held_rows + 1 + columns_at_once) * (round_up(depth, step) * bytes_of(packed) + 128) +
      (held_rows + 2 * tile_columns) * group_bytes +
      std::ssize(hooks.heavy) * held_rows * tile_columns * bytes_of(product->dtype);
  Generated generated = hooks.finish("Skinny", "cpu/skinny_gemm.h", scratch_bytes);
  generated.blocks = ceil_div(job.kernel.parts[0].columns, tile_columns);
  generated.tile = text("skinny {} columns, {}-bit weights in {}", tile_columns, bits, packed);
  return generated;
}

}  // namespace flyback::codegen::cpu

// Instantiates `kernels/cpu/tiled_gemm.h`.
#include "base/util.h"
#include "codegen/cpu/hooks.h"

namespace flyback::codegen::cpu {
namespace {

using loops::kColumn;
using loops::kK;
using loops::kRow;

constexpr int64_t kMaxTileM = 288, kMaxTileN = 256;
/// A thread keeps this much of packed A from one task to the next.
constexpr int64_t kMaxPackedABytes = 4 << 20;

/// Whether each row starts a fixed distance after the last.
bool has_constant_pitch(Scalar load, Expr row) {
  if (row.is_constant()) return true;
  const Expr first = replaced(load->index, row, 0);
  return load->index == first + row * (replaced(load->index, row, 1) - first);
}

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

}  // namespace

Generated generate_tiled_gemm(const Job& job) {
  const loops::Module& module = job.module;
  const CpuLevel level = job.target.level;
  const Scalar gemm = heavy_scalars(module, job.kernel.parts[0])[0], a = gemm->operands[0];
  const DType packed = packed_type(a->dtype, level);
  Hooks hooks(job, packed, gemm->dtype);
  const Expr m = job.kernel.rows, n = job.kernel.parts[0].columns, k = gemm->k();
  const Expr along_k = Expr::index(kK, k);
  const int acc_bytes = bytes_of(gemm->dtype), lanes = vector_bytes(level) / acc_bytes,
            per_word = acc_bytes / bytes_of(packed);

  const auto is_in_place = [&](Scalar operand, int multiple) {
    return operand->dtype == packed && is_contiguous(module, operand, along_k) &&
           symbolic::divides(multiple, k);
  };
  const bool a_in_place = is_in_place(a, per_word) && has_constant_pitch(a, Expr::index(kRow, m));
  const bool b_in_place = std::ranges::all_of(
      hooks.ops, [&](Scalar each) { return is_in_place(each->operands[1], per_word * lanes); });
  const bool b_is_k_major = b_in_place || is_k_major(main_load(module, gemm->operands[1]),
                                                     Expr::index(kColumn, n), along_k);

  // The register tile takes 24 of the 32 vector registers with AVX-512, and 12 of the 16 with AVX2.
  const int64_t mr = std::clamp<int64_t>(m->high, 1, level == CpuLevel::Portable ? 4 : 6);
  int nr_vectors = level >= CpuLevel::Avx512 ? 4 : 2;
  while (nr_vectors > 1 && n->high <= nr_vectors / 2 * lanes) nr_vectors /= 2;
  // Tall tiles pack B seldom, and wide ones A.
  const int64_t max_tile_m = kMaxTileM * (a_in_place ? 2 : 1);
  const int64_t typical_m =
      std::max<int64_t>(m.is_constant() ? m.hint() : std::min(m->high, kMaxTileM), 1);
  int64_t tile_m = round_up(ceil_div(typical_m, ceil_div(typical_m, max_tile_m)), mr);
  const int64_t tile_k = k_block_length(k, (level >= CpuLevel::Avx512 ? 512 : 256) * per_word),
                tile_words = tile_k / per_word,
                max_blocks_of_a =
                    std::max<int64_t>(kMaxPackedABytes / (tile_m * tile_words * acc_bytes), 1);
  const bool keeps_a = k.hint() <= max_blocks_of_a * tile_k;
  const int64_t blocks_of_a =
      a_in_place || !keeps_a
          ? 1
          : std::clamp<int64_t>(ceil_div(std::min(k->high, kMaxPackedABytes), tile_k), 1,
                                max_blocks_of_a);
  int64_t tile_n = !a_in_place && !keeps_a     ? kMaxTileN
                   : level >= CpuLevel::Avx512 ? kTileGrain
                                               : 2 * kTileGrain;
  const auto tasks = [&] { return job.kernel.batches * ceil_div(m, tile_m) * ceil_div(n, tile_n); };
  while (tile_n > kTileGrain && tasks().hint() < kMinTasks) tile_n /= 2;
  while (tile_m > kTileGrain && tasks().hint() < kMinTasks)
    tile_m = round_up(ceil_div(tile_m, 2), mr);

  hooks.size("k", k);
  hooks.constants({{"kMr", mr},
                   {"kTailMr", m.is_constant() ? m->value % mr : 1},
                   {"kNrVectors", nr_vectors},
                   {"kGemms", std::ssize(hooks.ops)}});
  hooks.constants(
      {{"kTileM", tile_m}, {"kTileN", tile_n}, {"kTileK", tile_k}, {"kBlocksOfA", blocks_of_a}});
  hooks.flags({{"kAInPlace", a_in_place}, {"kBInPlace", b_in_place}, {"kBIsKMajor", b_is_k_major}});
  const Hooks::Line line_of_a{.name = "a", .across = kRow, .along = kK, .extent = k};
  a_in_place ? hooks.write_address(line_of_a, a) : hooks.write_load(line_of_a, a);
  hooks.write_b_address();
  if (!b_is_k_major)
    hooks.write_load_b({.across = kK, .along = kColumn, .extent = n, .grain = nr_vectors * lanes});
  if (b_is_k_major && !b_in_place)
    hooks.write_load_b({.across = kColumn, .along = kK, .extent = k});
  hooks.write_gemm_epilogue();

  // An upper bound on `TiledGemm::Scratch`: C, a panel, lines of A and B, and the rest.
  const int64_t scratch_words =
      std::ssize(hooks.ops) * tile_m * tile_n + tile_words * nr_vectors * lanes +
      ((a_in_place ? 1 : blocks_of_a * tile_m) + lanes) * (tile_words + 16) + tile_m + 32;
  Generated generated = hooks.finish("TiledGemm", "cpu/tiled_gemm.h", scratch_words * acc_bytes);
  generated.blocks = tasks();
  generated.tile = text("{}x{}x{} in {}", tile_m, tile_n, tile_k, packed);
  return generated;
}

}  // namespace flyback::codegen::cpu

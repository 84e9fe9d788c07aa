#include "select/families/cpu.h"

namespace flyback::select {
namespace {

/// Beyond these, plain weights are better packed into panels.
constexpr int64_t kMostPlainRows = 12, kMostRowsBesideAmx = 2, kLeastPlainK = 64,
                  kMostPlainK = 1 << 16;
/// Below this, packing each batch's A costs more than a skinny GEMM saves.
constexpr int64_t kLeastBatchedN = 64;
constexpr int64_t kWidestHead = 256;

}  // namespace

DType cpu_packed_type(DType element, const Cpu::Features& has) {
  if (element == DType::BF16 && (has.bf16_dot || has.tiles)) return element;
  if (is_float(element) || bytes_of(element) > 2) return widened(element);
  if (element == DType::I8 && (has.int8_dot || has.tiles)) return element;
  return has.int16_dot ? DType::I16 : DType::I32;
}

CpuPanels::CpuPanels(Expr n, DType element, const Target& target)
    : packed(cpu_packed_type(element, target.cpu().has)),
      uses_tiles(target.cpu().has.tiles && (packed == DType::BF16 || packed == DType::I8)),
      vector_bytes(uses_tiles ? 64 : target.cpu().vector_bytes),
      per_word(std::max(4 / bytes_of(packed), 1)),
      per_step(per_word * (uses_tiles                                            ? 16
                           : packed == DType::I8 && target.cpu().has.int8_matrix ? 2
                                                                                 : 1)),
      // A register tile of 6 rows takes 24 of 32 vector registers, or 12 of 16.
      vectors(uses_tiles ? 2 : target.cpu().registers / 8) {
  const int64_t lanes = vector_bytes / std::max(bytes_of(packed), 4);
  while (vectors > 1 && n->high <= vectors / 2 * lanes) vectors /= 2;
  columns = vectors * lanes;
}

Shape CpuPanels::shape_of(Expr n, Expr k) const {
  return {ceil_div(n, columns), padded(k) / per_word, columns, per_word};
}

Indices CpuPanels::indices_of(Expr column, Expr along_k) const {
  return {column / columns, along_k / per_word, column % columns, along_k % per_word};
}

Refusal cpu_skinny_refusal(const GemmProblem& problem, const Cpu& cpu) {
  // A group with more rows than usual takes several passes.
  const int64_t rows = problem.groups == 0
                           ? problem.most_m
                           : problem.m.hint() / std::max<int64_t>(problem.groups.hint(), 1);
  if (problem.how.b_format.is_quantized()) {
    if (!is_float(problem.a_dtype)) return "its input is not in floating point";
    return rows > kSkinnyRows ? "it has more than 16 rows" : "";
  }
  if (problem.batches != 1 && problem.n.hint() < kLeastBatchedN)
    return "it is batched, with an N below 64";
  if (rows > kMostPlainRows) return "it has more than 12 rows";
  if (rows > kMostRowsBesideAmx && cpu.has.tiles && problem.a_dtype == DType::BF16)
    return "AMX takes more than 2 rows";
  if (!problem.k.is_constant() || problem.k->value < kLeastPlainK || problem.k->value > kMostPlainK)
    return "its K is not fixed, and from 64 to 65,536";
  return problem.b_path == OperandPath::TransposedCopy ? "its weights are not K-major" : "";
}

Refusal cpu_attention_refusal(const AttentionProblem& problem) {
  if (widened(problem.dtype) != DType::F32) return "it is in float64";
  for (const Expr width : {problem.head_dim, problem.head_dim_v}) {
    if (!width.is_constant() || width->value < 2 || width->value > kWidestHead)
      return "its head width is not fixed, and from 2 to 256";
  }
  return {};
}

}  // namespace flyback::select

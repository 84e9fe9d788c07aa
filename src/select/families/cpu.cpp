#include "select/families/cpu.h"

namespace flyback::select {
namespace {

/// Beyond these, plain weights are better packed into panels.
constexpr int64_t kMostPlainRows = 8, kLeastPlainK = 64, kMostPlainK = 1 << 16;
constexpr int64_t kWidestHead = 256;

}  // namespace

Refusal cpu_skinny_refusal(const GemmProblem& problem) {
  if (problem.how.b_format.is_quantized()) {
    if (!is_float(problem.a_dtype)) return "its input is not in floating point";
    return problem.most_m > kSkinnyRows ? "it has more than 16 rows" : "";
  }
  if (problem.batches != 1) return "it is batched";
  if (problem.most_m > kMostPlainRows) return "it has more than 8 rows";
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

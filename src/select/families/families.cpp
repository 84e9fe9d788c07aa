#include "select/families/families.h"

#include "select/families/attention.h"
#include "select/families/cpu.h"
#include "select/families/skinny_gemm.h"
#include "select/families/streaming_gemm.h"
#include "select/families/tiled_gemm.h"
#include "select/operand_layout.h"

namespace flyback::select {

using namespace graph;

GemmProblem GemmProblem::of(const Contraction& how, const GemmOperands<Value>& operands,
                            Expr few_rows) {
  const Expr m = operands.a.size(1);
  return {.how = how,
          .a_dtype = operands.a.dtype(),
          .batches = operands.a.size(0),
          .m = m,
          .n = operands.b.size(1),
          .k = operands.a.size(2),
          .most_m = m == few_rows ? std::min<int64_t>(m->high, kSkinnyRows) : m->high,
          .has_offsets = static_cast<bool>(operands.offsets),
          .has_a_scales = static_cast<bool>(operands.a_scales),
          .b_is_looked_up = is_looked_up(operands.b),
          .groups = operands.group_ends ? operands.b.size(0) : 0,
          .b_path = stays_transposed(operands.b) ? OperandPath::TransposedCopy : OperandPath::Copy};
}

int64_t GemmProblem::least_block_m() const {
  return how.family == GemmFamily::Skinny ? most_m : kTiledHeights.front();
}

AttentionProblem AttentionProblem::of(const Node& attention) {
  const AttentionOperands<Value> in = attention.as<Attention>()->named(attention.operands);
  return {.dtype = in.q.dtype(),
          .kv_dtype = in.k.dtype(),
          .batches = in.q.size(0) * in.q.size(1),
          .queries = in.q.size(2),
          .keys = in.k.size(2),
          .head_dim = in.q.size(3),
          .head_dim_v = in.v.size(3)};
}

Refusal skinny_refusal(const GemmProblem& problem, const Target& target) {
  if (problem.has_a_scales) return "its input has scales for blocks";
  if (!target.is_cuda()) return cpu_skinny_refusal(problem, target.cpu());
  if (problem.groups != 0) return "its rows are in groups";
  // Its blocks each take an SM, which suits the few large matrices of experts, but not heads.
  if (problem.batches != 1 && !(problem.m == 1 && problem.b_is_looked_up)) return "it is batched";
  return skinny_gemm(problem, target).refusal;
}

Refusal groups_refusal(const GemmProblem& problem, const Target& target) {
  if (target.is_cuda()) return streaming_gemm_refusal(problem, target);
  return problem.n->high < kLeastGemmExtent || problem.k->high < kLeastGemmExtent
             ? "its N or its K is below 4"
             : "";
}

Refusal streaming_refusal(const GemmProblem& problem, const Target& target) {
  return target.is_cuda() ? streaming_gemm_refusal(problem, target) : "it runs on a CPU";
}

Refusal attention_refusal(const AttentionProblem& problem, const Target& target) {
  return target.is_cuda() ? mma_attention_refusal(problem) : cpu_attention_refusal(problem);
}

Refusal prologue_refusal(const GemmProblem& problem, const Target& target) {
  if (!target.is_cuda()) return "on a CPU, a GEMM takes its input from the cache instead";
  if (problem.how.family == GemmFamily::Streaming) return "a streaming GEMM has no prologue";
  if (problem.batches != 1) return "a batched GEMM has no prologue";
  if (!problem.k.is_constant() || problem.k->value % 32 != 0)
    return "a prologue needs a K that is a fixed multiple of 32";
  if (!problem.uses_tensor_cores() || problem.how.tf32)
    return "a prologue can only make half-precision, int8 or float8 operands";
  GemmProblem fused = problem;
  fused.prologue_width = 1;
  const bool fits = problem.how.family == GemmFamily::Skinny
                        ? skinny_gemm(fused, target).refusal.empty()
                        : tiled_gemm_holds_a(fused, target);
  return fits ? "" : "its rows do not fit in shared memory";
}

}  // namespace flyback::select

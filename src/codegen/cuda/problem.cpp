#include "codegen/cuda/problem.h"

#include "codegen/cuda/hooks.h"

namespace flyback::codegen::cuda {

Problem::Problem(const Job& job) : job(job), m(job.kernel.rows) {
  for (const schedule::Part& part : job.kernel.parts) {
    spans.push_back({.part = &part, .ops = heavy_scalars(job.module, part), .begin = n});
    n = spans.back().end();
  }
  op = spans[0].ops[0];
  element = op->operands[0]->dtype;
  k = op->k();
}

bool Problem::columns_share_scales(int64_t columns) const {
  return std::ranges::all_of(spans, [&](const Span& span) {
    const Runs runs(Expr::index(loops::kColumn, span.part->columns), columns);
    return std::ranges::all_of(span.ops, [&](Scalar gemm) {
      const Scalar scales = gemm->gemm_operands().scales;
      return scales != nullptr && scales->kind == loops::Kind::Load && scales->inputs.empty() &&
             scales->guard == 1 && runs.is_uniform(scales->index);
    });
  });
}

OperandPath Problem::path(GemmOperand operand, bool may_be_transposed) const {
  const Scalar value = op->operands[operand];
  if (is_copyable(job.module, value, k_variable(op, operand))) return OperandPath::Copy;
  const Expr across = operand == kA ? Expr::index(loops::kRow, m) : Expr::index(loops::kColumn, n);
  const bool transposes = may_be_transposed && (operand == kA || has_one_gemm()) &&
                          is_half(value->dtype) && is_copyable(job.module, value, across);
  return transposes ? OperandPath::TransposedCopy : OperandPath::Gather;
}

bool Problem::b_is_constant() const {
  const auto is_constant = [&](Scalar scalar) {
    return scalar->kind == loops::Kind::Load ? job.module.is_read_only(scalar->buffer())
                                             : scalar->kind != loops::Kind::Checked;
  };
  return std::ranges::all_of(spans, [&](const Span& span) {
    return std::ranges::all_of(span.ops, [&](Scalar gemm) {
      const size_t of_a = gemm->gemm_operands().a_scales != nullptr ? 1 : 0;  // They come last.
      const std::span of_b(gemm->operands.begin() + kB, gemm->operands.end() - of_a);
      return std::ranges::all_of(loops::in_order(of_b), is_constant);
    });
  });
}

select::GemmProblem Problem::described(bool may_be_transposed) const {
  select::GemmProblem problem = gemm_problem(job.module, job.kernel);
  if (!has_prologue()) problem.a_path = path(kA, may_be_transposed);
  problem.b_path = path(kB, may_be_transposed);
  problem.b_is_constant = b_is_constant();
  problem.b_has_guard = op->operands[kB]->guard != 1;
  problem.prologue_width = has_prologue() ? prologue_width(*this) : 0;
  return problem;
}

Expr k_variable(Scalar gemm, GemmOperand operand) {
  return Expr::index(loops::kK, operand == kB ? schedule::stored_k(gemm) : gemm->k());
}

bool is_copyable(const loops::Module& module, Scalar value, Expr inner) {
  const auto changes = [&](Scalar looked_up) { return (looked_up->indices & inner->indices) != 0; };
  if (value->kind != loops::Kind::Load || inner.is_constant() ||
      std::ranges::any_of(value->inputs, changes) || is_by_value(module, value->buffer()))
    return false;
  const Runs chunks(inner, per_chunk(value));
  return chunks.is_vector(value->index) && chunks.is_uniform(value->guard);
}

}  // namespace flyback::codegen::cuda

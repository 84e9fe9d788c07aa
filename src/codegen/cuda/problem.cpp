#include "codegen/cuda/problem.h"

#include "base/util.h"

namespace flyback::codegen::cuda {

Problem::Problem(const Job& job) : job(job), m(job.kernel.rows) {
  for (const schedule::Part& part : job.kernel.parts) {
    spans.push_back({.part = &part, .ops = heavy_scalars(job.module, part), .begin = n});
    n = spans.back().end();
  }
  op = spans[0].ops[0];
  element = op->operands[0]->dtype;
  k = op->index;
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
      return std::ranges::all_of(loops::in_order(std::span(gemm->operands).subspan(kB)),
                                 is_constant);
    });
  });
}

int64_t Problem::quant_groups() const {
  if (op->operands.size() <= kZeroPoint) return 0;
  std::vector<Scalar> params;
  for (const Span& span : spans) {
    for (const Scalar gemm : span.ops)
      params.insert(params.end(), gemm->operands.begin() + kZeroPoint, gemm->operands.end());
  }
  // The graph gives them for every `kCodeRun` codes. A group is the longest stretch of those over
  // which no load's address changes.
  const std::vector<Scalar> scalars = loops::in_order(params);
  const int64_t count = k->value / graph::kCodeRun;
  for (const int64_t length : {count, int64_t{16}, int64_t{8}, int64_t{4}, int64_t{2}}) {
    const Runs runs(Expr::index(loops::kKey, count), length);
    if (count % length == 0 &&
        std::ranges::all_of(scalars, [&](Scalar s) { return runs.is_uniform(s->index); }))
      return count / length;
  }
  return count;
}

bool Problem::has_wide_scales() const {
  return op->operands.size() > kScale &&
         op->operands[kScale]->dtype != op->operands[kZeroPoint]->dtype;
}

bool Problem::is_always(GemmOperand operand, double number) const {
  if (operand >= op->operands.size()) return true;
  const Scalar value = op->operands[operand];
  return value->kind == loops::Kind::Constant && as_real(value->number()) == number;
}

Expr k_variable(Scalar gemm, GemmOperand operand) {
  return Expr::index(loops::kDepth, operand == kB ? schedule::stored_depth(gemm) : gemm->index);
}

bool is_copyable(const loops::Module& module, Scalar value, Expr inner) {
  if (value->kind != loops::Kind::Load || !value->inputs.empty() || inner.is_constant() ||
      is_by_value(module, value->buffer()))
    return false;
  const Runs chunks(inner, per_chunk(value));
  return chunks.is_vector(value->index) && chunks.is_uniform(value->guard);
}

}  // namespace flyback::codegen::cuda

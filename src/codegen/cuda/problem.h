// What the emitters need to know of a GEMM or attention kernel.
//
// A template sees one GEMM with one N. A kernel's parts (Q, K and V, say) lie side by side in that
// N, and the two GEMMs of one part (gate and up) alternate column by column.
#pragma once

#include "codegen/cuda/cuda.h"

namespace flyback::codegen::cuda {

using select::OperandPath;

/// The positions of a GEMM's first operands.
enum GemmOperand : uint8_t { kA, kB };

struct Problem {
  explicit Problem(const Job& job);

  const graph::Contraction& gemm() const { return op->gemm(); }
  bool has_prologue() const { return !job.kernel.prologue.empty(); }
  bool has_one_gemm() const { return spans.size() == 1 && spans[0].ops.size() == 1; }
  bool has_a_scales() const { return op->gemm_operands().a_scales != nullptr; }
  /// Whether in each of its GEMMs, each aligned run of so many columns has the same scales.
  bool columns_share_scales(int64_t columns) const;

  OperandPath path(GemmOperand operand, bool may_be_transposed) const;
  /// Whether B, and every operand after it, reads only memory that the program never writes.
  bool b_is_constant() const;
  /// The GEMM as a family sees it, but for what fits TMA.
  select::GemmProblem described(bool may_be_transposed) const;

  /// One part's range of N.
  struct Span {
    const schedule::Part* part;
    std::vector<Scalar> ops;  ///< Its GEMMs, or its attention.
    Expr begin;

    Expr end() const { return begin + part->columns * std::ssize(ops); }
  };

  Job job;
  std::vector<Span> spans;
  Scalar op;      ///< The first GEMM, whose A they all share, or the attention.
  DType element;  ///< Of A or Q.
  Expr m, n, k;   ///< In attention: the queries, V's head dimension, and Q's.
};

/// The variable along an operand's K, as it is stored: eight int4 codes are one element.
Expr k_variable(Scalar gemm, GemmOperand operand);

/// The elements of `value`'s type in a chunk of 16 bytes.
inline int64_t per_chunk(Scalar value) { return kVectorBytes / bytes_of(value->dtype); }

/// Whether `value` is a load whose chunks along `inner` are contiguous and aligned. Its address may
/// hold indices that are looked up, if they do not change along `inner`.
bool is_copyable(const loops::Module& module, Scalar value, Expr inner);

}  // namespace flyback::codegen::cuda

// What the kernels of `kernels/cpu/` support. The tiled GEMM takes all that the skinny one does
// not.
#pragma once

#include "select/families/families.h"

namespace flyback::select {

/// What operands are converted to: the narrowest type for which the CPU has an exact dot product.
DType cpu_packed_type(DType element, const Cpu::Features& has);

/// How the tiled GEMM packs B. A panel has one "word" of each of its columns, then the next word of
/// each, and so on. A word is the neighbours along K that one lane of the dot product takes.
struct CpuPanels {
  CpuPanels(Expr n, DType element, const Target& target);

  /// [panels, words, columns, the elements of a word]
  Shape shape_of(Expr n, Expr k) const;
  Indices indices_of(Expr column, Expr along_k) const;
  Expr padded(Expr k) const { return ceil_div(k, per_step) * per_step; }

  DType packed;
  bool uses_tiles;
  int64_t vector_bytes, per_word;
  int64_t per_step;  ///< The elements of K that one instruction takes.
  int64_t vectors, columns;
};

Refusal cpu_skinny_refusal(const GemmProblem& problem, const Cpu& cpu);
Refusal cpu_attention_refusal(const AttentionProblem& problem);

}  // namespace flyback::select

// What the emitters of the two attention kernels share.
#pragma once

#include "codegen/cuda/hooks.h"

namespace flyback::codegen::cuda {

/// The positions of attention's operands.
enum AttentionOperand : uint8_t { kQ, kK, kV, kBias };

struct AttentionProblem : Problem {
  using Problem::Problem;

  const graph::Attention& attention() const { return std::get<graph::Attention>(op->what); }
  Expr queries() const { return m; }
  Expr keys() const { return op->guard; }
  int64_t head_dim() const { return k->value; }
  int64_t head_dim_v() const { return n->value; }
  /// Null if there is none.
  Scalar bias() const { return op->operands.size() > kBias ? op->operands[kBias] : nullptr; }
  bool has_bias_per_score() const { return bias() != nullptr && bias()->uses(loops::kRow); }

  // The variables that pick a line of Q, K or V, and that run along it.
  static int line_of(AttentionOperand operand) { return operand == kQ ? loops::kRow : loops::kKey; }
  Expr inner_of(AttentionOperand operand) const {
    return operand == kV ? Expr::index(loops::kColumn, n) : Expr::index(loops::kDepth, k);
  }

  /// Writes the head dimensions, the number of keys, the scale, the mask and the bias.
  void write_scores(Hooks& hooks) const;
};

inline constexpr std::array<std::pair<AttentionOperand, std::string_view>, 3> kAttentionOperands = {
    {{kQ, "Q"}, {kK, "K"}, {kV, "V"}}};

}  // namespace flyback::codegen::cuda

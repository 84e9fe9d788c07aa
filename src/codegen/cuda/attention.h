// What the emitters of the two attention kernels share.
#pragma once

#include "codegen/cuda/hooks.h"

namespace flyback::codegen::cuda {

/// The positions of attention's first operands.
enum AttentionOperand : uint8_t { kQuery, kKey, kValue };

struct AttentionProblem : Problem {
  explicit AttentionProblem(const Job& job);

  // The variables that pick a line of Q, K or V, and that run along it.
  static int line_of(AttentionOperand operand) {
    return operand == kQuery ? loops::kRow : loops::kKey;
  }
  Expr inner_of(AttentionOperand operand) const {
    return operand == kValue ? Expr::index(loops::kColumn, n) : Expr::index(loops::kK, k);
  }

  /// Writes the head dimensions, the keys and their ranges, the scale, the `score_mod` and the
  /// bias. The last two get the load `score_input`, if there is one, from the kernel.
  void write_scores(Hooks& hooks, int64_t tile_n, Scalar score_input = nullptr) const;
  /// Whether memory says where the keys are. Neither the tuner nor a kernel before its PDL wait
  /// knows that.
  bool looks_up_keys() const;
  /// Tells the tuner whether it can time them.
  std::vector<Candidate> marked(std::vector<Candidate> candidates) const;

  graph::AttentionOperands<Scalar> in;
  select::AttentionProblem described;  ///< But for what fits TMA.
};

inline constexpr std::array<std::pair<AttentionOperand, std::string_view>, 3> kAttentionOperands = {
    {{kQuery, "Q"}, {kKey, "K"}, {kValue, "V"}}};

}  // namespace flyback::codegen::cuda

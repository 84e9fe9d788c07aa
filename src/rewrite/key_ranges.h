// Turns an attention's masks into a range of keys for each query.
#pragma once

#include "graph/graph.h"

namespace flyback::rewrite {

/// What hides keys from queries. Its values broadcast to [batch, heads, queries, keys].
struct Masks {
  std::vector<graph::Value> conditions = {};  ///< Where one is false, the score is -inf.
  /// Where all hold, this is added. It is likely 0 or below `kMaskingBias`, but may be anything.
  graph::Value additive = {};

  /// All of it as one bias, which is null if there is no mask.
  graph::Value as_bias() const;
};

/// Narrows the operands' key ranges, by the masks' formulas where they have any, and else by their
/// values. What remains of the masks becomes the bias.
void find_key_ranges(Masks masks, graph::AttentionOperands<graph::Value>& operands);

}  // namespace flyback::rewrite

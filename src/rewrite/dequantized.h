// Recognises a tensor that is made of integer codes, however its steps are spelled.
#pragma once

#include "rewrite/passes.h"

namespace flyback::rewrite {

/// `(codes - zero_points) * scales + offsets`. The last three have an element for each block, and
/// are absent where they would change nothing.
struct Dequantized {
  graph::Value codes, zero_points, scales, offsets;
  graph::OperandFormat::Block block = {};
};

/// A block's extent along K is a multiple of this.
inline constexpr int kLeastBlockK = 32;

/// Of a static [batch, N, K], in the largest blocks that its spelling allows. The weight's dtype
/// holds all but the codes exactly. Only scales without offsets may need float32.
std::optional<Dequantized> dequantized_in_blocks(graph::Value weight, const Context& context);
/// The codes are int8. Each row has one float32 scale, maybe a zero point, and no offset.
std::optional<Dequantized> dequantized_in_rows(graph::Value rows, const Context& context);

/// Looks back through at most `budget` steps.
ValueRange range_of(graph::Value value, const Context& context, int budget = 12);

}  // namespace flyback::rewrite

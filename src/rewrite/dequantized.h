// Recognises a tensor that is made of integer codes, however its steps are spelled.
#pragma once

#include "rewrite/passes.h"

namespace flyback::rewrite {

/// `(codes - zero_points) * scales + offsets`. The last three have an element for each block, and
/// are absent where they would change nothing.
struct Dequantized {
  graph::Value codes, zero_points, scales, offsets;
  graph::OperandFormat::Block block = {};
  graph::Value table = {};  ///< If given, its 16 entries stand for the codes.
};

/// A block's extent along K is a multiple of this.
inline constexpr int kLeastBlockK = 16;
inline constexpr int kFloat8Block = 128;
/// With a longer K, a sum of int8 products could pass int32.
inline constexpr int64_t kLongestInt8K = (1 << 17) - 1;

/// Of a static [batch, N, K], in the largest blocks that its spelling allows. The weight's dtype
/// holds zero points and offsets exactly. Only scales without offsets may need float32. The codes
/// are integers or e4m3.
std::optional<Dequantized> dequantized_in_blocks(graph::Value weight, const Context& context);
/// The `codes` are int8 or e4m3. Each row has one float32 scale and no offset, and in int8 maybe a
/// zero point.
std::optional<Dequantized> dequantized_in_rows(graph::Value rows, const Context& context,
                                               DType codes = DType::I8);
/// The same in e4m3, with a scale for each `kFloat8Block` of a row.
std::optional<Dequantized> dequantized_in_float8_blocks(graph::Value rows, const Context& context);

/// Looks back through at most `budget` steps.
ValueRange range_of(graph::Value value, const Context& context, int budget = 12);

/// One elementwise step, seen through any view that was taken of its result.
struct Step {
  Op op;
  std::vector<graph::Value> operands;
};
std::optional<Step> last_step(graph::Value value);
/// The value's last step, on what `change` makes of its operands. None if any of those is none.
graph::Value redone(graph::Value value, const std::function<graph::Value(graph::Value)>& change);

}  // namespace flyback::rewrite

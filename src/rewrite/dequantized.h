// Recognises a tensor that is made of integer codes, however its steps are spelled.
#pragma once

#include "rewrite/passes.h"

namespace flyback::rewrite {

/// `(codes - zero) * scale + offset`.
struct Dequantized {
  graph::Value codes, zero, scale, offset;
};

/// All but the codes have one element for each run of `kCodeRun`, and the weight's dtype holds them
/// exactly. Only a scale without an offset may need float32.
std::optional<Dequantized> dequantized_in_runs(graph::Value weight, const Context& context);
/// The codes are int8. Each row has one float32 scale, maybe a zero, and no offset.
std::optional<Dequantized> dequantized_in_rows(graph::Value rows, const Context& context);

/// What an element is at the start of each run, if it stays that throughout the run.
graph::Value per_run(graph::Value value, int length);

/// Looks back through at most `budget` steps.
ValueRange range_of(graph::Value value, const Context& context, int budget = 12);

}  // namespace flyback::rewrite

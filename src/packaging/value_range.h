#pragma once

#include "base/file.h"
#include "rewrite/passes.h"

namespace flyback::packaging {

/// Of all the elements in host memory.
rewrite::ValueRange value_range(const Bytes& elements, const TensorSpec& spec);
/// As wide as it can be without costing a faster kernel, so that other weights are likely to fit.
rewrite::ValueRange loosened(const rewrite::ValueRange& range);
bool is_within(const rewrite::ValueRange& found, const rewrite::ValueRange& assumed);

}  // namespace flyback::packaging

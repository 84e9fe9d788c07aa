// Finds the true elements of a mask, for the operators whose sizes depend on data.
#pragma once

#include "import/call.h"

namespace flyback::import {

/// The flat positions of a mask's true elements. There are `count` of them, else the host asks.
/// If there are fewer, the rest are `filler`.
Value true_positions(const Call& c, Value mask, std::optional<Expr> count = {}, Value filler = {});
/// One index tensor for each axis of `shape`.
std::vector<Value> coordinates(Value flat, const Shape& shape);

}  // namespace flyback::import

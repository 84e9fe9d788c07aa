// The functions that formulas can call beyond integer algebra. The simplifier knows only their
// bounds. Those named `float_...` take and give a float64 as the integer with its bits.
#pragma once

#include <string_view>

#include "symbolic/terms.h"

namespace flyback::symbolic {

bool has_call(std::string_view name, size_t operands);
Expr call(std::string_view name, std::vector<Expr> operands);
/// A function of one operand ignores `b`.
int64_t evaluate_call(std::string_view name, int64_t a, int64_t b);
Interval interval_of_call(const Node& node);

}  // namespace flyback::symbolic

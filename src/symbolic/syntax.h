// Expressions as text.
#pragma once

#include <string_view>

#include "symbolic/expr.h"

namespace flyback::symbolic {

/// Reads Python's integer syntax, SymPy's `srepr`, and what `Expr::str` writes.
/// `size_named` supplies the sizes.
Expr parse(std::string_view source, const std::function<Expr(const std::string&)>& size_named);

/// Lays out the sums and products of `expr` in infix, and lets `atom` spell all else. Terms come
/// in the order of their text, so that equal structures read alike.
std::string print_infix(Expr expr, const std::function<std::string(Expr)>& atom);

}  // namespace flyback::symbolic

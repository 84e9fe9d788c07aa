// A size formula, as both `.pt2` and `.fly` files hold them. What is printed must read back.
#include <cstdlib>

#include "fuzz.h"
#include "symbolic/syntax.h"

void flyback::fuzz(const Bytes& input) {
  const auto size_named = [](const std::string& name) {
    return name.starts_with('s')
               ? Expr::size(name, 1, 4096, 7)
               : Expr::size(name, -symbolic::kUnbounded, symbolic::kUnbounded, -3);
  };
  const Expr formula = symbolic::parse(input.view, size_named);
  if (symbolic::parse(formula.str(), size_named).hint() != formula.hint()) std::abort();
}

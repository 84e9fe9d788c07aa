#include "symbolic/signature.h"

#include "base/util.h"

namespace flyback {

std::vector<Expr> Signature::sizes() const {
  std::vector<Expr> found;
  for (const Parameter& parameter : parameters) {
    for (const Shape& formulas :
         {parameter.spec.shape, parameter.spec.strides, {parameter.value}}) {
      for (const Expr formula : formulas) {
        for (const Expr size : sizes_in(formula)) push_unique(found, size);
      }
    }
  }
  return found;
}

}  // namespace flyback

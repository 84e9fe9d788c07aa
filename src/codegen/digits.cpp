#include "codegen/digits.h"

#include "base/util.h"

namespace flyback::codegen {

Shape periods_of(const Job& job, Expr variable) {
  using symbolic::Kind;
  if (variable.is_constant()) return {1};
  const Expr extent = variable->operands[0];
  Shape found;
  const auto note = [&](Expr part) {
    if ((part->kind != Kind::Div && part->kind != Kind::Mod) || part->operands[1]->indices != 0)
      return;
    const Expr dividend = part->operands[0];
    if (dividend == variable) push_unique(found, part->operands[1]);
    if (dividend->kind == Kind::Div && dividend->operands[0] == variable)
      push_unique(found, dividend->operands[1] * part->operands[1]);
  };
  for (const Scalar scalar : loops::in_order(job.module.pool.roots_of(job.kernel.parts[0].stores)))
    walk(scalar->index, note), walk(scalar->guard, note);
  std::ranges::stable_sort(found, {}, &Expr::hint);

  Shape periods;
  for (const Expr period : found) {
    if (period != extent && divides(period, extent) &&
        (periods.empty() || divides(periods.back(), period)))
      periods.push_back(period);
  }
  periods.push_back(extent);
  return periods;
}

Digits::Digits(const Job& job, Expr inner, Expr next)
    : pool(&job.module.pool),
      outer(exact_quotient(job.kernel.rows, next).value()),
      middle(exact_quotient(next, inner).value()),
      inner(inner) {}

std::vector<Store> Digits::placed(const std::vector<Store>& stores, Expr middle_at,
                                  int64_t width) const {
  // In two steps, since the first simplifies most while each digit is known to be in its range.
  const Shape shape = {outer, middle, inner};
  loops::Substitution split(*pool, loops::kRow,
                            offset_of(axes_of(shape), contiguous_strides(shape)));
  const Runs runs(Expr::index(kInner, inner), width);
  loops::Substitution tiled(*pool, {{kMiddle, middle_at}, {kInner, runs.split(runs.whole)}});
  return mapped(stores, [&](const Store& store) { return tiled(split(store)); });
}

void Digits::name_variables(Printer& out) {
  out.name_variable(kOuter, "outer");
  out.name_variable(kMiddle, "middle");
  out.name_variable(kInner, "inner");
}

}  // namespace flyback::codegen

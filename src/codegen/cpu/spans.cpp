#include "codegen/cpu/spans.h"

#include "base/util.h"

namespace flyback::codegen::cpu {
namespace {

using loops::kColumn;

constexpr size_t kMostSpans = 16;

/// What changes its sign where `part` goes from one linear formula to another. Equal operands of a
/// minimum or a maximum may go to either side.
std::vector<Expr> bends_of(Expr part, Expr row_length) {
  using symbolic::Kind;
  const std::vector<Expr>& of = part->operands;
  if (part->kind == Kind::NonNegative) return {of[0]};
  if (part->kind == Kind::Min || part->kind == Kind::Max) return {of[0] - of[1], of[1] - of[0]};
  if (part->kind == Kind::Mod && of[1] == row_length) return {of[0], of[0] - row_length};
  return {};
}

/// The first column past the bend, if that is the same in all rows.
std::optional<Expr> column_past(Expr bend, Expr column) {
  const Expr first = replaced(bend, column, 0), step = replaced(bend, column, 1) - first;
  if (first->indices != 0 || !step.is_constant() || step == 0 || bend != first + step * column)
    return std::nullopt;
  return step->value > 0 ? ceil_div(-first, step) : first / -step + 1;
}

/// A bend's column that lies within the span in every call.
std::optional<Expr> inner_cut(const loops::Pool& pool, const Span& span, Expr row_length) {
  const Expr column = Expr::index(kColumn, span.columns);
  const auto is_length = [](Expr length) { return length != 0 && non_negative(length) == 1; };
  std::optional<Expr> found;
  const auto inspect = [&](Expr part) {
    if (found || !part.uses(column->indices)) return;
    for (const Expr bend : bends_of(part, row_length)) {
      const std::optional<Expr> cut = column_past(bend, column);
      if (!found && cut && is_length(*cut) && is_length(span.columns - *cut)) found = cut;
    }
  };
  for (const Scalar scalar : loops::in_order(pool.roots_of(span.stores)))
    walk(scalar->index, inspect), walk(scalar->guard, inspect);
  return found;
}

Span within(loops::Pool& pool, const Span& span, Expr begin, Expr end) {
  loops::Substitution moved(pool, kColumn, begin + Expr::index(kColumn, end - begin));
  return {mapped(span.stores, [&](const Store& store) { return moved(store); }), end - begin};
}

}  // namespace

std::vector<Span> linear_spans(loops::Pool& pool, const Span& row) {
  std::vector<Span> spans = {row};
  if (!loops::all_of_kind(pool.roots_of(row.stores), loops::Kind::Reduce).empty()) return spans;
  for (auto span = spans.begin(); span != spans.end();) {
    const std::optional<Expr> cut = inner_cut(pool, *span, row.columns);
    if (!cut) {
      ++span;
      continue;
    }
    if (spans.size() == kMostSpans) return {row};
    Span left = within(pool, *span, 0, *cut);
    *span = within(pool, *span, *cut, span->columns);
    span = spans.insert(span, std::move(left));
  }
  return spans;
}

}  // namespace flyback::codegen::cpu

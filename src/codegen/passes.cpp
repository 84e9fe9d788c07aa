#include "codegen/passes.h"

#include "base/util.h"

namespace flyback::codegen {

using loops::Kind;

bool varies_along_row(Scalar scalar) { return scalar->uses(loops::kColumn) || scalar->uses(kLane); }

Passes plan_passes(const loops::Pool& pool, const std::vector<Store>& stores) {
  Passes plan;
  std::unordered_map<Scalar, size_t> ready_after;  // How many passes each scalar needs first.
  for (const Scalar scalar : loops::in_order(pool.roots_of(stores))) {
    size_t level = 0;
    for (const Scalar input : scalar->inputs) level = std::max(level, ready_after[input]);
    if (scalar->kind == Kind::Reduce) {
      plan.passes.resize(std::max(plan.passes.size(), ++level));
      plan.passes[level - 1].reductions.push_back(scalar);
      plan.passes[level - 1].roots.push_back(scalar->operands[0]);
    }
    ready_after[scalar] = level;
  }
  Pass last;
  for (const Store& store : stores) {
    const bool per_column =
        (store.offset + store.guard)
            .uses(symbolic::index_bit(loops::kColumn) | symbolic::index_bit(kLane)) ||
        std::ranges::any_of(pool.roots_of({&store, 1}), varies_along_row);
    (per_column ? last.stores : plan.row_stores).push_back(store);
  }
  last.roots = pool.roots_of(last.stores);
  if (!last.stores.empty()) plan.passes.push_back(last);

  std::unordered_map<Scalar, Pass*> computed_in;
  for (Pass& pass : plan.passes) {
    const auto is_known = [&](Scalar scalar) {
      const auto earlier = computed_in.find(scalar);
      if (earlier == computed_in.end()) return !varies_along_row(scalar);
      // Reading an element again costs no more than reading a copy of it.
      const Scalar source =
          scalar->kind == Kind::Apply && scalar->op() == Op::Cast ? scalar->operands[0] : scalar;
      const bool is_cheap = source->kind == Kind::Load || source->kind == Kind::Formula ||
                            source->kind == Kind::Checked;
      if (!is_cheap) push_unique(earlier->second->carried, scalar);
      return !is_cheap;
    };
    for (const Scalar scalar : loops::in_order(pass.roots, is_known))
      computed_in.try_emplace(scalar, &pass);
  }
  return plan;
}

Accumulator::Accumulator(Scalar reduction) : combiner(reduction->combiner()) {
  const DType dtype = reduction->operands[0]->dtype;
  type = register_type(dtype);
  start = literal(neutral(combiner, dtype), dtype);
  join = text("[]({0} a, {0} b) {{ return {1}(a, b); }}", type, joining_op(combiner));
  if (!finds_index(combiner)) return;
  join = text("better<{}, {}>", combiner == Combiner::ArgMax, type);
  type = text("Found<{}>", type);
  start = text("{{{}, i64(1) << 62}}", start);
}

std::string Accumulator::update(const std::string& name, const std::string& element,
                                const std::string& position) const {
  if (finds_index(combiner))
    return text("{0} = {1}({0}, {{{2}, {3}}});", name, join, element, position);
  return text("{0} = {1}({0}, {2});", name, joining_op(combiner), element);
}

std::vector<Store> split_into_runs(loops::Pool& pool, const std::vector<Store>& stores,
                                   const Runs& runs) {
  if (runs.whole.is_constant()) return stores;
  loops::Substitution split(pool, runs.whole->value, runs.split(runs.whole));
  return mapped(stores, [&](const Store& store) { return split(store); });
}

}  // namespace flyback::codegen

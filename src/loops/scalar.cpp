#include "loops/scalar.h"

#include <bit>

#include "base/util.h"

namespace flyback::loops {
namespace {

using symbolic::index_bit;

/// The loop variables that a scalar runs over itself.
uint64_t bound_by(Kind kind) {
  if (kind == Kind::Reduce || kind == Kind::Rank)
    return index_bit(kColumn) | index_bit(Runs::kLane);
  if (kind == Kind::Search || kind == Kind::Segment || kind == Kind::Fourier) return index_bit(kK);
  return kind >= Kind::Gemm ? index_bit(kK) | index_bit(kKey) : 0;
}

uint64_t hash_of(const ScalarNode& node) {
  uint64_t hash = hash_combine(hash_combine(static_cast<uint64_t>(node.kind), node.index->hash),
                               node.guard->hash);
  if (node.kind == Kind::Load) hash = hash_combine(hash, node.buffer());
  if (node.kind == Kind::Apply) hash = hash_combine(hash, static_cast<uint64_t>(node.op()));
  if (node.kind == Kind::Constant)
    hash = hash_combine(hash, std::bit_cast<uint64_t>(as_real(node.number())));
  for (const Scalar operand : node.operands) hash = hash_combine(hash, operand->id);
  return hash;
}

}  // namespace

Scalar Pool::make(ScalarNode node) {
  if (node.kind == Kind::Formula && node.index.is_constant())
    return constant(node.index->value, node.dtype);
  if ((node.kind == Kind::Load || node.kind == Kind::Checked) && node.guard == 0)
    return constant(0, node.dtype);
  if (node.kind == Kind::Apply && node.op() == Op::Select &&
      node.operands[0]->kind == Kind::Constant) {
    const Scalar chosen = node.operands[as_real(node.operands[0]->number()) != 0 ? 1 : 2];
    return chosen->dtype == node.dtype ? chosen : apply(Op::Cast, node.dtype, {chosen});
  }
  const uint64_t hash = hash_of(node);
  const Scalar twin = by_hash_.find(hash, [&](const ScalarNode& known) {
    return known.kind == node.kind && known.dtype == node.dtype && known.what == node.what &&
           known.index == node.index && known.guard == node.guard &&
           known.operands == node.operands && known.sizes == node.sizes;
  });
  if (twin != nullptr) return twin;
  node.inputs = node.operands;
  for (const Expr formula : {node.index, node.guard}) {
    for (const Scalar check : checks_in(formula)) push_unique(node.inputs, check);
  }
  node.indices = (node.index->indices | node.guard->indices) & ~index_bit(kFirstChecked);
  for (const Scalar input : node.inputs) node.indices |= input->indices;
  node.indices &= ~bound_by(node.kind);
  if (node.kind == Kind::Gemm && node.groups() != 0) node.indices &= ~index_bit(kBatch);
  // These have a value of their own in each column, even if their operands do not.
  if (node.kind == Kind::Scan || node.kind == Kind::Order || node.kind == Kind::Fourier ||
      node.is_heavy())
    node.indices |= index_bit(kColumn) | index_bit(Runs::kLane);
  if (node.kind == Kind::Score) node.indices |= index_bit(kKey) | index_bit(Runs::kLane);
  node.id = static_cast<int>(nodes_.size());
  by_hash_.add(hash, nodes_.emplace_back(std::move(node)));
  return &nodes_.back();
}

Scalar Pool::constant(Number number, DType dtype) {
  return make({Kind::Constant, dtype, graph::Fill{convert(number, dtype)}});
}

Scalar Pool::formula(Expr formula, DType dtype) {
  return make({Kind::Formula, dtype, {}, formula});
}

Scalar Pool::apply(Op op, DType dtype, std::vector<Scalar> operands) {
  return make({.kind = Kind::Apply, .dtype = dtype, .what = op, .operands = std::move(operands)});
}

Expr Pool::checked(Scalar value, Expr extent, Expr guard, Check check) {
  const Scalar made = make({Kind::Checked, DType::I64, check, 0, guard, {value}, {extent}});
  // An extent of 1 would make it the constant 0, and lose the check.
  return made->kind == Kind::Constant
             ? 0
             : Expr::index(kFirstChecked + made->id, extent->high > 1 ? extent : 2);
}

std::vector<Scalar> Pool::checks_in(Expr formula) const {
  std::vector<Scalar> checks;
  if (!formula.uses(index_bit(kFirstChecked))) return checks;
  walk(formula, [&](Expr part) {
    if (is_checked_index(part)) push_unique(checks, behind(part));
  });
  std::ranges::sort(checks, {}, &ScalarNode::id);
  return checks;
}

std::vector<Scalar> Pool::roots_of(std::span<const Store> stores) const {
  std::vector<Scalar> roots;
  for (const Store& store : stores) {
    roots.push_back(store.value);
    for (const Expr formula : {store.offset, store.guard}) {
      for (const Scalar check : checks_in(formula)) roots.push_back(check);
    }
  }
  return roots;
}

Substitution Substitution::of_axes(Pool& pool, const Indices& axes, Expr guard) {
  std::unordered_map<int64_t, Expr> values;
  for (const int axis : sequence(axes.size())) values[axis] = axes[axis];
  return {pool, std::move(values), guard};
}

Expr Substitution::operator()(Expr formula) {
  if (formula->indices == 0) return formula;
  return substitute(formula, [&](Expr leaf) -> Expr {
    if (leaf->kind != symbolic::Kind::Index) return leaf;
    if (leaf->value >= kFirstChecked) {
      const Scalar check = (*this)(pool_.behind(leaf));
      return check->kind == Kind::Constant
                 ? 0
                 : Expr::index(kFirstChecked + check->id, leaf->operands[0]);
    }
    const auto found = values_.find(leaf->value);
    return found == values_.end() ? leaf : found->second;
  });
}

Scalar Substitution::operator()(Scalar scalar) {
  if (const auto known = done_.find(scalar); known != done_.end()) return known->second;
  const bool reads = scalar->kind == Kind::Load || scalar->kind == Kind::Checked;
  Scalar result = pool_.make(
      {scalar->kind, scalar->dtype, scalar->what, (*this)(scalar->index),
       (*this)(scalar->guard) * (reads ? guard_ : 1),
       mapped(scalar->operands, [&](Scalar operand) { return (*this)(operand); }), scalar->sizes});
  if (on_load && scalar->kind == Kind::Load && result->kind == Kind::Load) result = on_load(result);
  return done_[scalar] = result;
}

Store Substitution::operator()(const Store& store) {
  return {store.buffer, (*this)(store.offset), (*this)(store.guard), (*this)(store.value)};
}

std::vector<Scalar> in_order(std::span<const Scalar> roots,
                             const std::function<bool(Scalar)>& stop) {
  std::vector<Scalar> order;
  HashIndex<ScalarNode> seen;
  const auto visit = [&](const auto& self, Scalar scalar) -> void {
    const uint64_t hash = hash_combine(0, scalar->id);
    if (seen.find(hash, [&](const ScalarNode& known) { return &known == scalar; })) return;
    seen.add(hash, *scalar);
    if (stop && stop(scalar)) return;
    for (const Scalar input : scalar->inputs) self(self, input);
    order.push_back(scalar);
  };
  for (const Scalar root : roots) visit(visit, root);
  return order;
}

std::vector<Scalar> all_of_kind(std::span<const Scalar> roots, Kind kind) {
  std::vector<Scalar> found = in_order(roots);
  std::erase_if(found, [&](Scalar scalar) { return scalar->kind != kind; });
  return found;
}

}  // namespace flyback::loops

#include <utility>

#include "base/error.h"
#include "base/target.h"
#include "base/util.h"
#include "graph/indexing.h"
#include "loops/inlining.h"
#include "loops/order_space.h"

namespace flyback::loops {
namespace {

using graph::Node;
using graph::Value;
using Place = Buffer::Place;

/// Bounds on a reduction that is unrolled, and the least distance between its elements.
constexpr int64_t kMostUnrolledColumns = 8, kMostUnrolledLoads = 32, kMostUnrolledCost = 160,
                  kLeastSliceStride = 16, kMostCoordinates = 3;
/// A smaller reduction needs all of its rows to fill a GPU.
constexpr int64_t kLeastSplitResults = 4096;

/// A value that a loop carries. Its buffer has room for two, which take turns.
struct Carried {
  BufferId buffer;
  TensorSpec spec;
  Expr half;

  Expr offset_in(Expr turn) const {
    return turn % 2 * half + offset_of(axes_of(spec.shape), spec.strides);
  }
};

struct OpenLoop {
  std::vector<Carried> carried;
  std::vector<Nest> body = {};
};

bool uses_lookups(Expr formula) { return formula.uses(~uint64_t{0} << graph::kFirstLookup); }

/// The strides of a load whose address is a weighted sum of the axes, or none.
Shape strides_of(Scalar load, const Shape& shape) {
  if (load->kind != Kind::Load || load->guard != 1 || !load->inputs.empty()) return {};
  const Indices axes = axes_of(shape), origin(shape.size(), 0);
  const Expr offset = at_indices(load->index, origin);
  const Shape strides = mapped(sequence(shape.size()), [&](int axis) {
    Indices next = origin;
    next[axis] = 1;
    return at_indices(load->index, next) - offset;
  });
  return offset + offset_of(axes, strides) == load->index ? strides : Shape();
}

class Lowering {
 public:
  Lowering(const graph::Graph& graph, bool on_gpu)
      : graph_(graph),
        on_gpu_(on_gpu),
        demands_(find_demands(graph)),
        values_(graph.nodes().size()),
        depths_(graph.nodes().size()) {
    module_.signature = graph.signature;
    for (const int index : sequence(graph.signature.parameters.size())) {
      add_buffer(Place::Parameter, index, graph.signature.parameters[index].spec);
    }
  }

  Module run() {
    for (const Node& node : graph_.nodes()) {
      if (demands_[node.id].readers == 0 && !node.has_effect()) continue;
      node_ = &node;
      depth_ = 0;
      for (const Value from : node.operands) depth_ = std::max(depth_, depths_[from.node->id]);
      std::visit([&](const auto& primitive) { lower(primitive); }, node.primitive);
      depths_[node.id] = depth_;
    }
    node_ = nullptr;
    depth_ = 0;
    for (const auto& [index, value] : graph_.outputs) {
      const TensorSpec& spec = graph_.signature.outputs[index];
      write(at(value), spec, add_buffer(Place::Output, index, spec));
    }
    // Every new value is complete before any parameter changes. Most of these copies go later.
    const auto staged = mapped(graph_.writes, [&](const graph::Destination& to) {
      return store(at(to.value), graph_.signature.parameters[to.index].spec);
    });
    for (const int i : sequence(staged.size())) {
      const int parameter = graph_.writes[i].index;
      write(staged[i], graph_.signature.parameters[parameter].spec, parameter);
    }
    return std::move(module_);
  }

 private:
  Pool& pool() { return module_.pool; }
  const Lowered& at(Value value) const { return values_[value.node->id][value.result]; }
  const Lowered& operand(size_t i) const { return at(node_->operands[i]); }
  const graph::Type& type() const { return node_->results[0]; }
  void give(Lowered value) { values_[node_->id].push_back(std::move(value)); }

  BufferId add_buffer(Place place, int index, const TensorSpec& spec) {
    module_.buffers.push_back({place, index, spec.dtype, span_of(spec.shape, spec.strides)});
    return static_cast<BufferId>(module_.buffers.size()) - 1;
  }

  Lowered content_of(BufferId buffer, const TensorSpec& spec) {
    const Scalar load =
        pool().make({Kind::Load, spec.dtype, buffer, offset_of(axes_of(spec.shape), spec.strides)});
    return {.body = load, .buffer = buffer, .strides = spec.strides, .loads = 1};
  }

  /// Equal nodes are one, with the origin of the first. So a constant, or what a twin layer also
  /// asked for, may name a module that has no part in this node.
  bool is_borrowed(Value operand, const Origin& origin) const {
    const OriginRef& own = node_->origin;
    if (!own || own->module == origin.module) return false;
    return at(operand).loads == 0 || (demands_[operand.node->id].readers > 1 &&
                                      own->op == origin.op && own->line == origin.line);
  }

  /// A value with this body that inlines all of the node's operands.
  Lowered combined(Scalar body, int cost = 0) const {
    Lowered value{.body = body, .cost = cost};
    std::vector<Value> seen;
    for (const Value from : node_->operands) {
      if (contains(seen, from)) continue;
      seen.push_back(from);
      value.loads += at(from).loads;
      value.cost += at(from).cost;
      value.holds_accumulator = value.holds_accumulator || at(from).holds_accumulator;
      for (const OriginRef& origin : at(from).origins) {
        if (!is_borrowed(from, *origin)) push_unique(value.origins, origin);
      }
    }
    const bool is_view = std::holds_alternative<graph::Reindex>(node_->primitive) && cost == 0;
    if (node_->origin && !is_view) push_unique(value.origins, node_->origin);
    return value;
  }

  void add_nest(Nest nest, const Lowered& value) {
    if (nest.host.index() == 0 && element_count(nest.shape) == 0) return;
    nest.origins = value.origins;
    nest.condition = node_ != nullptr ? node_->condition : 1;
    (depth_ == 0 ? module_.nests : loops_[depth_ - 1].body).push_back(std::move(nest));
  }

  void write(const Lowered& value, const TensorSpec& spec, BufferId buffer, Expr columns = 1) {
    const Indices axes = axes_of(spec.shape);
    const Expr offset = offset_of(axes, spec.strides);
    const Scalar body = value.body;
    const bool is_copy = body->kind == Kind::Load && body->index == offset && body->guard == 1 &&
                         (value.buffer >= 0 ||
                          module_.buffers[body->buffer()].elements == element_count(spec.shape));
    add_nest({.shape = spec.shape,
              .store = {buffer, offset, 1, value.body},
              .columns = columns,
              .is_copy = is_copy},
             value);
  }

  Lowered store(const Lowered& value, const TensorSpec& spec, Expr columns = 1) {
    const BufferId buffer = add_buffer(Place::Temporary, 0, spec);
    write(value, spec, buffer, columns);
    return content_of(buffer, spec);
  }

  /// A looked-up index counts as moving by one along the axes that it depends on, as in a resize.
  double typical_stride(Scalar load, Expr axis) const {
    double stride = slope(load->index, axis);
    // The channels of a grouped convolution's result lie side by side only within each group.
    if (stride != 0) return first_step(load->index, axis) == 1 ? std::min(stride, 1.0) : stride;
    walk(load->index, [&](Expr part) {
      if (is_checked_index(part) && (module_.pool.behind(part)->indices & axis->indices) != 0)
        stride = std::max(stride, slope(load->index, part));
    });
    return stride;
  }

  /// The order of the axes in the first load that runs over all of them, the outermost first.
  std::vector<int> order_of_loads(Scalar body, const Shape& shape) const {
    const Indices axes = axes_of(shape);
    std::vector<int> order = sequence(axes.size());
    for (const Scalar load : all_of_kind({&body, 1}, Kind::Load)) {
      const std::vector<double> slopes =
          mapped(axes, [&](Expr axis) { return axis == 0 ? 1e30 : typical_stride(load, axis); });
      // The axis of a stack only selects among loads. It keeps its place.
      const auto selects = [&](int axis) { return load->guard.uses(axes[axis]->indices); };
      std::vector<int> unused = order;
      std::erase_if(unused, [&](int axis) { return slopes[axis] != 0; });
      if (!std::ranges::all_of(unused, selects)) continue;
      std::erase_if(order, [&](int axis) { return contains(unused, axis); });
      std::ranges::stable_sort(order, std::greater(), [&](int axis) { return slopes[axis]; });
      for (const int axis : unused) order.insert(order.begin() + axis, axis);
      break;
    }
    return order;
  }

  Shape strides_like_loads(Scalar body, const Shape& shape) const {
    return strides_in_order(shape, order_of_loads(body, shape));
  }

  /// The layout that a user wants, else that of the loads.
  TensorSpec layout_for(Scalar body, const graph::Type& type) const {
    const Shape& wanted = demands_[node_->id].strides;
    return {type.dtype, type.shape, wanted.empty() ? strides_like_loads(body, type.shape) : wanted};
  }

  /// The wanted layout, unless its contiguous axis is not that of the loads.
  TensorSpec untransposed_layout_for(Scalar body, const graph::Type& type) const {
    TensorSpec spec = layout_for(body, type);
    const Shape own = strides_like_loads(body, type.shape);
    const auto differs = [&](int axis) {
      return type.shape[axis].hint() > 1 && own[axis] == 1 && spec.strides[axis] != 1;
    };
    if (std::ranges::any_of(sequence(own.size()), differs)) spec.strides = own;
    return spec;
  }

  void give_inlined_or_stored(const Lowered& value) {
    // The first narrow value after a GEMM is the cheapest place for its kernel to end.
    const bool narrows = value.holds_accumulator && bytes_of(type().dtype) < 4;
    const bool is_stored =
        narrows || is_worth_storing(module_, value, type(), demands_[node_->id], on_gpu_);
    if (!is_stored || node_->uses_score) return give(value);
    // If that kernel cannot also transpose it, the transposition should read the narrow value.
    give(store(value, narrows ? untransposed_layout_for(value.body, type())
                              : layout_for(value.body, type())));
  }

  /// The map, with its lookups replaced by the checked values of the operands from `first` on.
  graph::IndexMap resolve(const graph::IndexMap& map, const Shape& extents, size_t first,
                          std::vector<Expr>& checks, Check check = Check::IsError) {
    const Expr matters = uses_lookups(map.guard) ? 1 : map.guard;
    checks = mapped(sequence(extents.size()), [&](int i) {
      return pool().checked(operand(first + i).body, extents[i], matters, check);
    });
    const auto resolved = [&](Expr index) {
      return substitute(index, [&](Expr leaf) {
        const bool is_lookup =
            leaf->kind == symbolic::Kind::Index && leaf->value >= graph::kFirstLookup;
        return is_lookup ? checks[leaf->value - graph::kFirstLookup] : leaf;
      });
    };
    // An index that fails its check becomes 0, which an empty tensor lacks too.
    Expr guard = resolved(map.guard);
    for (const Expr extent : extents) guard = guard * less(0, extent);
    return {mapped(map.indices, resolved), guard};
  }

  /// Makes `body` depend on each check, so that it is made even where the index does not matter.
  Scalar with_checks(Scalar body, const std::vector<Expr>& checks, Expr address = 0) {
    std::vector<Scalar> made = all_of_kind({&body, 1}, Kind::Checked);
    for (const Scalar check : pool().checks_in(address)) made.push_back(check);
    for (const Expr check : checks) {
      if (check.is_constant() || contains(made, pool().behind(check))) continue;
      body =
          pool().apply(Op::Select, body->dtype, {pool().formula(check, DType::Bool), body, body});
    }
    return body;
  }

  /// The operand with its last axis as the column.
  Scalar along_columns() {
    const Value rows = node_->operands[0];
    return Substitution(pool(), rows.rank() - 1,
                        Expr::index(kColumn, rows.size(-1)))(operand(0).body);
  }

  /// How far apart the elements of a row lie in the largest tensor that the node reduces.
  double column_stride() {
    const Expr columns = node_->operands[0].size(-1);
    const Scalar element = along_columns();
    std::vector<Scalar> loads = all_of_kind({&element, 1}, Kind::Load);
    std::erase_if(loads, [](Scalar load) { return !load->uses(kColumn); });
    if (loads.empty()) return 0;
    const Scalar largest =
        std::ranges::max(loads, {}, [&](Scalar load) { return module_.elements_under(load); });
    return typical_stride(largest, Expr::index(kColumn, columns));
  }

  /// Whether the node's operand has `factor` times the elements of each tensor that it loads.
  bool repeats_loads(int64_t factor) const {
    return std::ranges::all_of(all_of_kind({&operand(0).body, 1}, Kind::Load), [&](Scalar load) {
      return factor * module_.elements_under(load) <= node_->operands[0].count().hint();
    });
  }

  void give_reduction(Kind kind, decltype(ScalarNode::what) what, const graph::Type& result,
                      Shape more_sizes = {}) {
    const Expr columns = node_->operands[0].size(-1);
    more_sizes.insert(more_sizes.begin(), columns);
    const Scalar body =
        pool().make({kind, result.dtype, what, 0, 1, {along_columns()}, std::move(more_sizes)});
    // A reduction over overlapping windows, or over slices, loads far more than it stores. So it
    // keeps the contiguous axis of its loads, and transposes as it stores.
    const bool overlaps = repeats_loads(2);
    const bool keeps_layout = overlaps || column_stride() >= kLeastSliceStride;
    Lowered value = store(
        combined(body),
        keeps_layout ? untransposed_layout_for(body, result) : layout_for(body, result), columns);
    value.holds_accumulator = overlaps && result.dtype == DType::F32;
    give(value);
  }

  /// Whether a reduction is of a few slices that lie apart in memory, such as the results of a
  /// token's experts, or of the few coordinates of pairs of points. As elementwise work, it gets
  /// vectors and fuses with its neighbours.
  bool is_worth_unrolling() {
    const Expr columns = node_->operands[0].size(-1);
    if (!columns.is_constant() || columns->value > kMostUnrolledColumns ||
        columns->value * operand(0).loads > kMostUnrolledLoads ||
        columns->value * operand(0).cost > kMostUnrolledCost)
      return false;
    const double stride = column_stride();
    const bool is_broadcast = repeats_loads(2 * columns->value);  // No window repeats so much.
    return stride >= kLeastSliceStride ||
           (is_broadcast && (stride > 1 || columns->value <= kMostCoordinates));
  }

  void give_unrolled(Combiner combiner) {
    const Value rows = node_->operands[0];
    const int count = static_cast<int>(rows.size(-1)->value);
    Lowered total = combined(nullptr, 1);
    total.loads *= count, total.cost *= count;
    for (const int column : sequence(count)) {
      const Scalar element = Substitution(pool(), rows.rank() - 1, column)(operand(0).body);
      total.body = column == 0
                       ? element
                       : pool().apply(joining_op(combiner), type().dtype, {total.body, element});
    }
    give_inlined_or_stored(total);
  }

  /// Whether the result has a few coordinates on its last axis, and they share most of the work, as
  /// in a weighted sum of points.
  bool shares_work_among_coordinates() {
    const Shape& shape = type().shape;
    if (shape.empty() || !shape.back().is_constant() || shape.back()->value < 2 ||
        shape.back()->value > kMostCoordinates || element_count(shape).hint() < kLeastSplitResults)
      return false;
    const int axis = static_cast<int>(shape.size()) - 1;
    const int64_t elements = node_->operands[0].count().hint();
    int64_t shared = 0, own = 0, shared_cost = 0;
    for (const Scalar scalar : in_order({&operand(0).body, 1})) {
      if (scalar->kind == Kind::Load)
        (scalar->uses(axis) ? own : shared) += module_.elements_under(scalar);
      if (scalar->kind == Kind::Apply && !scalar->uses(axis) && scalar->uses(axis + 1))
        shared_cost += traits(scalar->op()).cost;
    }
    return (4 * shared >= elements || shared_cost > kMostRepeatedCost) && 16 * own <= elements;
  }

  /// A sum for each coordinate. They share a kernel, which can also compute what they load.
  void give_sums_by_coordinates() {
    const int axis = static_cast<int>(type().shape.size()) - 1;
    const Expr columns = node_->operands[0].size(-1), coordinate = axes_of(type().shape)[axis];
    const Shape shape = graph::with_size(type().shape, axis, 1);
    Lowered all;
    for (const int i : sequence(type().shape[axis]->value)) {
      const Scalar element = Substitution(pool(), axis, i)(along_columns());
      const Scalar body =
          pool().make({Kind::Reduce, type().dtype, Combiner::Sum, 0, 1, {element}, {columns}});
      const Scalar own =
          store(combined(body), {type().dtype, shape, strides_like_loads(body, shape)}, columns)
              .body;
      all.body =
          i == 0 ? own
                 : pool().apply(Op::Select, type().dtype,
                                {pool().formula(less(coordinate, i), DType::Bool), all.body, own});
      ++all.loads;
    }
    give(all);
  }

  template <class Descriptor, class Operands>
  void give_heavy(Kind kind, Descriptor how, const Operands& operands, Shape sizes,
                  const std::vector<int>& order) {
    std::vector<Scalar> list = graph::as_list(operands, how.given);
    const Scalar body = pool().make({kind, type().dtype, how, 0, 1, list, std::move(sizes)});
    Lowered value =
        store(combined(body), {type().dtype, type().shape, strides_in_order(type().shape, order)});
    value.holds_accumulator = bytes_of(type().dtype) >= 4;
    give(value);
  }

  void lower(const graph::Input& input) {
    give(content_of(input.parameter, graph_.signature.parameters[input.parameter].spec));
  }
  void lower(const graph::Empty&) { give({.body = pool().constant(0, type().dtype)}); }
  void lower(const graph::Fill& fill) {
    give(combined(pool().constant(fill.number, type().dtype)));
  }
  void lower(const graph::Iota& iota) {
    give(combined(pool().formula(iota.formula, type().dtype)));
  }
  void lower(const graph::Sort&) { ensure(false, "a sort reached the loops"); }
  void lower(const graph::Score&) { give({.body = pool().make({Kind::Score, type().dtype})}); }

  void lower(const graph::Map& map) {
    const auto bodies = mapped(node_->operands, [&](Value from) { return at(from).body; });
    const Lowered value = combined(pool().apply(map.op, type().dtype, bodies), traits(map.op).cost);
    if (map.op != Op::Assert) return give_inlined_or_stored(value);
    const TensorSpec spec = layout_for(value.body, type());
    write(value, spec, add_buffer(Place::Nowhere, 0, spec));
  }

  void store_if_intricate(Value source) {
    Lowered& value = values_[source.node->id][source.result];
    const auto is_intricate = [](Scalar scalar) {
      return scalar->index->divisions > graph::kMostDivisions;
    };
    const bool runs_alike =
        source.node->condition == node_->condition && depths_[source.node->id] == depth_;
    if (runs_alike && !source.node->uses_score &&
        std::ranges::any_of(in_order({&value.body, 1}), is_intricate))
      value = store(value, {source.dtype(), source.shape(), contiguous_strides(source.shape())});
  }

  void lower(const graph::Reindex& view) {
    if (graph::divisions_in(view.map.indices) > 0) store_if_intricate(node_->operands[0]);
    std::vector<Expr> checks;
    const graph::IndexMap map =
        resolve(view.map, view.extents, 1, checks, view.clamps ? Check::Clamps : Check::IsError);
    Scalar body = Substitution::of_axes(pool(), map.indices, map.guard)(operand(0).body);
    if (map.guard != 1 && body->kind != Kind::Load) {
      body = pool().apply(
          Op::Select, body->dtype,
          {pool().formula(map.guard, DType::Bool), body, pool().constant(0, body->dtype)});
    }
    if (checks.empty()) return give(combined(body));
    give_inlined_or_stored(combined(with_checks(body, checks), 2));
  }

  void lower(const graph::Scatter& scatter) {
    const Value base = node_->operands[0], updates = node_->operands[1];
    TensorSpec spec = layout_for(at(base).body, type());
    if (demands_[node_->id].strides.empty() && at(base).buffer >= 0 &&
        is_dense(spec.shape, at(base).strides)) {
      spec.strides = at(base).strides;
    }
    const bool starts_empty = base.as<graph::Empty>() != nullptr;
    // A concatenation is laid out like its first part, unless that lacks one of its axes.
    if (demands_[node_->id].strides.empty() && starts_empty && updates.rank() == base.rank() &&
        std::ranges::count(updates.shape(), 1) == std::ranges::count(base.shape(), 1))
      spec.strides =
          strides_in_order(spec.shape, order_of_loads(at(updates).body, updates.shape()));
    const Lowered result = starts_empty ? content_of(add_buffer(Place::Temporary, 0, spec), spec)
                                        : store(at(base), spec);

    std::vector<Expr> checks;
    const graph::IndexMap map = resolve(scatter.map, scatter.extents, 2, checks);
    const Expr offset = offset_of(map.indices, spec.strides);
    Scalar body = with_checks(at(updates).body, checks, offset + map.guard);
    if (scatter.combiner) {
      const Scalar before = pool().make({Kind::Load, spec.dtype, result.buffer, offset, map.guard});
      body = pool().apply(joining_op(*scatter.combiner), spec.dtype, {before, body});
    }

    // Updates can only meet along the axes that are not themselves part of the address.
    Indices axes = axes_of(updates.shape());
    Shape shape = updates.shape(), meeting(shape.size(), 1);
    for (const int axis : sequence(shape.size())) {
      if (!checks.empty() && !scatter.distinct && !contains(map.indices, axes[axis]))
        std::swap(shape[axis], meeting[axis]);
    }
    const bool ordered = element_count(meeting) != 1;
    // Where data says which updates are made, a team takes each line and passes over the others.
    if (!ordered && uses_lookups(scatter.map.guard) && scatter.map.guard.uses(axes.back()->indices))
      std::swap(shape.back(), meeting.back());
    const Expr columns = element_count(meeting);
    const Indices turns = unflatten(Expr::index(kColumn, columns), meeting);
    for (const int axis : sequence(shape.size())) {
      if (meeting[axis] != 1) axes[axis] = turns[axis];
    }
    const Store store =
        Substitution::of_axes(pool(), axes)(Store{result.buffer, offset, map.guard, body});
    add_nest(
        {.shape = shape, .store = store, .columns = columns, .whole = false, .ordered = ordered},
        combined(body));
    give(result);
  }

  void lower(const graph::Reduce& reduce) {
    if (!finds_index(reduce.combiner) && is_worth_unrolling())
      return give_unrolled(reduce.combiner);
    if (reduce.combiner == Combiner::Sum && shares_work_among_coordinates())
      return give_sums_by_coordinates();
    const Combiner plain = reduce.combiner == Combiner::ArgMax   ? Combiner::Max
                           : reduce.combiner == Combiner::ArgMin ? Combiner::Min
                                                                 : reduce.combiner;
    give_reduction(Kind::Reduce, plain, type());
    if (finds_index(reduce.combiner))
      give_reduction(Kind::Reduce, reduce.combiner, node_->results[1]);
  }

  void lower(const graph::Rank& rank) { give_reduction(Kind::Rank, {}, type(), {rank.rank}); }

  /// Stores a scalar that has a value for each column, which is the result's last axis.
  void give_by_columns(Scalar body, const TensorSpec& spec) {
    const Expr columns = spec.shape.back();
    const BufferId buffer = add_buffer(Place::Temporary, 0, spec);
    Indices axes = axes_of(spec.shape);
    axes.back() = Expr::index(kColumn, columns);
    add_nest({.shape = {spec.shape.begin(), spec.shape.end() - 1},
              .store = {buffer, offset_of(axes, spec.strides), 1, body},
              .columns = columns,
              .ordered = true},
             combined(body));
    give(content_of(buffer, spec));
  }

  void lower(const graph::Scan& scan) {
    give_by_columns(pool().make({Kind::Scan,
                                 type().dtype,
                                 scan.combiner,
                                 0,
                                 1,
                                 {along_columns()},
                                 {type().shape.back()}}),
                    layout_for(operand(0).body, type()));
  }

  /// Each part is a nest. Fusion gives the two one kernel.
  void lower(const graph::Fourier&) {
    const Value rows = node_->operands[0];
    Substitution along(pool(), rows.rank() - 1, Expr::index(kK, rows.size(-1)));
    const Scalar re = along(operand(0).body), im = node_->operands.size() > 1
                                                       ? along(operand(1).body)
                                                       : pool().constant(0, type().dtype);
    const Shape strides =
        strides_in_order(type().shape, order_of_loads(operand(0).body, rows.shape()));
    for (const int part : {0, 1}) {
      give_by_columns(
          pool().make({Kind::Fourier, type().dtype, {}, 0, 1, {re, im}, {rows.size(-1), part}}),
          {type().dtype, type().shape, strides});
    }
  }

  void lower(const graph::Order&) {
    const Expr rows = type().shape[0], columns = type().shape[1];
    const Scalar body =
        pool().make({Kind::Order, DType::I32, {}, 0, 1, {along_columns()}, {columns}});
    const OrderSpace space(rows, body);
    const BufferId buffer = add_buffer(Place::Temporary, 0, {DType::I32, {space.end}, {1}});
    if (space.has_long_rows != 0) {
      const Shape counters = {OrderSpace::kCounters};
      const Store zero{buffer, space.counters + axes_of(counters)[0], 1,
                       pool().constant(0, DType::I32)};
      add_nest({.shape = counters, .store = zero, .whole = false}, combined(zero.value));
    }
    const Expr offset = axes_of({rows})[0] * columns + Expr::index(kColumn, columns);
    add_nest({.shape = {rows},
              .store = {buffer, offset, 1, body},
              .columns = columns,
              .whole = false,
              .ordered = true},
             combined(body));
    Lowered result = content_of(buffer, {DType::I32, type().shape, {columns, 1}});
    result.buffer = -1;  // It holds more than the result.
    give(result);
  }

  /// The first operand with one axis as `kK`.
  Scalar along_k(int axis) {
    return Substitution(pool(), axis,
                        Expr::index(kK, node_->operands[0].size(axis)))(operand(0).body);
  }

  void give_stored_by_rows(Scalar body) {
    give(store(combined(body), {type().dtype, type().shape, contiguous_strides(type().shape)}));
  }

  void lower(const graph::Search& search) {
    const Scalar stops = pool().apply(search.right ? Op::Less : Op::LessEqual, DType::Bool,
                                      {operand(1).body, along_k(1)});
    give_stored_by_rows(pool().make({.kind = Kind::Search,
                                     .dtype = DType::I64,
                                     .operands = {pool().apply(Op::Not, DType::Bool, {stops})},
                                     .sizes = {node_->operands[0].size(1)}}));
  }

  void lower(const graph::SegmentReduce& reduce) {
    give_stored_by_rows(pool().make({.kind = Kind::Segment,
                                     .dtype = type().dtype,
                                     .what = reduce.combiner,
                                     .operands = {along_k(0), operand(1).body, operand(2).body},
                                     .sizes = node_->operands[0].shape()}));
  }

  /// The operand with its last two axes replaced, or null if it is absent.
  Scalar heavy_operand(Value value, Expr second_last, Coordinate last) {
    if (!value) return nullptr;
    const int rank = value.rank();
    const Expr inner =
        last == kColumn ? axes_of(type().shape).back() : Expr::index(last, value.size(-1));
    return Substitution(pool(), {{rank - 2, second_last}, {rank - 1, inner}})(at(value).body);
  }

  void lower(graph::Contraction how) {
    const graph::GemmOperands<Value> in = how.named(node_->operands);
    const Expr m = axes_of(type().shape)[1], n = axes_of(type().shape)[2];
    if (how.window && in.a.as<graph::Reindex>() != nullptr) {
      const Value image = in.a.operand(0);
      if (image.rank() == std::ssize(how.window->axes) + 2)
        how.window->strides = strides_of(at(image).body, image.shape());
      how.window->offset = at_indices(at(image).body->index, Indices(image.rank(), 0));
    }
    // From here on, each column of B has its own index into the scales.
    const Expr block = n / std::exchange(how.b_format.block.n, 1);
    // A grouped GEMM has one batch, so in B `kBatch` is free to count the groups.
    const Expr groups = in.b.size(0);
    const auto of_b = [&](Value value, Expr line, Coordinate last) {
      const Scalar own = heavy_operand(value, line, last);
      return own != nullptr && in.group_ends
                 ? Substitution(pool(), 0, Expr::index(kBatch, groups))(own)
                 : own;
    };
    const graph::GemmOperands<Scalar> operands = {
        .a = heavy_operand(in.a, m, kK),
        .b = of_b(in.b, n, kK),
        .zero_points = of_b(in.zero_points, block, kKey),
        .scales = of_b(in.scales, block, kKey),
        .offsets = of_b(in.offsets, block, kKey),
        .k_begin = heavy_operand(in.k_begin, m, kKey),
        .k_end = heavy_operand(in.k_end, m, kKey),
        .group_ends = in.group_ends ? Substitution(pool(), 0, Expr::index(kKey, groups))(
                                          at(in.group_ends).body)
                                    : nullptr,
        .table = heavy_operand(in.table, 0, kKey),
        .a_scales = heavy_operand(in.a_scales, m, kKey)};
    give_heavy(Kind::Gemm, how, operands, {in.a.size(2), in.group_ends ? groups : 0}, {0, 1, 2});
  }

  void lower(const graph::Attention& how) {
    const graph::AttentionOperands<Value> in = how.named(node_->operands);
    const Indices axes = axes_of(type().shape);
    const Expr query = axes[2], key = Expr::index(kKey, in.k.size(2));
    const graph::AttentionOperands<Scalar> operands = {
        .q = heavy_operand(in.q, query, kK),
        .k = heavy_operand(in.k, key, kK),
        .v = heavy_operand(in.v, key, kColumn),
        .score_mod = heavy_operand(in.score_mod, query, kKey),
        .bias = heavy_operand(in.bias, query, kKey),
        .key_begin = heavy_operand(in.key_begin, query, kKey),
        .key_end = heavy_operand(in.key_end, query, kKey),
        .needs_bias = heavy_operand(in.needs_bias, query, kKey)};
    // Each query's heads lie together, as the GEMM that usually follows wants them.
    give_heavy(Kind::Attention, how, operands, {in.q.size(3), in.k.size(2)}, {0, 2, 1, 3});

    // The log-sum-exp is a nest over the output, which fusion makes the attention's epilogue. Each
    // column knows it, and the first stores it.
    const auto& [dtype, shape] = node_->results[1];
    const TensorSpec spec{dtype, shape, contiguous_strides(shape)};
    const BufferId buffer = add_buffer(Place::Temporary, 0, spec);
    const Scalar body =
        pool().make({.kind = Kind::LogSumExp, .dtype = dtype, .operands = {at({node_}).body}});
    add_nest({.shape = type().shape,
              .store = {buffer, offset_of(axes_of(shape), spec.strides), less(axes[3], 1), body}},
             {});
    give(content_of(buffer, spec));
  }

  void lower(const graph::Stage& stage) {
    const Lowered& value = operand(0);
    const TensorSpec spec{type().dtype, type().shape, stage.strides(type())};
    if (value.body->kind == Kind::Load && value.body->guard == 1 && value.body->inputs.empty() &&
        !spec.shape.empty()) {
      const Runs runs(axes_of(spec.shape)[stage.axis], kVectorBytes / bytes_of(spec.dtype));
      const bool is_staged = value.body->index == offset_of(axes_of(spec.shape), spec.strides);
      const bool is_regular = !stage.is_strided || !strides_of(value.body, spec.shape).empty();
      if (is_staged || (is_regular && runs.is_vector(value.body->index))) return give(value);
    }
    give(store(value, spec));
  }

  void add_host_step(HostStep step, Scalar value = nullptr) {
    if (value == nullptr) value = pool().constant(0, DType::Bool);
    add_nest({.shape = {}, .store = {.value = value}, .host = std::move(step)}, combined(value));
  }

  void read_on_host(Value value, const graph::Read& read) {
    add_host_step(read, store(combined(at(value).body), {value.dtype()}).body);
  }

  void lower(const graph::Read& read) { read_on_host(node_->operands[0], read); }
  void lower(const graph::Require& require) { add_host_step(require); }

  void give_carried(const Carried& value, Expr turn) {
    give({.body = pool().make({Kind::Load, value.spec.dtype, value.buffer, value.offset_in(turn)}),
          .loads = 1});
  }

  void lower(const graph::LoopBegin& loop) {
    constexpr int kAlignment = 64;
    depth_ = static_cast<int>(loops_.size());
    std::vector<Carried> carried;
    give({.body = pool().constant(1, DType::Bool)});
    for (const int i : sequence(loop.carried)) {
      const auto& [dtype, shape] = node_->operands[i].type();
      const Expr half = ceil_div(element_count(shape), kAlignment) * kAlignment;
      const Carried value{add_buffer(Place::Temporary, 0, {dtype, {2 * half}, {1}}),
                          {dtype, shape, contiguous_strides(shape)},
                          half};
      add_nest({.shape = shape,
                .store = {value.buffer, value.offset_in(0), 1, operand(i).body},
                .whole = false},
               operand(i));
      give_carried(carried.emplace_back(value), loop.counter);
    }
    for (size_t i = loop.carried; i < node_->operands.size(); ++i) {
      Indices row = axes_of(node_->results[i + 1].shape);
      row.insert(row.begin(), loop.counter);
      Lowered value = operand(i);
      value.body = Substitution::of_axes(pool(), row)(value.body);
      value.buffer = -1;
      value.holds_accumulator = false;
      give(value);
    }
    loops_.push_back({carried});
    ++depth_;
  }

  void lower(const graph::LoopEnd&) {
    const graph::LoopBegin& loop = *node_->operands[0].as<graph::LoopBegin>();
    give({.body = pool().constant(1, DType::Bool)});
    for (const int i : sequence(loop.carried)) {
      const Carried value = loops_.back().carried[i];
      const BufferId other =
          add_buffer(Place::Temporary, 0, {value.spec.dtype, {2 * value.half}, {1}});
      module_.buffers[other].alias_of = value.buffer;
      add_nest({.shape = value.spec.shape,
                .store = {other, value.offset_in(loop.counter + 1), 1, operand(2 + i).body},
                .whole = false},
               operand(2 + i));
      give_carried(value, loop.counter);  // It then counts the turns that ran.
    }
    for (size_t i = loop.carried + 1; i < node_->results.size(); ++i) {
      const auto& [dtype, shape] = node_->results[i];
      const TensorSpec spec{dtype, shape, contiguous_strides(shape)};
      const BufferId buffer = add_buffer(Place::Temporary, 0, spec);
      const Shape& own = node_->operands[i + 1].shape();
      Indices row = axes_of(own);
      row.insert(row.begin(), loop.counter);
      add_nest({.shape = own,
                .store = {buffer, offset_of(row, spec.strides), 1, operand(i + 1).body},
                .whole = false},
               operand(i + 1));
      give(content_of(buffer, spec));
    }
    Expr goes_on = 1;
    if (operand(1).body != pool().constant(1, DType::Bool)) {
      goes_on = Expr::size(loop.counter->name + "_goes_on", 0, 1, 1);
      read_on_host(node_->operands[1], {goes_on});
    }
    const std::vector<Nest> body = std::move(loops_.back().body);
    loops_.pop_back();
    --depth_;
    add_host_step(loop);
    std::ranges::copy(body, std::back_inserter(depth_ == 0 ? module_.nests : loops_.back().body));
    add_host_step(Repeat{1 - goes_on});
  }

  const graph::Graph& graph_;
  bool on_gpu_;
  std::vector<Demand> demands_;
  std::vector<std::vector<Lowered>> values_;
  std::vector<OpenLoop> loops_;
  std::vector<int> depths_;  ///< For each node, how many of the loops it is computed in.
  int depth_ = 0;
  const Node* node_ = nullptr;
  Module module_;
};

}  // namespace

Module lower(const graph::Graph& graph, bool on_gpu) { return Lowering(graph, on_gpu).run(); }

}  // namespace flyback::loops

#include "schedule/group.h"

#include "base/util.h"
#include "graph/indexing.h"
#include "symbolic/terms.h"

namespace flyback::schedule {
namespace {

using loops::kBatch;
using loops::kColumn;
using loops::kRow;
using loops::Nest;
using loops::Substitution;

/// Bounds on one kernel, which keep its registers, its arguments and its compile time in hand.
constexpr size_t kMostBuffers = 96, kMostStores = 96;
/// Memory is written in pieces of this size.
constexpr int64_t kSectorBytes = 32;
constexpr int kWidestFanOut = 8, kLongestRowOfOneThread = 4;
/// A value of the kernel's own row is computed again for another column if it has this few steps.
constexpr int64_t kMostRepeatedSteps = 16, kLongestRepeatedRow = 1024;
/// From this many elements on, a tiled transposition beats an epilogue that scatters them.
constexpr int64_t kLeastTransposedApart = 1 << 19, kLeastTransposedColumns = 32;
/// A second pass over longer column-major rows has too few blocks, and no vectors.
constexpr int64_t kLongestStridedRow = 512;

Kind kind_of(const Nest& nest) {
  if (nest.host.index() != 0) return Kind::Host;
  switch (nest.store.value->kind) {
    case loops::Kind::Scan: return Kind::Scan;
    case loops::Kind::Rank: return Kind::Rank;
    case loops::Kind::Order: return Kind::Order;
    case loops::Kind::Search: return Kind::Search;
    case loops::Kind::Segment: return Kind::Segments;
    case loops::Kind::Fourier: return Kind::Fourier;
    case loops::Kind::Gemm: return Kind::Contraction;
    case loops::Kind::Attention: return Kind::Attention;
    default: return nest.ordered ? Kind::Scatter : Kind::Rows;
  }
}

/// The positions of `variables`, from the one whose steps move `offset` most to the one whose steps
/// move it least.
std::vector<int> order_by(Expr offset, const Indices& variables) {
  const auto slopes = mapped(variables, [&](Expr variable) { return slope(offset, variable); });
  std::vector<int> order = sequence(variables.size());
  std::ranges::stable_sort(order, std::greater(), [&](int i) { return slopes[i]; });
  return order;
}

/// Whether a lookup in `offset` picks a whole run of elements, and not one along the innermost
/// axis.
bool looks_up_runs(Expr offset) {
  const auto is_lookup = [](const auto& term) {
    const auto& [weight, atom] = term;
    return weight == 1 && loops::is_checked_index(atom);
  };
  return offset.uses(symbolic::index_bit(loops::kFirstChecked)) &&
         std::ranges::none_of(terms_of(offset), is_lookup);
}

/// The order of a nest's axes by its store. Those that only pick a run by a lookup go first.
std::vector<int> store_order(const Nest& nest) {
  const Indices axes = axes_of(nest.shape);
  std::vector<int> order = order_by(nest.store.offset, axes);
  if (looks_up_runs(nest.store.offset))
    std::ranges::stable_partition(
        order, [&](int axis) { return !nest.store.offset.uses(axes[axis]->indices); });
  return order;
}

/// The simplifier keeps both `x % b` and `x - x / b * b`.
bool is_same_offset(Expr a, Expr b) {
  Expr difference = 0;
  for (const auto& [weight, atom] : terms_of(a - b)) {
    const std::vector<Expr>& in = atom->operands;
    difference =
        difference +
        weight * (atom->kind == symbolic::Kind::Mod ? in[0] - in[0] / in[1] * in[1] : atom);
  }
  return difference == 0;
}

std::unordered_map<int64_t, Expr> values_for(const Indices& axes, Expr column) {
  std::unordered_map<int64_t, Expr> values = {{kColumn, column}};
  for (const int axis : sequence(axes.size())) values[axis] = axes[axis];
  return values;
}

}  // namespace

Group::Group(loops::Module& module, const Nest& first, int identity, bool on_gpu)
    : module_(&module), on_gpu_(on_gpu) {
  kernel = {.kind = kind_of(first),
            .host = first.host,
            .condition = first.condition,
            .origins = first.origins,
            .boundaries = Boundaries(identity)};
  const Shape& shape = first.shape;
  Indices axes;
  Expr columns = first.columns;
  if (first.store.value->is_heavy()) {
    const Shape batch(shape.begin(), shape.end() - 2);
    std::tie(kernel.batches, kernel.rows, columns) =
        std::tuple(element_count(batch), shape.end()[-2], shape.back());
    axes = unflatten(Expr::index(kBatch, kernel.batches), batch);
    axes.insert(axes.end(), {Expr::index(kRow, kernel.rows), Expr::index(kColumn, columns)});
  } else {
    kernel.rows = element_count(shape);
    axes = unflatten(Expr::index(kRow, kernel.rows), shape, store_order(first));
  }
  kernel.parts = {{columns, {Substitution::of_axes(module.pool, axes)(first.store)}}};
  folds_ = {Expr::index(kColumn, columns)};
  read_ = module.buffers_read({&first.store, 1});
  if (!first.whole) partial_stores_.push_back(first.store);
}

bool Group::writes(BufferId buffer) const {
  return std::ranges::count(part().stores, buffer, &Store::buffer) > 0;
}

bool Group::has_many_rows_of(int64_t most_columns) const {
  return kernel.kind == Kind::Rows && columns()->high <= most_columns &&
         kernel.rows.hint() >= kLaunchBoundElements;
}

bool Group::interleaves_with(const Nest& nest) const {
  const Store& store = nest.store;
  if (!has_many_rows_of(kLongestRowOfOneThread) || nest.whole || nest.columns != 1 ||
      element_count(nest.shape) != kernel.rows)
    return false;
  // A CPU's cache keeps the table of one part, but not those of all.
  if (!on_gpu_ && !loops::all_of_kind({&store.value, 1}, loops::Kind::Checked).empty())
    return false;
  // The shortest stride that steps over its own runs.
  Expr period = 0;
  for (const auto& [weight, atom] : terms_of(store.offset)) {
    if (weight > 1 && atom->indices != 0 && (period == 0 || weight < period->value))
      period = weight;
  }
  if (period == 0) return false;
  const Expr run = store.offset % period;
  const auto lies_apart = [&](const Store& other) {
    const Expr theirs = other.offset % period;
    return other.buffer == store.buffer && (theirs->high < run->low || run->high < theirs->low);
  };
  return (run->high - run->low + 1) * bytes_of(store.value->dtype) < kSectorBytes &&
         std::ranges::count_if(partial_stores_, lies_apart) ==
             std::ranges::count(part().stores, store.buffer, &Store::buffer) &&
         scalar_count(*module_, part()) <= kMostMergedScalars;
}

std::vector<Scalar> Group::own_loads(const Store& store) const {
  std::vector<Scalar> loads =
      loops::all_of_kind(module_->pool.roots_of({&store, 1}), loops::Kind::Load);
  std::erase_if(loads, [&](Scalar load) { return !writes(load->buffer()); });
  return loads;
}

Refusal Group::conflict_with(const Nest& nest) const {
  const Kind kind = kind_of(nest);
  if (nest.condition != kernel.condition) return kOtherBranch;
  for (const Kind either : {kind, kernel.kind}) {
    if (either == Kind::Host) return kHostBetween;
    if (either == Kind::Scan) return "a scan always has a kernel of its own";
    if (either == Kind::Scatter) return "a scatter whose updates may meet has a kernel of its own";
    if (either == Kind::Rank) return "a selection by rank always has a kernel of its own";
    if (either == Kind::Order) return "a sort always has a kernel of its own";
  }
  if (kind == Kind::Search || kind == Kind::Segments || kind == Kind::Fourier)
    return "each of its elements runs a loop over its operand, which must be complete";
  if (kind != Kind::Rows && kernel.kind != Kind::Rows)
    return "its operand must be complete, and that one makes it tile by tile";
  if (kind != Kind::Rows) return "it copies its operands from memory";
  if (read_.size() > kMostBuffers || part().stores.size() > kMostStores)
    return "that one has as many buffers as a kernel may";
  if ((writes(nest.store.buffer) && !interleaves_with(nest)) || contains(read_, nest.store.buffer))
    return kOverwrites;
  const auto is_partial = [&](Scalar load) {
    return std::ranges::count(partial_stores_, load->buffer(), &Store::buffer) > 0;
  };
  return std::ranges::any_of(own_loads(nest.store), is_partial)
             ? "that one writes only part of what it reads"
             : "";
}

/// Why no placement fits.
Refusal Group::why_misplaced(const Nest& nest) const {
  const std::vector<Scalar> loads = own_loads(nest.store);
  if (loads.empty()) return "they are independent, and their sizes differ";
  if (std::ranges::any_of(loads, [](Scalar load) { return !load->inputs.empty(); }))
    return "it looks up that one's result at indices that depend on data";
  if (nest.columns == 1) return "its elements need results of several threads of that one";
  return kernel.kind == Kind::Rows ? "it reduces across the rows of that one"
                                   : "it reduces whole rows, which that one makes tile by tile";
}

/// The rows may have an axis of their own, and the innermost in `order` hold the columns of all
/// heads.
std::vector<Group::Placement> Group::placements_by_heads(const Nest& nest,
                                                         const std::vector<int>& order) const {
  const auto innermost =
      std::find_if(order.rbegin(), order.rend(), [&](int axis) { return nest.shape[axis] != 1; });
  if (innermost == order.rend()) return {};
  const int of_columns = *innermost;
  const std::optional<Expr> heads = exact_quotient(nest.shape[of_columns], columns());
  if (!heads) return {};
  std::vector<Placement> found;
  for (const int of_rows : sequence(nest.shape.size())) {
    if (nest.shape[of_rows] != kernel.rows || of_rows == of_columns) continue;
    const Shape of_batches =
        graph::with_size(graph::with_size(nest.shape, of_rows, 1), of_columns, *heads);
    Indices own = unflatten(Expr::index(kBatch, kernel.batches), of_batches, order);
    own[of_rows] = Expr::index(kRow, kernel.rows);
    own[of_columns] = own[of_columns] * columns() + Expr::index(kColumn, columns());
    found.push_back({own});
  }
  return found;
}

std::vector<Group::Placement> Group::placements(const Nest& nest) const {
  const Indices axes = axes_of(nest.shape);
  const Expr count = element_count(nest.shape), rows = kernel.batches * kernel.rows;
  const Expr batch = Expr::index(kBatch, kernel.batches), row = Expr::index(kRow, kernel.rows);
  const Expr column = Expr::index(kColumn, columns());
  const std::vector<Scalar> loads = own_loads(nest.store);

  std::vector<std::vector<int>> orders;
  for (const Scalar load : loads) push_unique(orders, order_by(load->index, axes));
  push_unique(orders, store_order(nest));
  if (!loads.empty()) push_unique(orders, sequence(axes.size()));

  std::vector<Placement> found;
  const auto add_each_order = [&](Expr flat, Expr own_column) {
    for (const std::vector<int>& order : orders)
      found.push_back({unflatten(flat, nest.shape, order), own_column});
  };
  if (kernel.kind == Kind::Rows && count == rows &&
      (nest.columns == 1 || nest.columns == columns())) {
    add_each_order(row, column);
  }
  if (nest.columns != 1 || count != rows * columns() ||
      (columns() == 1 && kernel.kind == Kind::Rows))
    return found;

  // The axes that pick a row's value are the rows, and the others are the columns.
  for (const Scalar load : kernel.kind == Kind::Rows ? loads : std::vector<Scalar>()) {
    Shape of_rows = nest.shape, of_columns(axes.size(), 1);
    for (const int axis : sequence(axes.size())) {
      if (!load->index.uses(axes[axis]->indices)) std::swap(of_rows[axis], of_columns[axis]);
    }
    if (element_count(of_rows) != rows) continue;
    const Indices a = unflatten(row, of_rows, order_by(load->index, axes)),
                  b = unflatten(column, of_columns);
    found.push_back({mapped(sequence(axes.size()), [&](int axis) { return a[axis] + b[axis]; })});
  }
  if (kernel.batches != 1 && !loads.empty())
    std::ranges::copy(placements_by_heads(nest, orders[0]), std::back_inserter(found));
  // Otherwise both walk one dense buffer, which the kernel may store in an order of its own.
  for (const Store& store : part().stores) {
    const bool is_read = std::ranges::count(loads, store.buffer, &loops::ScalarNode::buffer) > 0;
    const bool is_dense = module_->buffers[store.buffer].elements == count;
    if (is_read && is_dense && folds_.size() == 1) add_each_order(store.offset, 0);
  }
  add_each_order((batch * kernel.rows + row) * columns() + column, 0);
  // One axis may hold the columns of all batches, as the channels of a grouped convolution do. An
  // FFT's columns may be any axis.
  const bool tries_each_axis = kernel.batches != 1 || kernel.kind == Kind::Fourier;
  for (int axis = 0; tries_each_axis && axis < std::ssize(axes); ++axis) {
    if (nest.shape[axis] != kernel.batches * columns()) continue;
    for (const std::vector<int>& order : orders) {
      Indices own = unflatten(row, graph::with_size(nest.shape, axis, 1), order);
      own[axis] = batch * columns() + column;
      found.push_back({own});
    }
  }
  return found;
}

/// What the kernel stores at the place of a load, if the load's position can compute it.
Scalar Group::value_of(Scalar load) const {
  for (const Store& store : part().stores) {
    if (store.buffer == load->buffer() && is_same_offset(store.offset, load->index))
      return store.value;
  }
  const auto store = std::ranges::find(part().stores, load->buffer(), &Store::buffer);
  return on_gpu_ ? at_other_column(*store, load) : nullptr;
}

/// The stored value, computed anew for another column of its row, as RoPE after a norm needs it.
Scalar Group::at_other_column(const Store& store, Scalar load) const {
  if (kernel.kind != Kind::Rows || columns() == 1 || !columns().is_constant() ||
      columns()->value > kLongestRepeatedRow || store.guard != 1 || !own_loads(store).empty())
    return nullptr;
  const Expr column = Expr::index(kColumn, columns()), start = store.offset - column,
             other = load->index - start;
  if (start.uses(column->indices) || !load->inputs.empty()) return nullptr;
  const auto is_reduction = [](Scalar scalar) { return scalar->kind == loops::Kind::Reduce; };
  std::vector<Scalar> steps = loops::in_order({&store.value, 1}, is_reduction);
  std::erase_if(steps, [](Scalar step) { return !step->uses(kColumn); });
  const auto stays_in_row = [&](int own) {
    const Expr at = replaced(other, column, own);
    return replaced(load->guard, column, own) == 0 ||
           (at.is_constant() && at->value >= 0 && at->value < columns()->value);
  };
  if (std::ssize(steps) > kMostRepeatedSteps ||
      !std::ranges::all_of(sequence(columns()->value), stays_in_row))
    return nullptr;
  Substitution moved(module_->pool, {{kColumn, other}}, load->guard);
  for (const Scalar scalar : loops::in_order({&store.value, 1})) {
    if (!scalar->uses(kColumn)) moved.bind(scalar, scalar);
  }
  return moved(store.value);
}

bool Group::place(const Nest& nest) {
  const Expr whole_column = Expr::index(kColumn, columns());
  for (const Placement& placement : placements(nest)) {
    bool fits = true;
    const auto stores = mapped(folds_, [&](Expr fold) {
      const auto folded = [&](Expr index) { return replaced(index, whole_column, fold); };
      Substitution placed(module_->pool,
                          values_for(mapped(placement.axes, folded), placement.column));
      placed.on_load = [&](Scalar load) {
        if (!writes(load->buffer())) return load;
        const Scalar value = value_of(load);
        fits = fits && value != nullptr;
        loops::Pool& pool = module_->pool;
        return value == nullptr ? load
                                : pool.apply(Op::Select, load->dtype,
                                             {pool.formula(load->guard, DType::Bool), value,
                                              pool.constant(0, load->dtype)});
      };
      return placed(nest.store);
    });
    if (!fits) continue;
    part().stores.insert(part().stores.end(), stores.begin(), stores.end());
    return true;
  }
  return false;
}

void Group::recoordinate(const std::vector<std::unordered_map<int64_t, Expr>>& copies) {
  std::vector<Store> stores;
  for (const auto& values : copies) {
    Substitution moved(module_->pool, values);
    for (const Store& store : part().stores) stores.push_back(moved(store));
  }
  part().stores = std::move(stores);
}

/// An elementwise kernel becomes rows and columns, so that a reduction of its values can join.
bool Group::place_as_rows(const Nest& nest) {
  const Expr rows = element_count(nest.shape);
  if (kernel.kind != Kind::Rows || columns() != 1 || nest.columns == 1 ||
      rows * nest.columns != kernel.rows)
    return false;
  const Expr row = Expr::index(kRow, rows), column = Expr::index(kColumn, nest.columns);
  std::vector<Expr> flats = {row * nest.columns + column, column * rows + row};
  for (const Scalar load : own_loads(nest.store)) {
    Indices axes = axes_of(nest.shape);
    Shape shape = nest.shape;
    const Indices placed = unflatten(row, shape, order_by(load->index, axes));
    axes.push_back(column);
    shape.push_back(nest.columns);
    const Expr flat = offset_of(axes, strides_in_order(shape, order_by(load->index, axes)));
    flats.insert(flats.begin(), at_indices(flat, placed));
  }
  for (const Expr flat : flats) {
    Group trial = *this;
    trial.recoordinate({{{kRow, flat}}});
    trial.kernel.rows = rows;
    trial.part().columns = nest.columns;
    trial.folds_ = {column};
    if (!trial.place(nest)) continue;
    *this = std::move(trial);
    return true;
  }
  return false;
}

/// Each position of a GEMM takes two columns, a fixed distance apart, for a nest that mixes
/// them.
bool Group::place_paired(const Nest& nest) {
  if (kernel.kind != Kind::Contraction || nest.shape.empty() ||
      heavy_scalars(*module_, part()).size() > 1)
    return false;
  // A gate makes one value of each pair. Pairs cost the other families their faster paths.
  const graph::GemmFamily family = first_heavy(*module_, kernel)->gemm().family;
  const bool is_gate = element_count(nest.shape) * 2 == kernel.batches * kernel.rows * columns() &&
                       (family == graph::GemmFamily::Streaming ||
                        (on_gpu_ && family == graph::GemmFamily::Skinny && kernel.batches != 1));
  for (const Expr distance : {Expr(1), nest.shape.back() / (is_gate ? 1 : 2)}) {
    if (!columns().is_constant() || distance == 0 || !symbolic::divides(2 * distance, columns()))
      continue;
    Group trial = *this;
    trial.part().columns = columns() / 2;
    const Expr pair = Expr::index(kColumn, trial.part().columns),
               first = pair / distance * distance * 2 + pair % distance;
    trial.folds_ = {first, first + distance};
    trial.recoordinate({{{kColumn, first}}, {{kColumn, first + distance}}});
    if (is_gate) trial.folds_ = {pair};
    if (!trial.place(nest)) continue;
    *this = std::move(trial);
    return true;
  }
  return false;
}

/// A nest that repeats each of the kernel's values a few times becomes that many stores.
bool Group::place_fanned_out(const Nest& nest) {
  const Expr copies =
      exact_quotient(element_count(nest.shape), kernel.batches * kernel.rows * columns())
          .value_or(0);
  if ((kernel.kind != Kind::Contraction && kernel.kind != Kind::Fourier) || !copies.is_constant() ||
      copies->value < 2 || copies->value > kWidestFanOut)
    return false;
  for (const int axis : sequence(nest.shape.size())) {
    if (!divides(copies, nest.shape[axis])) continue;
    Group trial = *this;
    Nest copy = nest;
    copy.shape[axis] = nest.shape[axis] / copies;
    const auto place_copy = [&](int number) {
      copy.store = Substitution(module_->pool, axis,
                                axes_of(copy.shape)[axis] * copies + number)(nest.store);
      return trial.place(copy) || trial.place_paired(copy);
    };
    if (!std::ranges::all_of(sequence(copies->value), place_copy)) continue;
    *this = std::move(trial);
    partial_stores_.push_back(nest.store);
    return true;
  }
  return false;
}

/// A nest that reorders the kernel's rows, or interleaves them with its columns as a transposed
/// convolution does, fits once each axis that it divides has become two.
bool Group::place_split(const Nest& nest) {
  if (!on_gpu_ || columns() == 1 || nest.columns != 1) return false;
  Nest split = nest;
  for (const Scalar load : own_loads(nest.store)) {
    walk(load->index, [&](Expr part) {
      if (part->kind != symbolic::Kind::Div || std::ssize(split.shape) == kMaxRank) return;
      const Expr divisor = part->operands[1];
      const Indices axes = axes_of(split.shape);
      const auto axis = std::ranges::find(axes, part->operands[0]) - axes.begin();
      if (axis == std::ssize(axes) || divisor->indices != 0) return;
      const std::optional<Expr> rest = exact_quotient(split.shape[axis], divisor);
      if (!rest) return;
      split.shape[axis] = *rest;
      split.shape.push_back(divisor);
      const Indices parts = axes_of(split.shape);
      split.store =
          Substitution(module_->pool, axis, parts[axis] * divisor + parts.back())(split.store);
    });
  }
  if (split.shape == nest.shape) return false;
  Group trial = *this;
  if (!trial.place(split)) return false;
  const Runs vectors(Expr::index(kColumn, columns()), 4);
  if (!vectors.is_vector(trial.part().stores.back().offset)) return false;
  *this = std::move(trial);
  return true;
}

bool Group::is_of_its_size(BufferId buffer) const {
  return buffer >= 0 && module_->buffers[buffer].elements.hint() * 2 >=
                            (kernel.batches * kernel.rows * columns()).hint();
}

/// Whether a tensor of the kernel's size is column-major in it.
bool Group::runs_down(BufferId buffer, Expr offset) const {
  return is_of_its_size(buffer) && first_step(offset, Expr::index(kRow, kernel.rows)) == 1 &&
         first_step(offset, Expr::index(kColumn, part().columns)) >= kLeastTransposedColumns;
}

/// Whether it stores, or loads from a tensor of the GEMM's size, down the columns of a tile.
bool Group::transposes(const Store& store) const {
  const auto is_heavy = [](Scalar scalar) { return scalar->is_heavy(); };
  return runs_down(store.buffer, store.offset) ||
         std::ranges::any_of(loops::in_order({&store.value, 1}, is_heavy), [&](Scalar scalar) {
           return scalar->kind == loops::Kind::Load && runs_down(scalar->buffer(), scalar->index);
         });
}

/// Whether a store has long runs neither along the rows nor down the columns. Complex numbers step
/// by 2.
bool Group::scatters(const Store& store) const {
  const int64_t down = std::abs(first_step(store.offset, Expr::index(kRow, kernel.rows))),
                along = std::abs(first_step(store.offset, Expr::index(kColumn, columns())));
  const bool has_runs = columns().hint() >= kLeastTransposedColumns || down <= 2 * columns().hint();
  return down > 2 && (along > 2 || !has_runs);
}

/// Why a GPU is faster if the nest that was placed last, in a large kernel, has one of its own.
Refusal Group::why_slower(const Nest& nest) const {
  const Store& store = part().stores.back();
  constexpr Refusal kTransposes =
      "it transposes that one's result, which a tiled kernel does faster";
  if (kernel.kind == Kind::Fourier) return scatters(store) ? kTransposes : "";
  if (kernel.rows.hint() < kLeastTransposedColumns || columns().hint() < kLeastTransposedColumns)
    return {};
  if (kernel.kind == Kind::Contraction && transposes(store)) return kTransposes;
  if (kernel.kind != Kind::Rows) return {};
  const Expr column = Expr::index(kColumn, columns());
  const std::vector<Scalar> loads =
      loops::all_of_kind(module_->pool.roots_of(part().stores), loops::Kind::Load);
  const auto is_column_major = [&](Scalar load) { return runs_down(load->buffer(), load->index); };
  const auto is_row_major = [&](Scalar load) {
    return is_of_its_size(load->buffer()) && first_step(load->index, column) == 1;
  };
  if (std::ranges::none_of(loads, is_column_major)) return {};
  if (std::ranges::any_of(loads, is_row_major))
    return "one of the two reads a transposed tensor, which a tiled kernel does faster";
  const bool needs_second_pass =
      nest.columns == 1 && store.offset.uses(column->indices) &&
      !loops::all_of_kind({&store.value, 1}, loops::Kind::Reduce).empty();
  return needs_second_pass && columns().hint() > kLongestStridedRow
             ? "that one's rows are long and strided, so both get vectors only apart"
             : "";
}

/// The other part of the kernel's own Fourier transform.
bool Group::place_other_part(const Nest& nest) {
  if (kernel.kind != Kind::Fourier || kind_of(nest) != Kind::Fourier) return false;
  const Kernel alone = Group(*module_, nest, 0, on_gpu_).kernel;
  const Store& other = alone.parts[0].stores[0];
  const Scalar own = part().stores[0].value;
  if (alone.condition != kernel.condition || alone.rows != kernel.rows ||
      alone.parts[0].columns != columns() || other.value->operands != own->operands ||
      other.value->extent() != own->extent())
    return false;
  part().stores.push_back(other);
  return true;
}

Refusal Group::join(const Nest& nest) {
  if (place_other_part(nest)) return {};
  if (const Refusal conflict = conflict_with(nest); !conflict.empty()) return conflict;
  const std::vector<BufferId> read = module_->buffers_read({&nest.store, 1});
  const bool is_large =
      on_gpu_ && (element_count(nest.shape) * nest.columns).hint() >= kLeastTransposedApart;
  std::optional<Group> before = is_large ? std::optional(*this) : std::nullopt;
  if (!place(nest) && !place_as_rows(nest) && !place_paired(nest) && !place_fanned_out(nest) &&
      !place_split(nest))
    return why_misplaced(nest);
  if (const Refusal why = before ? why_slower(nest) : ""; !why.empty()) {
    *this = std::move(*before);
    return why;
  }
  for (const BufferId buffer : read) {
    if (!writes(buffer)) push_unique(read_, buffer);
  }
  if (!nest.whole) partial_stores_.push_back(nest.store);
  for (const OriginRef& origin : nest.origins) push_unique(kernel.origins, origin);
  return {};
}

bool Group::can_absorb(const Group& other) const {
  const bool are_gemms =
      kernel.kind == Kind::Contraction && other.kernel.kind == Kind::Contraction &&
      sharing_refusal(*module_, kernel, other.kernel).empty() &&
      part().columns == other.part().columns &&
      heavy_scalars(*module_, part()).size() + heavy_scalars(*module_, other.part()).size() <= 2;
  const bool are_elementwise =
      has_many_rows_of(kLongestRowOfOneThread) && other.has_many_rows_of(1) &&
      other.columns() == 1 && kernel.rows == other.kernel.rows &&
      kernel.condition == other.kernel.condition &&
      scalar_count(*module_, part()) + scalar_count(*module_, other.part()) <= kMostMergedScalars;
  const auto touches = [](const Group& a, const Group& b) {
    return std::ranges::any_of(a.part().stores, [&](const Store& s) {
      return b.writes(s.buffer) || contains(b.read_, s.buffer);
    });
  };
  return (are_gemms || are_elementwise) && !touches(*this, other) && !touches(other, *this);
}

void Group::absorb(const Group& other) {
  part().stores.insert(part().stores.end(), other.part().stores.begin(), other.part().stores.end());
  for (const BufferId buffer : other.read_) push_unique(read_, buffer);
  std::ranges::copy(other.partial_stores_, std::back_inserter(partial_stores_));
  kernel.inherit(other.kernel);
}

}  // namespace flyback::schedule

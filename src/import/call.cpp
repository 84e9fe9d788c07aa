#include "import/call.h"

#include "base/error.h"
#include "base/util.h"

namespace flyback::import {
namespace {

bool depends_on_data(Expr formula, const Context& context) {
  if (formula.is_constant()) return false;  // As most are, and the arguments may be thousands.
  const std::vector<Expr> given = context.graph().signature.sizes();
  return !std::ranges::all_of(sizes_in(formula), [&](Expr size) { return contains(given, size); });
}

/// `agrees` compares a result's shape with its record. Once an assertion fixes a size from the
/// data, PyTorch records that number and folds the assertion away.
void assume_recorded_shape(Expr agrees, const Context& context) {
  if (depends_on_data(agrees, context) && context.undefined_sizes(agrees).empty())
    context.require(agrees, "a size that depends on the data is not the one that the trace fixed");
  else
    context.assume(agrees, "a result has the shape that it recorded");
}

/// Bool, integer or floating.
int category(DType dtype) { return is_float(dtype) ? 2 : dtype == DType::Bool ? 0 : 1; }

/// `value` with the axes of `shape`, when they differ only in unit axes and in how sizes are
/// spelled.
std::optional<Value> relabel(Value value, const Shape& shape, const Context& context) {
  Expr agrees = 1;
  Indices indices(value.shape().size());
  const Indices axes = axes_of(shape);
  size_t next = 0;
  const auto skip_units = [&] {
    while (next < shape.size() && shape[next] == 1) ++next;
  };
  for (int axis = 0; axis < value.rank(); ++axis) {
    const Expr size = value.size(axis);
    if (size == 1) continue;
    skip_units();
    if (next == shape.size()) return std::nullopt;
    if (size != shape[next] && size.is_constant() && shape[next].is_constant()) return std::nullopt;
    agrees = agrees * equal(size, shape[next]);
    indices[axis] = axes[next++];
  }
  skip_units();
  if (next < shape.size()) return std::nullopt;
  assume_recorded_shape(agrees, context);
  return graph::reindex(value, {shape, {indices}});
}

/// The lowest and highest value of an index, if it moves evenly along each axis of `shape`.
std::optional<std::pair<Expr, Expr>> reach_of(Expr index, const Shape& shape) {
  const Expr first = at_indices(index, Indices(shape.size()));
  Expr low = first, high = first, even = first;
  for (const Expr axis : axes_of(shape)) {
    if (!index.uses(axis->indices)) continue;
    const Expr step = at_indices(replaced(index, axis, 1), Indices(shape.size())) - first;
    even = even + step * axis;
    low = low + min(step, 0) * (shape[axis->value] - 1);
    high = high + max(step, 0) * (shape[axis->value] - 1);
  }
  return even == index && first->indices == 0 ? std::optional(std::pair(low, high)) : std::nullopt;
}

/// Assumes that a result of the shape `own` can be broadcast to the one in the record.
void assume_broadcasts(const Shape& own, const Shape& recorded, const Context& context) {
  for (size_t back = 1; back <= std::min(own.size(), recorded.size()); ++back) {
    const Expr size = own[own.size() - back];
    if (size != 1) assume_recorded_shape(equal(size, recorded[recorded.size() - back]), context);
  }
}

void assume_possible(const Shape& recorded, const Context& context) {
  for (const Expr size : recorded) context.assume(non_negative(size), "no size is negative");
}

/// The length and stride of each run of axes that steps evenly through memory. They are numbers, as
/// at the trace, since only its guards make some formulas equal.
std::vector<std::pair<int64_t, int64_t>> runs_of(const TensorSpec& spec) {
  std::vector<std::pair<int64_t, int64_t>> runs;
  for (size_t axis = 0; axis < spec.shape.size(); ++axis) {
    const int64_t length = spec.shape[axis].hint(), stride = spec.strides[axis].hint();
    if (length == 1) continue;
    if (runs.empty() || Expr(length) * stride != runs.back().second) runs.emplace_back(1, 0);
    runs.back() = {runs.back().first * length, stride};
  }
  return runs;
}

}  // namespace

const Shape& require_axes(const Shape& shape, size_t least) {
  if (shape.size() < least)
    fail("it needs {} dimensions or more, but has the shape [{}]", least, join(shape));
  return shape;
}

int wrap_axis(int64_t axis, int rank) {
  const int count = std::max(rank, 1);
  if (axis < -count || axis >= count) fail("a {}-d tensor has no dimension {}", rank, axis);
  return static_cast<int>(axis < 0 ? axis + count : axis);
}

int64_t static_value(Expr size) {
  if (!size.is_constant()) unsupported("the size {} must be static here", size);
  return size->value;
}

Value Context::random_key() {
  std::vector<Parameter>& parameters = graph_->signature.parameters;
  if (seed_parameter_ < 0) {
    seed_parameter_ = static_cast<int>(parameters.size());
    parameters.push_back({.name = "seed", .role = Role::SeedTensor, .spec = {DType::I64}});
  }
  const Value seed = graph_->add(graph::Input{seed_parameter_}, {}, {{DType::I64, {}}});
  return seed ^ static_cast<int64_t>(hash_combine(0, ++draws_));
}

std::vector<Expr> Context::undefined_sizes(Expr formula) const {
  std::vector<Expr> sizes = sizes_in(formula);
  std::erase_if(sizes, [&](Expr size) { return contains(defined_, size); });
  return sizes;
}

void Context::define_sizes(Expr formula) {
  for (const Expr size : undefined_sizes(formula)) defined_.push_back(size);
}

Expr Context::new_size(int64_t low, int64_t high) {
  return Expr::size(text("read{}", new_sizes_++), low, high, 64);
}

Expr Context::read_size(Value value, Expr formula) {
  const std::vector<Expr> undefined = undefined_sizes(formula);
  value = graph::reshape(value, {});
  if (undefined.empty()) {
    require(equals(cast(value, DType::I64), graph::iota(*graph_, formula, DType::I64)));
  } else if (undefined == std::vector{formula}) {
    graph_->add(graph::Read{formula}, {value}, {});
    define_sizes(formula);
  } else {
    unsupported("cannot work out the size {} from the data", formula);
  }
  return formula;
}

void Context::require(Value condition) const {
  if (uniform_number(condition) != Number(1)) graph::map(Op::Assert, {condition});
}

void Context::require(Expr condition, std::string message) const {
  graph_->require(condition, std::move(message));
}

Value Context::values_for(Value keys, Value values) const {
  const Expr length = require_axes(keys.shape(), 2).end()[-2];
  if (require_axes(values.shape(), 2).end()[-2] == length) return values;
  require(equal(values.size(-2), length), "an attention's keys and values differ in length");
  return graph::slice(values, -2, 0, length);
}

void Context::assume(Expr condition, std::string_view what) const {
  if (caller_checks_guards || condition.is_constant()) return;
  // What PyTorch assumes of a size from the data, it asserts in the graph.
  if (!depends_on_data(condition, *this))
    require(condition, text("the model was traced for larger sizes, for which {}", what));
}

void Context::assume_inside(const Shape& source, const graph::View& view) const {
  if (caller_checks_guards || defined_.empty() || view.map.guard != 1) return;
  for (size_t axis = 0; axis < source.size(); ++axis) {
    if (view.map.indices.at(axis).uses(~uint64_t{0} << graph::kFirstLookup)) continue;  // Checked.
    const auto reach = reach_of(view.map.indices[axis], view.shape);
    const Expr fits = reach ? non_negative(reach->first) * less(reach->second, source[axis])
                            : less(0, source[axis]);
    if (fits != 1)
      assume(max(fits, less(element_count(view.shape), 1)), "an operator stays inside its input");
  }
}

const Argument& Call::operator[](Name name) const {
  static const Argument none;
  const auto found =
      std::ranges::find(arguments_, name, [](const auto& a) { return Name(a.first); });
  return found == arguments_.end() ? none : found->second;
}

const Argument& Call::at(size_t position) const {
  if (position >= arguments_.size()) fail("argument {} is missing", position + 1);
  return arguments_[position].second;
}

template <class T>
const T& Call::get(const Argument& argument, Name name, std::string_view kind) const {
  const T* found = argument.as<T>();
  if (found == nullptr) unsupported("its argument '{}' must be {}", name, kind);
  return *found;
}

const Tensor& Call::self_tensor() const { return get<Tensor>(at(0), "self", "a tensor"); }
Value Call::tensor(Name name) const { return get<Tensor>((*this)[name], name, "a tensor").read(); }

Value Call::tensor_at(size_t position) const {
  return get<Tensor>(at(position), "operand", "a tensor").read();
}

std::vector<Value> Call::tensors(Name name) const {
  return mapped(get<Arguments>((*this)[name], name, "a list"), [&](const Argument& item) {
    return item.is_none() ? Value() : get<Tensor>(item, name, "a list of tensors").read();
  });
}

Expr Call::size(Name name, std::optional<Expr> otherwise) const {
  return !has(name) && otherwise ? *otherwise : get<Expr>((*this)[name], name, "an integer");
}

Shape Call::sizes(Name name, Shape otherwise, size_t count) const {
  Shape found;
  if (const auto* list = (*this)[name].as<Arguments>()) {
    found = mapped(*list, [&](const Argument& item) { return get<Expr>(item, name, "integers"); });
  } else if (has(name)) {
    found = {size(name)};
  }
  if (found.empty()) found = std::move(otherwise);
  if (found.size() == 1 && count > 1) found.resize(count, found[0]);
  if (found.size() < count) fail("its argument '{}' needs {} integers", name, count);
  return found;
}

int64_t Call::integer(Name name, std::optional<int64_t> otherwise) const {
  return static_value(size(name, otherwise));
}

double Call::real(Name name, std::optional<double> otherwise) const {
  const Argument& argument = (*this)[name];
  if (argument.is_none() && otherwise) return *otherwise;
  if (const auto* truth = argument.as<bool>()) return *truth ? 1 : 0;
  if (const auto* whole = argument.as<Expr>()) return static_cast<double>(static_value(*whole));
  return get<double>(argument, name, "a constant number");
}

bool Call::flag(Name name, bool otherwise) const { return real(name, otherwise ? 1 : 0) != 0; }

std::string Call::word(Name name, std::string otherwise) const {
  if (has(name)) return get<std::string>((*this)[name], name, "a string");
  return otherwise;
}

int Call::axis(Name name, int rank, std::optional<int64_t> otherwise) const {
  return wrap_axis(integer(name, otherwise), rank);
}

std::vector<int> Call::axes(Name name, int rank) const {
  const Shape listed = sizes(name);
  if (listed.empty() || rank == 0) return sequence(rank);
  return mapped(listed, [&](Expr axis) { return wrap_axis(static_value(axis), rank); });
}

Value Call::operand(const Argument& argument, DType dtype) const {
  const DType wide = widened(dtype);
  if (const auto* real = argument.as<double>()) return constant(*real, wide);
  if (const auto* truth = argument.as<bool>()) return constant(int64_t{*truth}, wide);
  if (const auto* whole = argument.as<Expr>()) return cast(formula(*whole), wide);
  if (const auto* later = argument.as<RuntimeFloat>()) return cast(later->value, wide);
  const auto& tensor = get<Tensor>(argument, "operand", "a tensor or a number");
  const int parameter = tensor.storage().parameter;
  const bool is_number = parameter >= 0 && graph().signature.parameters[parameter].is_by_value();
  return cast(tensor.read(), is_number ? wide : dtype);
}

Value Call::operand(Name name, DType dtype, std::optional<double> otherwise) const {
  return !has(name) && otherwise ? constant(*otherwise, widened(dtype))
                                 : operand((*this)[name], dtype);
}

DType Call::common_dtype(const std::vector<const Argument*>& operands) const {
  std::array<std::optional<DType>, 3> by_standing;  // Tensors, 0-d tensors, numbers.
  for (const Argument* argument : operands) {
    if (argument->is_none()) continue;
    const auto* tensor = argument->as<Tensor>();
    const DType dtype = tensor != nullptr                 ? tensor->layout().spec.dtype
                        : argument->as<bool>() != nullptr ? DType::Bool
                        : argument->as<Expr>() != nullptr ? DType::I64
                                                          : DType::F32;
    std::optional<DType>& held = by_standing[tensor == nullptr         ? 2
                                             : tensor->shape().empty() ? 1
                                                                       : 0];
    held = promote(held.value_or(dtype), dtype);
  }
  std::optional<DType> common;
  for (const std::optional<DType> dtype : by_standing) {
    if (dtype && (!common || category(*dtype) > category(*common))) common = dtype;
  }
  return common.value_or(DType::F32);
}

Value Call::constant(Number number, DType dtype, Shape shape) const {
  return graph::fill(graph(), number, dtype, std::move(shape));
}

Value Call::formula(Expr formula, DType dtype, Shape shape) const {
  return graph::iota(graph(), formula, dtype, std::move(shape));
}

const Layout& Call::layout() const {
  const auto* layout = wants_more() ? std::get_if<Layout>(&expected_[results_.size()]) : nullptr;
  if (layout == nullptr) unsupported("its result {} is not the expected tensor", results_.size());
  return *layout;
}

void Call::give(Value value) {
  if (!wants_more() || expected_[results_.size()].index() == 0) return give_argument({});
  value = cast(value, dtype());
  assume_possible(shape(), context);
  if (element_count(shape()) == 0) value = constant(0, dtype(), shape());
  if (value.shape() != shape()) {
    const std::optional<Value> relabelled = relabel(value, shape(), context);
    if (!relabelled) assume_broadcasts(value.shape(), shape(), context);
    value = relabelled ? *relabelled : expand(value, shape());
  }
  give_argument(Tensor(value, layout()));
}

void Call::give_view(const Tensor& of, const graph::View& view) {
  // For a view at a position from the data, the record has new symbols in place of formulas.
  Layout own = layout();
  Shape& sizes = own.spec.shape;
  for (size_t axis = 0; axis < std::min(sizes.size(), view.shape.size()); ++axis) {
    if (!context.undefined_sizes(sizes[axis]).empty()) sizes[axis] = view.shape[axis];
  }
  // The record's offset also takes no account of a slice that starts before a short tensor does.
  const Expr shift = own.offset - of.layout().offset;
  if (!context.undefined_sizes(shift).empty() ||
      (!context.caller_checks_guards && !shift.is_constant() && !own.is_complex)) {
    const Expr place = offset_of(view.map.indices, of.layout().spec.strides);
    own.offset = of.layout().offset + at_indices(place, Indices(view.shape.size()));
  }
  assume_possible(sizes, context);
  assume_broadcasts(view.shape, sizes, context);
  context.assume_inside(of.shape(), view);
  // The record's spelling of the sizes is the one that later operators use.
  const graph::View respelled = graph::expanded(view.shape, sizes);
  const auto at = [&](Expr index) { return at_indices(index, respelled.map.indices); };
  give_argument(of.viewed({sizes, {mapped(view.map.indices, at)}}, own));
}

void Call::give_view_or_copy(const Tensor& of, const graph::View& view) {
  const TensorSpec& from = of.layout().spec;
  const bool in_place =
      element_count(shape()).hint() == 0 || runs_of(from) == runs_of(layout().spec);
  if (from.dtype == dtype() && in_place) return give_view(of, view);
  give(reindex(of.read(), view));
}

}  // namespace flyback::import

// Operators whose results share their argument's memory.
#include "base/error.h"
#include "base/util.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

/// A Python index into `size` elements, counted from the front.
Expr from_front(Expr index, Expr size) { return index + less(index, 0) * size; }

/// A Python slice bound, clamped to [0, size].
Expr slice_bound(Expr bound, Expr size) {
  constexpr int64_t kFar = int64_t{1} << 60;
  if (bound->low > kFar || bound->high < -kFar) return bound->low > 0 ? size : 0;
  return min(max(from_front(bound, size), 0), size);
}

View sliced_as(const Call& c, const Shape& from, const Shape& to) {
  const int axis = c.axis("dim", static_cast<int>(from.size()), 0);
  const auto* held = c["start"].as<Tensor>();
  const Expr size = from.at(axis), step = c.size("step", 1);
  const Expr given =
      held == nullptr
          ? c.size("start", 0)
          : c.context.read_size(held->read(), c.context.new_size(-size->high, size->high));
  const Expr start = slice_bound(given, size);
  if (c.has("length")) {
    c.context.require(within(from_front(given, size), size - c.size("length") + 1),
                      "an index is out of range");
  }
  const bool is_recorded = c.context.undefined_sizes(to.at(axis)).empty();
  if (is_recorded && c.context.caller_checks_guards)
    return sliced(from, axis, start, to[axis], step);
  const Expr span = max(slice_bound(c.size("end", size), size) - start, 0),
             length = c.size("length", ceil_div(span, step));
  if (is_recorded) c.context.assume(equal(length, to[axis]), "a slice is not cut short");
  return sliced(from, axis, start, is_recorded ? to[axis] : length, step);
}

View selected_as(const Call& c, const Shape& from) {
  const int axis = c.axis("dim", static_cast<int>(from.size()));
  const Expr index = from_front(c.size("index"), from.at(axis));
  c.context.require(within(index, from[axis]), "an index is out of range");
  return selected(from, axis, index);
}

View diagonal_of(const Call& c, const Shape& from, const Shape& to, int usual = 0) {
  const int rank = static_cast<int>(from.size());
  const int first = c.axis("dim1", rank, usual), second = c.axis("dim2", rank, usual + 1);
  const Expr offset = c.size("offset", 0);
  if (first == second) fail("its two dimensions are the same");
  const Indices axes = axes_of(require_axes(to, std::max(rank - 1, 1)));
  auto other = axes.begin();
  return {to, {mapped(sequence(rank), [&](int axis) {
            if (axis != first && axis != second) return *other++;
            return axes.back() + max(axis == first ? -offset : offset, 0);
          })}};
}

View swapped(const Shape& from, int64_t first, int64_t second) {
  const int rank = static_cast<int>(from.size());
  std::vector<int> order = sequence(rank);
  if (rank > 1) std::swap(order[wrap_axis(first, rank)], order[wrap_axis(second, rank)]);
  return permuted(from, order);
}

View moved(const Call& c, const Shape& from) {
  const int rank = static_cast<int>(from.size());
  if (c.sizes("source").empty()) return permuted(from, sequence(rank));
  const std::vector<int> sources = c.axes("source", rank), places = c.axes("destination", rank);
  std::vector<int> order(rank, -1), rest = sequence(rank);
  for (size_t i = 0; i < sources.size(); ++i) order[places.at(i)] = sources[i];
  std::erase_if(rest, [&](int axis) { return contains(sources, axis); });
  auto next = rest.begin();
  if (std::ranges::count(order, -1) != std::ssize(rest)) fail("it names a dimension twice");
  for (int& axis : order) axis = axis < 0 ? *next++ : axis;
  return permuted(from, order);
}

/// Gives consecutive pieces along an axis, each as long as its record says.
void split(Call& c, int axis) {
  const Tensor& self = c.self_tensor();
  for (Expr start = 0; c.wants_more();) {
    const Expr length = c.shape().at(axis);
    c.give_view(self, sliced(self.shape(), axis, start, length));
    start = start + length;
  }
}

/// Where one number says how to split, a short axis gives fewer pieces, and never an empty one.
void split_evenly(Call& c, int axis) {
  split(c, axis);
  const auto* last = c.results().size() > 1 ? c.results().back().as<Tensor>() : nullptr;
  if (last == nullptr || c.at(1).as<Expr>() == nullptr) return;
  c.context.assume(max(less(0, last->shape().at(axis)), less(c.self_tensor().shape().at(axis), 1)),
                   "a split has as many pieces");
}

View squeezed(Call& c, const Shape& from) {
  for (const int axis : c.axes("dim", static_cast<int>(from.size())))
    c.context.assume(1 - equal(from[axis], 1), "a dynamic dimension is not squeezed");
  return reshaped(from, c.shape());
}

/// As `split`, but pieces begin at the listed indices, which may also go backwards.
void split_at(Call& c, int axis) {
  if (c.at(1).as<Tensor>() != nullptr) unsupported("its sizes depend on the data");
  if (c.at(1).as<Arguments>() == nullptr) return split(c, axis);
  const Tensor& self = c.self_tensor();
  Shape starts = c.sizes("indices");
  starts.insert(starts.begin(), 0);
  for (const Expr start : starts) {
    const Expr first = slice_bound(start, self.shape().at(axis));
    c.give_view(self, sliced(self.shape(), axis, first, c.shape().at(axis)));
  }
}

View strided(const Call& c, const Tensor& of) {
  const Layout& storage = of.storage().layout;
  const Shape shape = c.sizes("size"), strides = c.sizes("stride");
  if (shape.size() != strides.size()) fail("it needs one stride for each size");
  const Expr offset = c.size("storage_offset", of.layout().offset), span = span_of(shape, strides);
  const View view = strided_view(storage, shape, strides, offset);
  const Expr fits = within(offset - storage.offset, element_count(storage.spec.shape) - span + 1);
  c.context.require(max(fits, less(span, 1)), "the strides reach outside the tensor");
  return view;
}

/// The memory from the tensor's first element on, in another shape. What is new is zero.
Value resized(const Call& c) {
  const Tensor& self = c.self_tensor();
  const Layout& storage = self.storage().layout;
  if (self.layout().spec == c.layout().spec) return self.read();
  const Expr held = element_count(storage.spec.shape);
  const Value memory =
      reindex(self.storage().read(), strided_view(storage, {held}, {1}, storage.offset));
  const Expr place = offset_of(axes_of(c.shape()), c.layout().spec.strides);
  return reindex_padded(memory, c.shape(), {place + self.layout().offset - storage.offset});
}

void resize_in_place(Call& c) {
  const Tensor& self = c.self_tensor();
  if (self.layout().spec == c.layout().spec) return c.give_argument(self);
  if (self.storage().parameter >= 0) unsupported("it changes the shape of an input or a weight");
  c.give(resized(c));
  if (element_count(self.storage().layout.spec.shape) != 0)
    self.storage().aliased_unseen = c.results()[0].as<Tensor>()->storage().aliased_unseen = true;
}

void view(Call& c) {
  const Tensor& self = c.self_tensor();
  if (self.layout().spec.dtype == c.dtype())
    return c.give_view(self, reshaped(self.shape(), c.shape()));
  c.give_argument(self.reinterpreted(c.layout()));
}

/// For operators that take a list of tensors, and return a view of each.
void view_each(Call& c, const std::function<View(const Shape&)>& view_of) {
  const auto* list = c.at(0).as<Arguments>();
  for (const Argument& item : list != nullptr ? *list : Arguments{c.at(0)}) {
    const auto* tensor = item.as<Tensor>();
    if (tensor == nullptr) fail("it needs tensors");
    c.give_view(*tensor, view_of(tensor->shape()));
  }
}

}  // namespace

void add_views(Operators& ops) {
  const auto rank_of = [](const Call& c) {
    return static_cast<int>(c.self_tensor().shape().size());
  };
  ops.define("view", view);
  ops.add_view(
      "_unsafe_view view_as unflatten unsqueeze alias detach data lift lift_fresh positive "
      "real conj "
      "_conj resolve_conj resolve_neg conj_physical _reshape_alias prims.view_of prims.squeeze "
      "prims.split_dim prims.collapse_view",
      [](Call& c, const Shape& from) { return reshaped(from, c.shape()); });
  ops.add_view("squeeze", squeezed);
  ops.define("reshape reshape_as flatten ravel contiguous type_as to", [](Call& c) {
    if (c.flag("copy")) return c.give(c.self());
    c.give_view_or_copy(c.self_tensor(), reshaped(c.self_tensor().shape(), c.shape()));
  });
  ops.add_view("expand expand_as broadcast_to",
               [](Call& c, const Shape& from) { return expanded(from, c.shape()); });
  ops.add_view("prims.broadcast_in_dim", [](Call& c, const Shape& from) {
    const Indices axes = axes_of(c.shape());
    const Shape places = c.sizes("broadcast_dimensions");
    return View{c.shape(), {mapped(sequence(from.size()), [&](int axis) {
                  return from[axis] == 1 ? 0 : axes.at(static_value(places.at(axis)));
                })}};
  });
  ops.add_view("permute", [=](Call& c, const Shape& from) {
    return permuted(from, c.axes("dims", rank_of(c)));
  });
  ops.add_view("transpose swapdims", [](Call& c, const Shape& from) {
    return swapped(from, c.integer("dim0"), c.integer("dim1"));
  });
  ops.add_view("swapaxes", [](Call& c, const Shape& from) {
    return swapped(from, c.integer("axis0"), c.integer("axis1"));
  });
  ops.add_view("t mT mH matrix_H adjoint",
               [](Call&, const Shape& from) { return swapped(from, -1, -2); });
  ops.add_view("numpy_T", [](Call&, const Shape& from) {
    std::vector<int> order = sequence(from.size());
    std::ranges::reverse(order);
    return permuted(from, order);
  });
  ops.add_view("movedim moveaxis", moved);
  ops.add_view("slice narrow",
               [](Call& c, const Shape& from) { return sliced_as(c, from, c.shape()); });
  ops.add_view("select", selected_as);
  ops.add_view("diagonal",
               [](Call& c, const Shape& from) { return diagonal_of(c, from, c.shape()); });
  ops.add_view("linalg_diagonal",
               [](Call& c, const Shape& from) { return diagonal_of(c, from, c.shape(), -2); });
  ops.add("resize resize_as", resized);
  ops.define("resize_ resize_as_", resize_in_place);
  ops.add_view("unfold", [=](Call& c, const Shape& from) {
    Indices indices = axes_of(require_axes(c.shape(), from.size() + 1));
    const Expr inside = indices.back();
    indices.pop_back();
    if (!from.empty()) {
      const int axis = c.axis("dimension", rank_of(c));
      c.context.assume(non_negative(from[axis] - c.shape().back()), "a window fits");
      Expr& index = indices[axis];
      index = index * c.size("step") + inside;
    }
    return View{c.shape(), {indices}};
  });
  ops.define("as_strided",
             [](Call& c) { c.give_view(c.self_tensor().whole(), strided(c, c.self_tensor())); });

  ops.define("split split_with_sizes chunk unsafe_split unsafe_chunk unsafe_split_with_sizes",
             [=](Call& c) { split_evenly(c, c.axis("dim", rank_of(c), 0)); });
  ops.define("tensor_split", [=](Call& c) { split_at(c, c.axis("dim", rank_of(c), 0)); });
  ops.define("vsplit", [](Call& c) { split_at(c, 0); });
  ops.define("hsplit", [=](Call& c) { split_at(c, rank_of(c) == 1 ? 0 : 1); });
  ops.define("dsplit", [](Call& c) { split_at(c, 2); });
  ops.define("unbind", [=](Call& c) {
    const Tensor& self = c.self_tensor();
    for (int i = 0; c.wants_more(); ++i)
      c.give_view(self, selected(self.shape(), c.axis("dim", rank_of(c), 0), i));
  });
  ops.define("atleast_1d atleast_2d atleast_3d", [](Call& c) {
    view_each(c, [&](const Shape& from) { return reshaped(from, c.shape()); });
  });
  ops.define("broadcast_tensors", [](Call& c) {
    view_each(c, [&](const Shape& from) { return expanded(from, c.shape()); });
  });
  ops.define("meshgrid", [](Call& c) {
    view_each(c, [&](const Shape& from) {
      size_t axis = c.results().size();
      if (c.word("indexing") == "xy" && axis < 2 && c.shape().size() > 1) axis = 1 - axis;
      return View{c.shape(), {Indices(from.size(), axes_of(c.shape()).at(axis))}};
    });
  });

  // The pure forms of writing into a view.
  const auto written = [](const Call& c, const View& view) {
    return scatter(c.self(), expand(c.tensor("src"), view.shape), {view.map});
  };
  ops.add("slice_scatter",
          [=](Call& c) { return written(c, sliced_as(c, c.shape(), c.tensor("src").shape())); });
  ops.add("select_scatter", [=](Call& c) { return written(c, selected_as(c, c.shape())); });
  ops.add("diagonal_scatter",
          [=](Call& c) { return written(c, diagonal_of(c, c.shape(), c.tensor("src").shape())); });
  ops.add("as_strided_scatter", [](Call& c) {
    const Tensor& self = c.self_tensor();
    const Value changed = scatter(self.storage().read(), c.tensor("src"), {strided(c, self).map});
    const Layout& layout = self.layout();
    return reindex(changed, strided_view(self.storage().layout, self.shape(), layout.spec.strides,
                                         layout.offset));
  });
}

}  // namespace flyback::import

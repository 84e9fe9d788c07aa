// Convolutions, as GEMMs whose A is a window over the input.
#include "base/error.h"
#include "base/util.h"
#include "graph/reducing.h"
#include "graph/windows.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

using Axes = std::vector<Window::Axis>;

/// Without their sizes and positions.
Axes axes_from(const Call& c, const Shape& kernel) {
  const size_t rank = kernel.size();
  const bool is_named = c["padding"].as<std::string>() != nullptr;
  const Shape stride = c.sizes("stride", {1}, rank), dilation = c.sizes("dilation", {1}, rank),
              padding = is_named ? Shape(rank, 0) : c.sizes("padding", {0}, rank);
  return mapped(sequence(rank), [&](int i) {
    const Expr both =
        is_named && c.word("padding") == "same" ? dilation[i] * (kernel[i] - 1) : 2 * padding[i];
    return Window::Axis{.taps = kernel[i],
                        .stride = stride[i],
                        .dilation = dilation[i],
                        .padding = both / 2,
                        .padding_after = both - both / 2};
  });
}

/// Convolves, adds the bias and rounds. The result is [groups, pixels, N], where N may hold the
/// group's `outputs` several times.
Value convolved(const Call& c, Value x, Value filters, const Window& window, Expr outputs) {
  Value y = convolve(x, filters, window, c.context.tf32_convolutions);
  if (c.has("bias")) {
    const Value bias = reshape(cast(c.tensor("bias"), c.dtype()), {filters.size(0), outputs});
    y = y + reindex(bias, with_size(y.shape(), 1, 1),
                    [&](const Indices& at) { return Indices{at[0], at[2] % outputs}; });
  }
  return cast(y, c.dtype());
}

bool has_phases(const Window::Axis& axis) {
  return axis.dilation == 1 && is_static(std::array{axis.taps, axis.stride, axis.padding}) &&
         axis.stride->value <= axis.taps->value;
}

/// The phases of an axis from `first` on that have equally many taps.
struct Phases {
  Expr first, count, taps;
};

/// With `o + padding = q * stride + phase`, pixel `o` of a transposed convolution is the sum over
/// `j` of `x[q - j] * weight[phase + stride * j]`. That is a plain convolution with a set of output
/// channels for each phase, and then a pixel shuffle. The pixels of other phases are 0.
Value convolve_phases(const Call& c, Value x, Value weight, const Window& whole,
                      const std::vector<Phases>& phases) {
  const Expr outputs = weight.size(1), groups = c.size("groups", 1);
  Window window{.images = whole.images, .channels = whole.channels};
  for (const int i : sequence(phases.size())) {
    const Window::Axis& axis = whole.axes[i];
    const Expr first = axis.padding / axis.stride,
               positions = (axis.positions - 1 + axis.padding) / axis.stride - first + 1;
    window.axes.push_back({.size = axis.size,
                           .positions = positions,
                           .taps = phases[i].taps,
                           .padding = phases[i].taps - 1 - first,
                           .padding_after = positions + first - axis.size});
  }
  Shape columns = mapped(phases, [](const Phases& each) { return each.count; });
  columns.push_back(outputs);
  const Expr k = window.channels * element_count(along_axes(window, &Window::Axis::taps));
  const Value filters =
      reindex(weight, {groups, element_count(columns), k}, [&](const Indices& at) {
        const Indices column = unflatten(at[1], columns), tap = channel_and_tap(window, at[2]);
        Indices indices = {at[0] * window.channels + tap[0], column.back()};
        for (const int i : sequence(phases.size())) {
          indices.push_back(phases[i].first + column[i] +
                            whole.axes[i].stride * (phases[i].taps - 1 - tap[i + 1]));
        }
        return indices;
      });

  Shape shape = along_axes(whole, &Window::Axis::positions),
        pixels = along_axes(window, &Window::Axis::positions);
  shape.insert(shape.begin(), {window.images, groups * outputs});
  pixels.insert(pixels.begin(), window.images);
  const Indices at = axes_of(shape);
  Indices pixel = {at[0]}, column;
  Expr is_own = 1;
  for (const int i : sequence(phases.size())) {
    const Expr stride = whole.axes[i].stride, spread = at[i + 2] + whole.axes[i].padding % stride,
               phase = spread % stride - phases[i].first;
    pixel.push_back(spread / stride);
    column.push_back(phases[i].count == 1 ? 0 : phase);
    is_own = is_own * within(phase, phases[i].count);
  }
  column.push_back(at[1] % outputs);
  const Indices place = {at[1] / outputs, offset_of(pixel, contiguous_strides(pixels)),
                         offset_of(column, contiguous_strides(columns))};
  return reindex(convolved(c, x, filters, window, outputs), {shape, {place, is_own}});
}

/// A transposed convolution without its zeros. Where an axis's stride does not divide its taps,
/// the first phases have one tap more, and so are a convolution of their own.
Value convolve_by_phases(const Call& c, Value x, Value weight, const Window& whole,
                         const std::vector<Phases>& chosen = {}) {
  if (chosen.size() == whole.axes.size()) return convolve_phases(c, x, weight, whole, chosen);
  const auto with = [&](const Phases& next) {
    std::vector<Phases> longer = chosen;
    longer.push_back(next);
    return convolve_by_phases(c, x, weight, whole, longer);
  };
  const Window::Axis& axis = whole.axes[chosen.size()];
  const Expr taps = axis.taps / axis.stride, rest = axis.taps % axis.stride;
  const Value last = with({rest, axis.stride - rest, taps});
  return rest == 0 ? last : with({0, rest, taps + 1}) + last;
}

Value convolution(const Call& c, bool transposed) {
  Value x = cast(c.self(), c.dtype());
  const Value weight = cast(c.tensor("weight"), c.dtype());
  for (const Shape& shape : {weight.shape(), c.shape()})
    require_axes(shape, std::max(weight.rank() - 1, 2));
  if (x.rank() < weight.rank()) x = unsqueeze(x, 0);
  // Without any, eager's result has no output channels either, whatever the weight's shape.
  if (x.size(1) != 0) c.context.assume(less(0, x.size(1)), "a convolution has input channels");
  const Shape kernel(weight.shape().begin() + 2, weight.shape().end());
  const Expr groups = c.size("groups", 1), inputs = x.size(1) / groups;
  const Expr outputs = transposed ? weight.size(1) : weight.size(0) / groups;
  Shape pixels(c.shape().end() - std::ssize(kernel), c.shape().end());
  Window window{x.size(0), inputs, axes_from(c, kernel), transposed};
  for (const int i : sequence(kernel.size())) {
    c.context.assume(less(0, pixels[i]), "a window fits");
    window.axes[i].size = x.shape().at(i + 2);
    window.axes[i].positions = pixels[i];
  }
  if (transposed && inputs != 1 && std::ranges::all_of(window.axes, has_phases))
    return convolve_by_phases(c, x, weight, window);

  const Shape shape = {groups, outputs, inputs * element_count(kernel)};
  const Value filters = reindex(weight, shape, [&](const Indices& at) {
    Indices indices = channel_and_tap(window, at[2]);
    indices.insert(indices.begin() + (transposed ? 1 : 0), at[1]);
    indices[0] = indices[0] + at[0] * (transposed ? inputs : outputs);
    return indices;
  });
  pixels.insert(pixels.begin(), x.size(0));
  pixels.push_back(groups * outputs);
  const Value y = convolved(c, x, filters, window, outputs);
  return move_axis(reshape(move_axis(y, 0, 1), pixels), -1, 1);
}

/// The windows that fit along the two `sides` of an image.
Axes axes_over(const Call& c, std::span<const Expr> sides) {
  const Shape kernel = c.sizes("kernel_size", {}, 2);
  if (kernel.size() != 2) fail("its argument 'kernel_size' needs 2 integers");
  Axes axes = axes_from(c, kernel);
  for (const int i : sequence(2)) {
    Window::Axis& axis = axes[i];
    axis.size = sides[i];
    axis.positions =
        (sides[i] + 2 * axis.padding - axis.dilation * (axis.taps - 1) - 1) / axis.stride + 1;
  }
  return axes;
}

Value image_to_columns(const Call& c) {
  const Value x = c.self();
  const Axes axes = axes_over(c, std::span(require_axes(x.shape(), 3)).last(2));
  const Indices at = axes_of(require_axes(c.shape(), 2));
  const Indices tap = unflatten(at.end()[-2], {x.size(-3), axes[0].taps, axes[1].taps});
  const Indices position = unflatten(at.back(), {axes[0].positions, axes[1].positions});
  Indices indices(at.begin(), at.end() - 2);
  indices.push_back(tap[0]);
  for (const int i : sequence(2))
    indices.push_back(tapped_pixel(axes[i], false, position[i], tap[i + 1]).first);
  return reindex_padded(x, c.shape(), indices);
}

/// Along one axis, the windows that may cover a pixel. They are counted by their taps or by their
/// positions, whichever are fewer.
struct Covering {
  explicit Covering(const Window::Axis& axis)
      : axis(axis), windows(ceil_div(axis.dilation * (axis.taps - 1) + 1, axis.stride)) {}

  bool is_by_taps() const { return axis.taps.hint() <= windows.hint(); }
  Expr count() const { return is_by_taps() ? axis.taps : windows; }
  /// The tap and the position of the i-th window, and whether there is one.
  std::array<Expr, 3> operator()(Expr pixel, Expr i) const {
    const Expr padded = pixel + axis.padding, inside = padded % axis.stride + i * axis.stride;
    if (!is_by_taps()) {
      const Expr tap = inside / axis.dilation, position = padded / axis.stride - i;
      return {tap, position,
              less(tap, axis.taps) * less(inside % axis.dilation, 1) *
                  within(position, axis.positions)};
    }
    const Expr start = padded - i * axis.dilation, position = start / axis.stride;
    return {i, position, within(position, axis.positions) * less(start % axis.stride, 1)};
  }

  Window::Axis axis;
  Expr windows;
};

/// Each pixel sums the taps that cover it.
Value columns_to_image(const Call& c) {
  const Axes axes = axes_over(c, std::span(require_axes(c.shape(), 3)).last(2));
  const Covering down(axes[0]), across(axes[1]);
  Shape shape = c.shape();
  shape.push_back(down.count() * across.count());
  const Indices at = axes_of(shape), which = unflatten(at.back(), {down.count(), across.count()});
  const auto [tap_y, y, has_y] = down(at.end()[-3], which[0]);
  const auto [tap_x, x, has_x] = across(at.end()[-2], which[1]);
  Indices indices(at.begin(), at.end() - 4);
  indices.push_back((at.end()[-4] * axes[0].taps + tap_y) * axes[1].taps + tap_x);
  indices.push_back(y * axes[1].positions + x);
  return sum(reindex(c.self(), {shape, {indices, has_y * has_x}}));
}

}  // namespace

void add_convolutions(Operators& ops) {
  ops.add("convolution _convolution conv1d conv2d conv3d",
          [](Call& c) { return convolution(c, c.flag("transposed")); });
  ops.add("conv_transpose1d conv_transpose2d conv_transpose3d",
          [](Call& c) { return convolution(c, true); });
  ops.add("im2col", image_to_columns);
  ops.add("col2im", columns_to_image);
}

}  // namespace flyback::import

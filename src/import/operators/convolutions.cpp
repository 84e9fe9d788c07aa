// Convolutions, as products whose left operand is an index formula over the input.
#include "base/error.h"
#include "base/util.h"
#include "graph/products.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

struct Geometry {
  Shape kernel, stride, padding, dilation;
  bool transposed = false;

  /// The input position that a tap of an output position reads, and whether there is one.
  std::pair<Expr, Expr> source(size_t axis, Expr position, Expr tap, Expr size) const {
    if (!transposed) {
      const Expr index = position * stride[axis] + tap * dilation[axis] - padding[axis];
      return {index, within(index, size)};
    }
    const Expr spread = position + padding[axis] - tap * dilation[axis],
               index = spread / stride[axis];
    return {index, within(index, size) * less(spread % stride[axis], 1)};
  }
};

Geometry geometry_of(const Call& c, Shape kernel, bool transposed) {
  const size_t rank = kernel.size();
  Geometry g{std::move(kernel), c.sizes("stride", {1}, rank), Shape(rank, 0),
             c.sizes("dilation", {1}, rank), transposed};
  if (c["padding"].as<std::string>() == nullptr) {
    g.padding = c.sizes("padding", {0}, rank);
  } else if (c.word("padding") == "same") {
    for (size_t i = 0; i < rank; ++i) g.padding[i] = g.dilation[i] * (g.kernel[i] - 1) / 2;
  }
  return g;
}

Value convolve(const Call& c, bool transposed) {
  Value x = cast(c.self(), c.dtype());
  const Value weight = cast(c.tensor("weight"), c.dtype());
  for (const Shape& shape : {weight.shape(), c.shape()})
    require_axes(shape, std::max(weight.rank() - 1, 2));
  if (x.rank() < weight.rank()) x = unsqueeze(x, 0);
  const size_t rank = weight.shape().size() - 2;
  const Geometry g = geometry_of(c, {weight.shape().begin() + 2, weight.shape().end()}, transposed);
  const Expr groups = c.size("groups", 1), inputs = x.size(1) / groups;
  const Expr outputs = transposed ? weight.size(1) : weight.size(0) / groups;
  Shape pixels(c.shape().end() - static_cast<ptrdiff_t>(rank), c.shape().end());
  for (const Expr side : pixels) c.context.assume(less(0, side), "a window fits");
  pixels.insert(pixels.begin(), x.size(0));

  // The product's depth runs over channels and taps. Channels go innermost where they fill vectors.
  const bool channels_last = symbolic::divides(8, inputs);
  Shape depth = g.kernel;
  depth.insert(depth.begin(), inputs);
  std::vector<int> order = sequence(depth.size());
  if (channels_last) {
    std::ranges::rotate(order, order.begin() + 1);
    x = move_axis(stage(move_axis(x, 1, -1)), -1, 1);
  }

  const Shape left = {groups, element_count(pixels), element_count(depth)};
  const Indices at = axes_of(left), pixel = unflatten(at[1], pixels),
                tap = unflatten(at[2], depth, order);
  IndexMap patches{{pixel[0], at[0] * inputs + tap[0]}};
  for (size_t i = 0; i < rank; ++i) {
    const auto [index, exists] = g.source(i, pixel[i + 1], tap[i + 1], x.shape().at(i + 2));
    patches.indices.push_back(index);
    patches.guard = patches.guard * exists;
  }
  Value filters = reindex(weight, with_size(left, 1, outputs), [&](const Indices& own) {
    Indices indices = tap;
    indices.insert(indices.begin() + (transposed ? 1 : 0), own[1]);
    indices[0] = indices[0] + own[0] * (transposed ? inputs : outputs);
    return indices;
  });
  if (channels_last) filters = stage(filters);

  Value y = contract(reindex(x, {left, patches}), filters, {.tf32 = c.context.tf32_convolutions});
  if (c.has("bias")) y = y + reshape(cast(c.tensor("bias"), c.dtype()), {groups, 1, outputs});
  pixels.push_back(groups * outputs);
  return move_axis(reshape(move_axis(cast(y, c.dtype()), 0, 1), pixels), -1, 1);
}

Geometry plane_geometry_of(const Call& c, bool transposed) {
  const Shape kernel = c.sizes("kernel_size", {}, 2);
  if (kernel.size() != 2) fail("its argument 'kernel_size' needs 2 integers");
  return geometry_of(c, kernel, transposed);
}

/// How many windows fit along each side of an image.
Shape windows_in(const Geometry& g, std::span<const Expr> sides) {
  return mapped(sequence(2), [&](int i) {
    return (sides[i] + 2 * g.padding[i] - g.dilation[i] * (g.kernel[i] - 1) - 1) / g.stride[i] + 1;
  });
}

Value image_to_columns(const Call& c) {
  const Value x = c.self();
  const Geometry g = plane_geometry_of(c, false);
  const std::span<const Expr> sides = std::span(require_axes(x.shape(), 3)).last(2);
  const Indices at = axes_of(require_axes(c.shape(), 2));
  const Indices tap = unflatten(at.end()[-2], {x.size(-3), g.kernel[0], g.kernel[1]});
  const Indices window = unflatten(at.back(), windows_in(g, sides));
  Indices indices(at.begin(), at.end() - 2);
  indices.push_back(tap[0]);
  for (size_t i = 0; i < 2; ++i)
    indices.push_back(g.source(i, window[i], tap[i + 1], sides[i]).first);
  return reindex_padded(x, c.shape(), indices);
}

/// Each pixel sums the taps that cover it.
Value columns_to_image(const Call& c) {
  const Geometry g = plane_geometry_of(c, true);
  const Shape windows = windows_in(g, std::span(require_axes(c.shape(), 3)).last(2));
  Shape shape = c.shape();
  shape.push_back(element_count(g.kernel));
  const Indices at = axes_of(shape), tap = unflatten(at.back(), g.kernel);
  const auto [y, has_y] = g.source(0, at.end()[-3], tap[0], windows[0]);
  const auto [x, has_x] = g.source(1, at.end()[-2], tap[1], windows[1]);
  Indices indices(at.begin(), at.end() - 4);
  indices.insert(indices.end(), {at.end()[-4] * shape.back() + at.back(), y * windows[1] + x});
  return sum(reindex(c.self(), {shape, {indices, has_y * has_x}}));
}

}  // namespace

void add_convolutions(Operators& ops) {
  ops.add("convolution _convolution conv1d conv2d conv3d",
          [](Call& c) { return convolve(c, c.flag("transposed")); });
  ops.add("conv_transpose1d conv_transpose2d conv_transpose3d",
          [](Call& c) { return convolve(c, true); });
  ops.add("im2col", image_to_columns);
  ops.add("col2im", columns_to_image);
}

}  // namespace flyback::import

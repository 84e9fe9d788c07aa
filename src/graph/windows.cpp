#include "graph/windows.h"

#include "base/util.h"
#include "graph/indexing.h"
#include "graph/products.h"

namespace flyback::graph {

Shape along_axes(const Window& window, Expr Window::Axis::* member) {
  return mapped(window.axes, [&](const Window::Axis& axis) { return axis.*member; });
}

bool is_pointwise(const Window& window) {
  return std::ranges::all_of(window.axes, [](const Window::Axis& axis) {
    return axis.taps == 1 && axis.stride == 1 && axis.padding == 0 && axis.positions == axis.size;
  });
}

std::pair<Expr, Expr> tapped_pixel(const Window::Axis& axis, bool is_transposed, Expr position,
                                   Expr tap) {
  if (!is_transposed) {
    const Expr index = position * axis.stride + tap * axis.dilation - axis.padding;
    return {index, within(index, axis.size)};
  }
  const Expr spread = position + axis.padding - tap * axis.dilation, index = spread / axis.stride;
  return {index, within(index, axis.size) * less(spread % axis.stride, 1)};
}

IndexMap tapped_element(const Window& window, const Indices& place, const Indices& tap) {
  IndexMap map{place};
  for (const int i : sequence(window.axes.size())) {
    const auto [index, exists] =
        tapped_pixel(window.axes[i], window.is_transposed, place[i + 2], tap[i]);
    map.indices[i + 2] = index;
    map.guard = map.guard * exists;
  }
  return map;
}

Indices channel_and_tap(const Window& window, Expr k) {
  Shape depth = along_axes(window, &Window::Axis::taps);
  depth.insert(depth.begin(), window.channels);
  std::vector<int> order = sequence(depth.size());
  if (window.channels_last) std::ranges::rotate(order, order.begin() + 1);
  return unflatten(k, depth, order);
}

Value patches(Value image, const Window& window, Expr groups) {
  Shape pixels = along_axes(window, &Window::Axis::positions);
  pixels.insert(pixels.begin(), window.images);
  const Shape shape = {groups, element_count(pixels),
                       window.channels * element_count(along_axes(window, &Window::Axis::taps))};
  const Indices at = axes_of(shape), tap = channel_and_tap(window, at[2]);
  Indices place = unflatten(at[1], pixels);
  place.insert(place.begin() + 1, at[0] * window.channels + tap[0]);
  return reindex(image, {shape, tapped_element(window, place, {tap.begin() + 1, tap.end()})});
}

Value convolve(Value image, Value filters, const Window& window, bool tf32) {
  // A cast that changes nothing keeps the patches from merging with a view that the image is.
  const Value whole = image.graph().add(Map{Op::Cast}, {image}, {image.type()});
  return contract(patches(whole, window, filters.size(0)), filters,
                  {.window = window, .tf32 = tf32});
}

Value image_of(Value patches) {
  const Value whole = patches.as<Reindex>() != nullptr ? patches.operand(0) : patches;
  return whole.is(Op::Cast) ? whole.operand(0) : Value();
}

}  // namespace flyback::graph

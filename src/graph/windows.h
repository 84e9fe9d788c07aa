// Builds convolutions, which are GEMMs whose A has a `Window`.
#pragma once

#include "graph/graph.h"

namespace flyback::graph {

/// One member of each axis, such as `&Window::Axis::taps`.
Shape along_axes(const Window& window, Expr Window::Axis::* member);
/// Whether each position reads only the pixel at that position.
bool is_pointwise(const Window& window);

/// The pixel that a tap of a position reads along one axis, and whether there is one.
std::pair<Expr, Expr> tapped_pixel(const Window::Axis& axis, bool is_transposed, Expr position,
                                   Expr tap);
/// The image's element for a `place` (the image, the channel and the position) and a tap.
IndexMap tapped_element(const Window& window, const Indices& place, const Indices& tap);
/// The channel, and then the tap along each axis, that `k` stands for.
Indices channel_and_tap(const Window& window, Expr k);

/// `image` as a GEMM's A.
Value patches(Value image, const Window& window, Expr groups);
/// A GEMM of the patches and `filters` [groups, N, K], from which `image_of` gives the image back.
Value convolve(Value image, Value filters, const Window& window, bool tf32);
/// Null if the patches are not those that `convolve` made.
Value image_of(Value patches);

}  // namespace flyback::graph

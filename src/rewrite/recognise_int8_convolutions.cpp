#include <unordered_set>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "graph/windows.h"
#include "rewrite/dequantized.h"

namespace flyback::rewrite {

using namespace graph;

namespace {

constexpr int64_t kChannelsInVector = 16;

bool is_zero(Value zero_points, const Context& context) {
  if (!zero_points) return true;
  const ValueRange range = range_of(zero_points, context);
  return range.low == 0 && range.high == 0;
}

/// The positions along one axis, in classes that have the same taps in the padding. Each near an
/// end has a class of its own, and all between share one.
struct Borders {
  explicit Borders(const Window::Axis& axis) {
    const int64_t positions = axis.positions.hint(), stride = axis.stride.hint();
    const Expr last_inside =
        (axis.size - 1 + axis.padding - (axis.taps - 1) * axis.dilation) / stride;
    first = std::clamp<int64_t>(ceil_div(axis.padding.hint(), stride), 0, positions - 1);
    merged = std::clamp<int64_t>(last_inside.hint(), first, positions - 1) - first;
    classes = positions - merged;
  }

  Expr class_of(Expr position) const { return position - min(max(position - first, 0), merged); }
  Expr position_of(Expr which) const { return which + less(first, which) * merged; }

  int64_t first, merged, classes;
};

/// For each element of the result, the sum of the weights' codes at the taps inside the image.
Value sums_of_tapped_codes(Value codes, const Window& window, const Shape& result) {
  const std::vector<Borders> borders =
      mapped(window.axes, [](const Window::Axis& axis) { return Borders(axis); });
  const Shape classes = mapped(borders, [](const Borders& own) { return Expr(own.classes); });
  const Shape shape = {codes.size(0), element_count(classes), codes.size(1), codes.size(2)};
  const Indices at = axes_of(shape), which = unflatten(at[1], classes),
                tap = channel_and_tap(window, at[3]);
  Expr is_inside = 1;
  for (const int i : sequence(borders.size())) {
    const Expr position = borders[i].position_of(which[i]);
    is_inside = is_inside * tapped_pixel(window.axes[i], false, position, tap[i + 1]).second;
  }
  const Value sums =
      sum(cast(reindex(codes, {shape, {{at[0], at[2], at[3]}, is_inside}}), DType::I32));

  Shape pixels = along_axes(window, &Window::Axis::positions);
  pixels.insert(pixels.begin(), window.images);
  return reindex(cast_under_view(sums, DType::F32), result, [&](const Indices& place) {
    const Indices pixel = unflatten(place[1], pixels);
    const Indices own =
        mapped(sequence(borders.size()), [&](int i) { return borders[i].class_of(pixel[i + 1]); });
    return Indices{place[0], offset_of(own, contiguous_strides(classes)), place[2], 0};
  });
}

bool may_be_quantized(const Node& node) {
  const auto* how = node.as<Contraction>();
  if (how == nullptr || !how->window || how->window->is_transposed || node.operands.size() != 2)
    return false;
  const Value image = image_of(node.operands[0]), filters = node.operands[1];
  const auto is_fixed = [](const Window::Axis& axis) {
    return is_static(
        std::array{axis.size, axis.positions, axis.stride, axis.dilation, axis.padding});
  };
  return image && image.dtype() == DType::F32 && how->window->channels != 1 &&
         is_static(filters.shape()) && filters.size(2)->value <= kLongestInt8K &&
         std::ranges::all_of(how->window->axes, is_fixed);
}

/// The `codes` of `i8(i32(codes) - 128)`, or null.
Value unsigned_under(const Node& node) {
  if (node.as<Map>() == nullptr || node.as<Map>()->op != Op::Cast ||
      node.results[0].dtype != DType::I8)
    return {};
  const Value difference = node.operands[0];
  if (!difference.is(Op::Sub) || !difference.operand(0).is(Op::Cast)) return {};
  const std::optional<Number> offset = uniform_number(difference.operand(1));
  const Value codes = difference.operand(0).operand(0);
  return offset && as_real(*offset) == 128 && codes.dtype() == DType::U8 ? codes : Value();
}

/// Unsigned codes that a convolution reads as `code - 128` are stored only so, and their other
/// readers, such as a residual connection, add the 128 again.
GraphPtr share_signed_codes(const Graph& graph) {
  std::unordered_set<const Node*> unsigned_codes;
  for (const Node& node : graph.nodes()) {
    const auto* how = node.as<Contraction>();
    if (how == nullptr || !how->window || node.operands[0].dtype() != DType::I8) continue;
    Value image = image_of(node.operands[0]);
    while (image && image.is(Op::Cast) && image.operand(0).dtype() == DType::I8)
      image = image.operand(0);
    const Value codes = image ? unsigned_under(*image.node) : Value();
    if (codes && divides(kChannelsInVector, codes.size(1))) unsigned_codes.insert(codes.node);
  }
  const auto reads_codes = [&](const Node& node) {
    return node.as<Map>() != nullptr && node.as<Map>()->op == Op::Cast &&
           (unsigned_codes.contains(unsigned_under(node).node) ||
            (node.results[0].dtype == DType::F32 &&
             unsigned_codes.contains(node.operands[0].node)));
  };
  return replace(graph, reads_codes, [](const Node& old, const std::vector<Value>& in) {
    if (old.results[0].dtype == DType::I8) return std::vector{stage(cast(in[0], DType::I8), 1)};
    return std::vector{cast(stage(cast(cast(in[0], DType::I32) - 128, DType::I8), 1), DType::F32) +
                       128};
  });
}

}  // namespace

GraphPtr recognise_int8_convolutions(const Graph& graph, const Context& context) {
  const auto recognise = [&](const Node& old, const std::vector<Value>& in) -> std::vector<Value> {
    const Window& window = *old.as<Contraction>()->window;
    const std::optional<Dequantized> w = dequantized_in_rows(in[1], context);
    if (!w || !is_zero(w->zero_points, context)) return {};
    const Value image = image_of(in[0]);
    const Shape rows = {image.size(0), element_count(std::span(image.shape()).subspan(1))};
    const std::optional<Dequantized> x = dequantized_in_rows(reshape(image, rows), context);
    if (!x) return {};

    // The padding is zeros, whose code is the zero point, but the GEMM's padding is code 0. So the
    // zero point is taken off only for the taps inside the image.
    const Shape& shape = old.results[0].shape;
    const auto per_image = [&](Value each) {
      return reindex(each, shape, [&](const Indices& at) {
        return Indices{at[1] / element_count(along_axes(window, &Window::Axis::positions)), 0};
      });
    };
    Value sums =
        cast(convolve(reshape(x->codes, image.shape()), w->codes, window, false), DType::F32);
    if (!is_zero(x->zero_points, context))
      sums = sums - per_image(x->zero_points) * sums_of_tapped_codes(w->codes, window, shape);
    return {sums * (per_image(x->scales) * transpose(w->scales))};
  };
  GraphPtr recognised = replace(graph, may_be_quantized, recognise);
  GraphPtr shared = recognised ? share_signed_codes(*recognised) : nullptr;
  return shared ? std::move(shared) : std::move(recognised);
}

}  // namespace flyback::rewrite

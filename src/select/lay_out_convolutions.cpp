#include <bit>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "graph/windows.h"
#include "select/families/cpu.h"
#include "select/families/hopper_gemm.h"
#include "select/operand_layout.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

/// In elements of the patches. Below this, a launch for a better layout costs more than it saves.
constexpr int64_t kLeastRearranged = 1 << 21;
/// Fewer channels than this take taps in to fill their vectors, and more take only zeros.
constexpr int64_t kLeastUnfoldedChannels = 16;
/// Patches up to this long are stored whole, and no folded pixel is longer than the second.
constexpr int64_t kLongestStoredPatch = 32, kMostFoldedChannels = 256;
/// A GPU's GEMM would read less than a vector of each pixel for groups of up to this many channels.
constexpr int64_t kMostStencilChannels = 4;
/// In elements. So few may take any padding.
constexpr int64_t kMostPaddedFilters = 4096;

/// How many positions a guard excludes at each end of an axis, by conditions on that axis alone.
std::pair<Expr, Expr> margins(Expr guard, Expr position) {
  Expr before = 0, after = 0;
  walk(guard, [&](Expr part) {
    if (part->kind != symbolic::Kind::NonNegative || part->indices != position->indices) return;
    const Expr slack = part->operands[0], first = position - slack,
               rest = position->operands[0] - 1 - position - slack;
    if (first.is_constant() && first->value > 0) before = first;
    if (rest.is_constant() && rest->value > 0) after = rest;
  });
  return {before, after};
}

class Convolution {
 public:
  Convolution(const Contraction& how, const GemmOperands<Value>& in, const Target& target)
      : how_(how),
        window_(*how.window),
        in_(in),
        image_(image_of(in.a)),
        groups_(in.a.size(0)),
        target_(target),
        vector_(target.is_cuda() ? kVectorBytes / bytes_of(in.a.dtype()) : 8) {
    how_.window.reset();
  }

  Value lay_out() {
    if (!image_ || image_.rank() != std::ssize(window_.axes) + 2) return gemm(how_, in_);
    absorb_padding();
    if (is_stencil()) return as_stencil();
    if (symbolic::divides(vector_, window_.channels)) return channels_last();
    if (const std::optional<int> count = axes_to_fold())
      return *count > 0 && can_slide() ? sliding() : folded(*count);
    if (!target_.is_cuda() && is_large() && !window_.is_transposed && is_float(image_.dtype()))
      return without_padding();
    return with_a(patches(image_, window_, groups_));
  }

 private:
  /// Zeros that the model has put around the image, as for "same" or causal padding, become the
  /// window's own padding, so that the padded image is never stored.
  void absorb_padding() {
    const auto* view = image_.as<Reindex>();
    if (view == nullptr || view->map.guard == 1 || !view->extents.empty() || window_.is_transposed)
      return;
    Window window = window_;
    const Indices at = axes_of(image_.shape());
    Shape shape = image_.shape();
    Expr guard = 1;
    for (const int i : sequence(window.axes.size())) {
      Window::Axis& axis = window.axes[i];
      const auto [before, after] = margins(view->map.guard, at[i + 2]);
      axis.size = shape[i + 2] = axis.size - before - after;
      axis.padding = axis.padding + before, axis.padding_after = axis.padding_after + after;
      guard = guard * within(at[i + 2] - before, axis.size);
    }
    if (guard != view->map.guard) return;
    Indices inside = axes_of(shape);
    for (const int i : sequence(window.axes.size()))
      inside[i + 2] = inside[i + 2] + window.axes[i].padding - window_.axes[i].padding;
    const Indices indices =
        mapped(view->map.indices, [&](Expr index) { return at_indices(index, inside); });
    image_ = reindex(image_.operand(0), {shape, {indices}}), window_ = window;
  }

  Value with_a(Value a) const {
    GemmOperands<Value> in = in_;
    in.a = a;
    return gemm(how_, in);
  }

  bool is_large() const {
    return in_.a.count().hint() >= kLeastRearranged / (target_.is_cuda() ? 1 : 256);
  }

  bool is_stencil() const {
    const Expr channels = window_.channels, filters = in_.b.size(1);
    if (!channels.is_constant() || !filters.is_constant() || groups_ == 1) return false;
    const bool fits = divides(channels, filters) && divides(filters, kMostStencilChannels) &&
                      (target_.is_cuda() ? divides(2, groups_ * channels)
                                         : channels == 1 && divides(4, groups_ * filters));
    return fits && is_float(image_.dtype()) && (is_large() || contiguous_axis(image_) == 1);
  }

  /// Each channel sums its group's taps, with the channels of both operands side by side in memory.
  Value as_stencil() const {
    Shape shape = along_axes(window_, &Window::Axis::positions);
    const Expr channels = window_.channels, filters = in_.b.size(1);
    shape.insert(shape.begin(), {window_.images, groups_ * filters});
    // Of a transposed convolution's taps, only those of a pixel's own phase meet the image.
    const auto step_of = [&](const Window::Axis& axis) {
      return window_.is_transposed && axis.dilation == 1 ? axis.stride : 1;
    };
    const Shape taps = along_axes(window_, &Window::Axis::taps),
                met = mapped(window_.axes, [&](const Window::Axis& axis) {
                  return ceil_div(axis.taps, step_of(axis));
                });
    shape.push_back(element_count(met));
    const Indices at = axes_of(shape);
    Indices tap = unflatten(at.back(), met);
    Expr exists = 1;
    for (const int i : sequence(tap.size())) {
      const Expr step = step_of(window_.axes[i]);
      tap[i] = tap[i] * step + (at[i + 2] + window_.axes[i].padding) % step;
      exists = exists * less(tap[i], taps[i]);
    }
    IndexMap pixel = tapped_element(window_, {at.begin(), at.end() - 1}, tap);
    pixel.guard = pixel.guard * exists;
    const Value b = dequantized_b(how_.b_format, in_);
    const Value weights = stage(reshape(b, {shape[1], b.size(2)}), 0);
    // A CPU's lanes cannot share a load, so there each output gets a copy of its channel.
    const Expr copies = target_.is_cuda() ? 1 : filters;
    const Value image =
        stage(reindex(image_, with_size(image_.shape(), 1, image_.size(1) * copies),
                      [&](const Indices& own) { return with_size(own, 1, own[1] / copies); }),
              1);
    Value products;
    for (const int channel : sequence(channels->value)) {
      pixel.indices[1] = at[1] / (filters / copies) * channels + channel;
      const Expr column = channel * element_count(taps) + offset_of(tap, contiguous_strides(taps));
      const Value x = widen(reindex(image, {shape, pixel})),
                  weight = widen(reindex(weights, {shape, {{at[1], column}, exists}}));
      products = products ? map(Op::Fma, {x, weight, products}) : x * weight;
    }
    const Value sums = move_axis(sum(products), 1, 0);
    return transpose(reshape(sums, {groups_, filters, in_.a.size(1)}));
  }

  /// The filters, where `channel_and_tap_of` gives what each of `k` columns holds, and whether any.
  template <class Function>
  Value rearranged_filters(Expr k, Function channel_and_tap_of) const {
    const Value b = dequantized_b(how_.b_format, in_);
    Shape unflattened = along_axes(window_, &Window::Axis::taps);
    unflattened.insert(unflattened.begin(), {b.size(0), b.size(1), window_.channels});
    const Shape shape = with_size(b.shape(), 2, k);
    const Indices at = axes_of(shape);
    IndexMap own = channel_and_tap_of(at[2]);
    own.indices.insert(own.indices.begin(), {at[0], at[1]});
    return staged_filters(reindex(reshape(b, unflattened), {shape, own}));
  }

  /// A CPU gets them in the panels that its GEMM would pack, unless those would be mostly padding.
  Value staged_filters(Value b) const {
    if (target_.is_cuda() || !is_float(b.dtype()) || !is_static(b.shape())) return stage(b);
    const CpuPanels panels(b.size(1), b.dtype(), target_);
    Shape shape = panels.shape_of(b.size(1), b.size(2));
    shape.insert(shape.begin(), b.size(0));
    const Expr m = in_.a.size(1);
    const bool may_be_skinny = (is_pointwise(window_) ? m->low : m->high) <= kSkinnyRows;
    const bool is_thin = b.size(1)->high < kLeastGemmExtent;
    if (may_be_skinny || (is_pointwise(window_) && (is_thin || !b.is_constant())) ||
        how_.b_format.is_quantized() ||
        element_count(shape)->value > std::max(b.count()->value * 5 / 4, kMostPaddedFilters))
      return stage(b);
    const Indices at = axes_of(shape);
    const Value packed = stage(reindex_padded(
        b, shape, {at[0], at[1] * panels.columns + at[3], at[2] * panels.per_word + at[4]}));
    return reindex(packed, b.shape(), [&](const Indices& own) {
      Indices indices = panels.indices_of(own[1], own[2]);
      indices.insert(indices.begin(), own[0]);
      return indices;
    });
  }

  /// A CPU gathers the patches of few channels element by element. From a padded copy of the image,
  /// it can do so at fixed offsets.
  Value without_padding() const {
    Window window = window_;
    Shape shape = image_.shape();
    for (const int i : sequence(window.axes.size())) {
      Window::Axis& axis = window.axes[i];
      axis.size = shape[i + 2] =
          (axis.positions - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
      axis.padding = axis.padding_after = 0;
    }
    Indices at = axes_of(shape);
    for (const int i : sequence(window.axes.size()))
      at[i + 2] = at[i + 2] - window_.axes[i].padding;
    const Value padded =
        stage(reindex_padded(image_, shape, at), contiguous_axis(image_).value_or(-1));
    return gemm(
        {}, {patches(padded, window, groups_), staged_filters(dequantized_b(how_.b_format, in_))});
  }

  /// A pointwise window makes a plain GEMM, unless the image `has_gaps` between its lines.
  Value multiply(Value image, const Window& window, Value filters, bool has_gaps = false) const {
    Contraction how{.tf32 = how_.tf32};
    if (has_gaps || !is_pointwise(window)) how.window = window;
    const Stage nhwc{.axis = 1,
                     .is_strided = how.window && is_large() && target_.chip().has.wgmma &&
                                   im2col_refusal(window, groups_, image.dtype()).empty()};
    const Value staged = image.graph().add(nhwc, {image}, {image.type()});
    return gemm(how, {patches(staged, window, groups_), filters});
  }

  Value channels_last() const {
    if (is_pointwise(window_) && how_.b_format.is_quantized())
      return with_a(patches(stage(image_, 1), window_, groups_));
    Window window = window_;
    window.channels_last = true;
    return multiply(image_, window, rearranged_filters(in_.a.size(2), [&](Expr k) {
                      return IndexMap{channel_and_tap(window, k)};
                    }));
  }

  /// How many of the last axes should give their taps to the channels. None if the patches are best
  /// read from the image as it is.
  std::optional<int> axes_to_fold() const {
    const Expr k = in_.a.size(2);
    if (groups_ != 1 || !is_large() || !k.is_constant() || window_.is_transposed ||
        is_pointwise(window_))
      return std::nullopt;
    const int64_t channels = window_.channels.hint();
    // A CPU gathers fewer channels than this as fast as it would multiply their padding.
    if (!target_.is_cuda()) return channels > vector_ / 2 ? std::optional(0) : std::nullopt;
    if (is_copyable(patches(image_, window_, groups_), 2)) return std::nullopt;
    if (channels >= kLeastUnfoldedChannels) return 0;
    const bool overlaps = in_.a.count().hint() > image_.count().hint();
    if (k->value <= kLongestStoredPatch || !overlaps) return window_.axes.size();
    if (channels * window_.axes.back().taps.hint() <= kMostFoldedChannels) return 1;
    return std::nullopt;
  }

  /// Stores an image whose pixels hold the channels of all taps along the last `count` axes, and
  /// zeros up to a whole vector. A stem's 3 channels by 7 taps so become 24 channels.
  Value folded(int count) const {
    const int kept = static_cast<int>(window_.axes.size()) - count;
    Window inner = window_, outer = window_;
    inner.channels_last = outer.channels_last = true;
    for (const int i : sequence(window_.axes.size())) {
      const Expr side = i < kept ? window_.axes[i].size : window_.axes[i].positions;
      (i < kept ? inner : outer).axes[i] = {.size = side, .positions = side};
    }
    const Expr used = window_.channels * element_count(along_axes(inner, &Window::Axis::taps));
    outer.channels = ceil_div(used, vector_) * vector_;

    Shape shape = along_axes(inner, &Window::Axis::positions);
    shape.insert(shape.begin(), {window_.images, outer.channels});
    const Indices at = axes_of(shape), tap = channel_and_tap(inner, at[1]);
    IndexMap map = tapped_element(inner, with_size(at, 1, tap[0]), {tap.begin() + 1, tap.end()});
    map.guard = map.guard * less(at[1], used);

    const Expr k = outer.channels * element_count(along_axes(outer, &Window::Axis::taps));
    return multiply(reindex(image_, {shape, map}), outer, rearranged_filters(k, [&](Expr column) {
                      const Indices own = channel_and_tap(outer, column);
                      Indices whole = channel_and_tap(inner, own[0]);
                      std::copy_n(own.begin() + 1, kept, whole.begin() + 1);
                      return IndexMap{whole, less(own[0], used)};
                    }));
  }

  /// The taps down a window, rounded up so that a thread's vector has whole channels of them.
  int64_t padded_height() const {
    const int64_t taps = window_.axes.end()[-2].taps->value;
    return taps > 8 ? round_up(taps, 8) : static_cast<int64_t>(std::bit_ceil<uint64_t>(taps));
  }

  bool can_slide() const {
    if (window_.axes.size() < 2) return false;
    const Window::Axis &down = window_.axes.end()[-2], &across = window_.axes.back();
    return across.dilation == 1 && across.stride.is_constant() && down.taps.is_constant() &&
           across.taps.is_constant() && across.stride->value < across.taps->value &&
           down.taps != 1 && window_.channels.hint() * padded_height() <= kMostFoldedChannels;
  }

  /// Stores an image whose pixels hold the channels of all taps down the window. Those across it
  /// then lie side by side, so a view whose pixels overlap has each patch as its channels. A stem's
  /// 3 channels by 7 x 7 taps so become 24 stored channels, and 168 in the view.
  Value sliding() const {
    const int down = static_cast<int>(window_.axes.size()) - 2, across = down + 1;
    const Window::Axis &y = window_.axes[down], &x = window_.axes[across];
    const int64_t height = padded_height();
    const Expr depth = ceil_div(window_.channels * height, vector_) * vector_;

    Shape shape = with_size(with_size(image_.shape(), 1, depth), -2, y.positions);
    // Whole fours of pixels keep each line aligned for TMA.
    shape.back() = ceil_div((x.positions - 1) * x.stride + x.taps, 4) * 4;
    const Indices at = axes_of(shape);
    const Expr channel = at[1] / height, tap = at[1] % height;
    const auto [line, has_line] = tapped_pixel(y, false, at.end()[-2], tap);
    const Expr column = at.back() - x.padding;
    const IndexMap map{
        with_size(with_size(with_size(at, 1, channel), -2, line), -1, column),
        less(channel, window_.channels) * less(tap, y.taps) * has_line * within(column, x.size)};
    const Value stored = stage(reindex(image_, {shape, map}), 1);

    Window outer = window_;
    outer.channels = depth * x.taps, outer.channels_last = true;
    for (const int i : {down, across})
      outer.axes[i] = {.size = window_.axes[i].positions, .positions = window_.axes[i].positions};
    shape[1] = outer.channels, shape.back() = x.positions;
    const Value overlapping = reindex(stored, shape, [&](const Indices& own) {
      return with_size(with_size(own, 1, own[1] % depth), -1,
                       own.back() * x.stride + own[1] / depth);
    });
    const Expr k = outer.channels * element_count(along_axes(outer, &Window::Axis::taps));
    const Value filters = rearranged_filters(k, [&](Expr position) {
      Indices own = channel_and_tap(outer, position);
      own[down + 1] = own[0] % depth % height, own[across + 1] = own[0] / depth;
      own[0] = own[0] % depth / height;
      return IndexMap{own, less(own[0], window_.channels) * less(own[down + 1], y.taps)};
    });
    return multiply(overlapping, outer, filters, /*has_gaps=*/true);
  }

  Contraction how_;
  Window window_;
  GemmOperands<Value> in_;
  Value image_;
  Expr groups_;
  const Target& target_;
  int64_t vector_;  ///< The channels that fill one.
};

}  // namespace

GraphPtr lay_out_convolutions(const Graph& graph, const Context& context) {
  const auto lacks_layout = [](const Node& node) {
    const auto* how = node.as<Contraction>();
    return how != nullptr && how->window && !how->window->channels_last;
  };
  return replace(graph, lacks_layout, [&](const Node& old, const std::vector<Value>& in) {
    const Contraction& how = *old.as<Contraction>();
    if (!in[0].size(2).is_constant())
      context.remark(old, "a convolution gathers its patches, since its filter's size is dynamic");
    return std::vector{Convolution(how, how.named(in), context.target).lay_out()};
  });
}

}  // namespace flyback::select

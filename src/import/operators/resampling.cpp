// Resizing images, and sampling them at given positions.
#include "base/error.h"
#include "base/util.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

enum class Filter : uint8_t { Nearest, NearestExact, Linear, Cubic };

struct Tap {
  int offset;
  Value weight;
};

// The weight of a cubic filter at a distance below 1, and from 1 to 2.
Value near_cubic(Value d, double sharpness) {
  return (d * (sharpness + 2) - (sharpness + 3)) * d * d + 1;
}
Value far_cubic(Value d, double sharpness) { return (((d - 5) * d + 8) * d - 4) * sharpness; }

/// The neighbours of a position whose fractional part is `t`.
std::vector<Tap> taps_of(Filter filter, Value t) {
  if (filter == Filter::Linear) return {{0, 1 - t}, {1, t}};
  const auto near = [](Value d) { return near_cubic(d, -0.75); };
  const auto far = [](Value d) { return far_cubic(d, -0.75); };
  return {{-1, far(t + 1)}, {0, near(t)}, {1, near(1 - t)}, {2, far(2 - t)}};
}

/// The factor that the caller gave for an axis, counted from the last, or 0.
double given_scale(const Call& c, int back) {
  if (const auto* factors = c["scale_factors"].as<Arguments>()) {
    const auto* factor =
        back <= std::ssize(*factors) ? factors->end()[-back].as<double>() : nullptr;
    if (factor == nullptr) unsupported("its scale factors must be constant");
    return *factor;
  }
  return c.real(
      c.has("scales") ? "scales" : std::array{"scales_w", "scales_h", "scales_d"}.at(back - 1), 0);
}

/// How far apart neighbours of the result lie in the source.
Value step_along(const Call& c, Value x, int axis, DType real) {
  const Expr from = x.size(axis), to = c.shape().at(axis);
  if (c.flag("align_corners"))
    return c.formula((from - 1) * less(1, to), real) / c.formula(max(to - 1, 1), real);
  const double given = given_scale(c, x.rank() - axis);
  return given > 0 ? c.constant(1 / given, real) : c.formula(from, real) / c.formula(to, real);
}

/// Where a position of the result lies in the source, for a linear or cubic filter.
Value source_of(const Call& c, Filter filter, Value position, Value step) {
  const Value source = c.flag("align_corners") ? position * step : (position + 0.5) * step - 0.5;
  return filter == Filter::Linear ? maximum(source, 0) : source;
}

/// For each position of the result, a pixel that it is made of.
struct Neighbour {
  Value index, weight;
};

/// For each position of the result, a run of pixels that lies inside the image.
struct Taps {
  Value first;   ///< [positions, 1]
  Value weight;  ///< [positions, taps]
};

/// When it shrinks an image, the filter widens to cover all the pixels.
Taps smooth_window(const Call& c, Value x, int axis, Filter filter, DType real) {
  const Expr from = x.size(axis), to = c.shape().at(axis);
  const int radius = filter == Filter::Linear ? 1 : 2;
  const Expr widest_step = ceil_div(from, max(to - 1, 1));
  const Shape taps = {to, min(2 * radius * widest_step + 2, from)};
  const Indices at = axes_of(taps);
  const Value step = step_along(c, x, axis, real), width = maximum(step, 1);
  const Value centre = (c.formula(at[0], real, {to, 1}) + 0.5) * step;
  const Value first =
      clamp(cast(centre - width * radius + 0.5, DType::I64), 0, c.formula(from - taps[1]));
  const Value index = first + c.formula(at[1], DType::I64, taps);
  const Value d = abs(cast(index, real) - centre + 0.5) / width;
  const Value shape =
      filter == Filter::Linear ? 1 - d : where(d < 1, near_cubic(d, -0.5), far_cubic(d, -0.5));
  const Value weight = where(d < radius, shape, 0);
  return {first, weight / sum(weight)};
}

/// The taps of a filter that does not widen. Those beyond an edge add to the edge's weight.
Taps plain_window(const Call& c, Value x, int axis, Filter filter, DType real) {
  const Shape taps = {c.shape().at(axis), min(filter == Filter::Linear ? 2 : 4, x.size(axis))};
  const Indices at = axes_of(taps);
  const Value step = step_along(c, x, axis, real), position = c.formula(at[0], real, {taps[0], 1});
  const Value source = source_of(c, filter, position, step);
  const Value base = cast(floor(source), DType::I64), last = c.formula(x.size(axis) - 1);
  const std::vector<Tap> neighbours = taps_of(filter, source - floor(source));
  const Value first = clamp(base + neighbours[0].offset, 0, c.formula(x.size(axis) - taps[1])),
              index = first + c.formula(at[1], DType::I64, taps);
  Value weight = c.constant(0, real);
  for (const auto& [offset, own] : neighbours)
    weight = weight + where(equals(clamp(base + offset, 0, last), index), own, 0);
  return {first, weight};
}

Value weighted_sum(Value x, int axis, const Taps& window) {
  const Expr taps = window.weight.size(1), starts = x.size(axis) - taps + 1;
  Shape shape = with_size(x.shape(), axis, window.weight.size(0));
  shape.push_back(taps);
  const Indices at = axes_of(shape),
                source = with_size({at.begin(), at.end() - 1}, axis, lookup(0, starts) + at.back());
  const Value first = reindex(window.first, {shape, {{at[axis], 0}}}),
              weight = reindex(window.weight, {shape, {{at[axis], at.back()}}}),
              pixels = reindex(x, {shape, {source}}, {first}, {starts}, /*clamps=*/true);
  return select(sum(where(equals(weight, 0), 0, pixels * weight)), -1, 0);
}

/// As eager does it: with weights of 16 bits in fixed point, and rounded to bytes after each axis.
Value resize_bytes(const Call& c, Value x, int axis, Taps window) {
  if (x.size(axis) == c.shape().at(axis)) return x;
  constexpr int kMostBits = 22;
  const Value largest = reduce(flattened(window.weight), Combiner::Max);
  const Value tried = c.formula(axes_of({kMostBits})[0] + 1, DType::I32, {kMostBits});
  const Value one = c.constant(1, DType::I32);
  const Value bits = sum(cast(largest * (one << tried) + 0.5 < 0x1p15, DType::I32));
  const Value scaled = window.weight * (one << bits);
  window.weight = cast(scaled + map(Op::Copysign, {0.5, scaled}), DType::I32);
  const Value total = weighted_sum(x, axis, window) + (one << (bits - 1));
  const Value is_resized = c.formula(1 - equal(x.size(axis), c.shape()[axis]), DType::Bool);
  const Value same = reindex_padded(x, total.shape(), axes_of(total.shape()));
  return where(is_resized, cast(clamp(total >> bits, 0, 255), DType::U8), same);
}

/// Where the length stays or doubles, some of eager's kernels ignore the factor that was given.
Expr ignores_factor(const Call& c, int axis, Filter filter) {
  const auto& [dtype, from, strides] = c.self_tensor().layout().spec;
  const Shape& to = c.shape();
  const Expr stays = equal(to.at(axis), from.at(axis));
  if (filter >= Filter::Linear) return filter == Filter::Linear ? stays : 0;
  if (!c.context.on_cpu) return from.size() == 4 ? stays : 0;
  if (filter != Filter::Nearest || from.size() == 3) return 0;
  // The CPU's kernel for NHWC does, which also takes all small 2-d images.
  const Expr is_nhwc = strides[1] == 1 ? less(3, from[1]) : 0;
  const Expr is_small = from.size() == 4 ? less(to[2] + to.at(3), 129) : 0;
  return max(is_nhwc, is_small) * max(stays, equal(to[axis], 2 * from[axis]));
}

/// The pixels that each position along an axis is made of. A nearest one has no weight.
std::vector<Neighbour> neighbours_along(const Call& c, Value x, int axis, Filter filter) {
  const Expr from = x.size(axis), to = c.shape().at(axis);
  const Shape line = with_size(Shape(x.rank(), 1), axis, to);
  const DType real = x.dtype() == DType::F64 && filter >= Filter::Linear ? DType::F64 : DType::F32;
  Value step = step_along(c, x, axis, real);
  if (const Expr is_plain = ignores_factor(c, axis, filter); is_plain != 0)
    step =
        where(c.formula(is_plain, DType::Bool), c.formula(from, real) / c.formula(to, real), step);
  const Value position = c.formula(axes_of(line)[axis], real, line);
  const auto pixel = [&](Value whole, int offset) {
    return clamp(cast(whole, DType::I64) + offset, 0, c.formula(from - 1));
  };
  if (filter < Filter::Linear)
    return {{pixel(floor((filter == Filter::Nearest ? position : position + 0.5) * step), 0), {}}};
  const Value source = source_of(c, filter, position, step);
  return mapped(taps_of(filter, source - floor(source)), [&](const Tap& tap) {
    return Neighbour{pixel(floor(source), tap.offset), tap.weight};
  });
}

/// Resizes all of `axes` at once. `chosen` has a neighbour for each of the first few.
Value resize_axes(const Call& c, Value x, const std::vector<int>& axes, Filter filter,
                  const std::vector<Value>& chosen = {}) {
  if (chosen.size() == axes.size()) {
    Shape shape = x.shape(), extents;
    for (const int axis : axes) shape[axis] = c.shape().at(axis);
    Indices at = axes_of(shape);
    for (const int i : sequence(axes.size()))
      at[axes[i]] = lookup(i, extents.emplace_back(x.size(axes[i])));
    return reindex(x, {shape, {at}}, chosen, extents, /*clamps=*/true);
  }
  Value total;
  for (const auto& [index, weight] : neighbours_along(c, x, axes[chosen.size()], filter)) {
    std::vector<Value> more = chosen;
    more.push_back(index);
    const Value pixels = resize_axes(c, x, axes, filter, more),
                term = weight ? pixels * weight : pixels;
    total = total ? total + term : term;
  }
  return total;
}

Value resize_axis(const Call& c, Value x, int axis, Filter filter) {
  const std::optional<Expr> copies = exact_quotient(c.shape().at(axis), x.size(axis));
  if (filter == Filter::Nearest && copies && copies->is_constant() && copies->hint() <= 2) {
    const double given = given_scale(c, x.rank() - axis);
    if (ignores_factor(c, axis, filter) == 1 || given == 0 ||
        given == static_cast<double>(copies->hint())) {
      const Shape shape = with_size(x.shape(), axis, c.shape()[axis]);
      const Indices at = axes_of(shape);
      return reindex(x, {shape, {with_size(at, axis, at[axis] / *copies)}});
    }
  }
  return resize_axes(c, x, {axis}, filter);
}

Value resize(const Call& c, Filter filter, bool antialias = false) {
  const bool blends_bytes = filter >= Filter::Linear && !is_float(c.dtype());
  if (blends_bytes && (c.dtype() != DType::U8 || c.shape().size() != 4))
    unsupported("it needs floats, or a 2-d image of uint8");
  Value x = filter >= Filter::Linear ? widen(c.self()) : c.self();
  // With so few taps, storing the image between its axes would cost more than it saves.
  if (filter == Filter::Linear && !blends_bytes && !antialias) {
    std::vector<int> axes = sequence(x.rank());
    std::erase_if(axes, [&](int axis) { return axis < 2 || x.size(axis) == c.shape().at(axis); });
    return resize_axes(c, x, axes, filter);
  }
  for (int axis = x.rank() - 1; axis >= 2; --axis) {
    if (blends_bytes) {
      const auto window_of = antialias ? smooth_window : plain_window;
      x = resize_bytes(c, x, axis, window_of(c, x, axis, filter, DType::F64));
    } else {
      x = antialias ? weighted_sum(x, axis, smooth_window(c, x, axis, filter, x.dtype()))
                    : resize_axis(c, x, axis, filter);
    }
  }
  return x;
}

/// `grid_sample`, for two or three spatial axes.
class Sampler {
 public:
  /// cuDNN's operator has no settings, and these are what it does.
  explicit Sampler(const Call& c)
      : c_(c),
        image_(widen(c.self())),
        grid_(widen(c.tensor("grid"))),
        mode_(c.integer("interpolation_mode", 0)),
        padding_(c.integer("padding_mode", 0)),
        corners_(c.flag("align_corners", true)) {
    if (image_.rank() < 4 || image_.rank() > 5) fail("its input must have 4 or 5 dimensions");
    require_axes(c.shape(), image_.rank());
  }

  /// Sums over the taps of the remaining axes. `indices` are those chosen for the earlier ones.
  Value sample(const std::vector<Value>& indices = {}) const {
    const int axis = static_cast<int>(indices.size()) + 2;
    if (axis == image_.rank()) return pixel(indices);
    const Value size = c_.formula(image_.size(axis), grid_.dtype());
    const Value unit = unsqueeze(select(grid_, -1, image_.rank() - 1 - axis), 1) + 1;
    Value position = corners_ ? unit / 2 * (size - 1) : (unit * size - 1) / 2;
    if (mode_ != kCubic) position = padded(position, size);
    const auto with = [&](Value index) {
      std::vector<Value> more = indices;
      more.push_back(mode_ == kCubic ? padded(index, size) : index);
      return sample(more);
    };
    if (mode_ == kNearest) return with(round(position));
    Value total = c_.constant(0, image_.dtype());
    for (const auto& [offset, weight] :
         taps_of(mode_ == kCubic ? Filter::Cubic : Filter::Linear, position - floor(position))) {
      total = total + with(floor(position) + offset) * weight;
    }
    return total;
  }

 private:
  static constexpr int kNearest = 1, kCubic = 2, kZeros = 0, kReflection = 2;

  Value padded(Value position, Value size) const {
    if (padding_ == kReflection) {
      const double edge = corners_ ? 0 : -0.5;
      const Value span = corners_ ? size - 1 : size;
      const Value folded = span - abs(map(Op::Fmod, {abs(position - edge), span * 2}) - span);
      position = where(span > 0, folded + edge, 0);
    }
    return padding_ == kZeros ? position : clamp(position, 0, size - 1);
  }

  Value pixel(const std::vector<Value>& positions) const {
    Indices at = axes_of(c_.shape());
    const Shape extents(image_.shape().begin() + 2, image_.shape().end());
    Value inside = c_.constant(1, DType::Bool);
    std::vector<Value> indices;
    for (const int i : sequence(positions.size())) {
      const Value fits =
          (positions[i] >= 0) & (positions[i] < c_.formula(extents[i], grid_.dtype()));
      indices.push_back(where(fits, positions[i], 0));
      inside = inside & fits;
      at[i + 2] = lookup(i, extents[i]);
    }
    return where(inside, reindex(image_, {c_.shape(), {at}}, indices, extents), 0);
  }

  const Call& c_;
  Value image_, grid_;
  int64_t mode_, padding_;
  bool corners_;
};

Value affine_grid(const Call& c) {
  const Value theta = widen(c.self());
  const Shape& shape = require_axes(c.shape(), 2);
  const Indices at = axes_of(shape);
  const int sides = static_cast<int>(shape.size()) - 2;
  const auto column = [&](int i) { return reindex(theta, {shape, {{at[0], at.back(), i}}}); };
  Value total = column(sides);
  for (const int i : sequence(sides)) {
    const Expr size = shape[sides - i], span = c.flag("align_corners") ? max(size - 1, 1) : size;
    const Value offset = c.formula(at[sides - i] * 2 - (size - 1), theta.dtype(), shape);
    total = total + column(i) * (offset / c.formula(span, theta.dtype()));
  }
  return total;
}

}  // namespace

void add_resampling(Operators& ops) {
  ops.add("upsample_nearest1d upsample_nearest2d upsample_nearest3d",
          [](Call& c) { return resize(c, Filter::Nearest); });
  ops.add("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
          [](Call& c) { return resize(c, Filter::NearestExact); });
  ops.add("upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
          [](Call& c) { return resize(c, Filter::Linear); });
  ops.add("upsample_bicubic2d", [](Call& c) { return resize(c, Filter::Cubic); });
  ops.add("_upsample_bilinear2d_aa",
          [](Call& c) { return resize(c, Filter::Linear, /*antialias=*/true); });
  ops.add("_upsample_bicubic2d_aa",
          [](Call& c) { return resize(c, Filter::Cubic, /*antialias=*/true); });
  ops.add("affine_grid_generator", affine_grid);
  ops.add("grid_sampler grid_sampler_2d grid_sampler_3d cudnn_grid_sampler",
          [](Call& c) { return Sampler(c).sample(); });
}

}  // namespace flyback::import

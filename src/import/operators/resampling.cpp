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

/// When it shrinks an image, the filter widens to cover all the pixels.
Value resize_axis_smoothly(const Call& c, Value x, int axis, Filter filter) {
  const Expr from = x.size(axis), to = c.shape().at(axis);
  const int radius = filter == Filter::Linear ? 1 : 2;
  const Expr widest_step = ceil_div(from, max(to - 1, 1));
  const Shape taps = {to, min(2 * radius * widest_step + 2, from)};
  const Indices at = axes_of(taps);
  const Value step = step_along(c, x, axis, x.dtype()), width = maximum(step, 1);
  const Value centre = (c.formula(at[0], x.dtype(), taps) + 0.5) * step;
  const Value index = maximum(cast(centre - width * radius + 0.5, DType::I64), 0) +
                      c.formula(at[1], DType::I64, taps);
  const Value d = abs(cast(index, x.dtype()) - centre + 0.5) / width;
  const Value shape =
      filter == Filter::Linear ? 1 - d : where(d < 1, near_cubic(d, -0.5), far_cubic(d, -0.5));
  const Value weight = where((d < radius) & (index < c.formula(from)), shape, 0),
              total = sum(weight);

  const Value rows = move_axis(x, axis, -1);
  Shape windows = with_size(rows.shape(), -1, to);
  const Indices source = with_size(axes_of(windows), -1, lookup(0, from));
  windows.push_back(taps[1]);
  const Value pixels =
      reindex(rows, {windows, {source}}, {minimum(index, c.formula(from - 1))}, {from});
  const Value shares = where(equals(weight, 0), 0, pixels * (weight / total));
  return move_axis(select(sum(shares), -1, 0), -1, axis);
}

Value resize_axis(const Call& c, Value x, int axis, Filter filter) {
  const Expr from = x.size(axis), to = c.shape().at(axis);
  const Shape shape = with_size(x.shape(), axis, to),
              line = with_size(Shape(x.rank(), 1), axis, to);
  const Expr at = axes_of(line)[axis];
  const std::optional<Expr> copies = exact_quotient(to, from);
  if (filter == Filter::Nearest && copies && copies->is_constant() && copies->hint() <= 2) {
    return reindex(x, {shape, {with_size(axes_of(shape), axis, at / *copies)}});
  }
  if (filter == Filter::Linear && from == to) return x;

  const DType real = x.dtype() == DType::F64 && filter >= Filter::Linear ? DType::F64 : DType::F32;
  // Eager ignores the factor that it was given where the sizes have one of these ratios.
  const Expr is_plain = filter == Filter::Nearest  ? max(equal(to, from), equal(to, 2 * from))
                        : filter == Filter::Linear ? equal(to, from)
                                                   : 0;
  Value step = step_along(c, x, axis, real);
  if (is_plain != 0)
    step =
        where(c.formula(is_plain, DType::Bool), c.formula(from, real) / c.formula(to, real), step);
  const Value position = c.formula(at, real, line);
  const auto element = [&](Value index) {
    return gather(x, axis, expand(clamp(index, 0, c.formula(from - 1)), shape));
  };
  if (filter < Filter::Linear) {
    return element(
        cast(floor((filter == Filter::Nearest ? position : position + 0.5) * step), DType::I64));
  }
  Value source = c.flag("align_corners") ? position * step : (position + 0.5) * step - 0.5;
  if (filter == Filter::Linear) source = maximum(source, 0);
  const Value base = floor(source);
  Value total;
  for (const auto& [offset, weight] : taps_of(filter, source - base)) {
    const Value term = element(cast(base, DType::I64) + offset) * weight;
    total = total ? total + term : term;
  }
  return total;
}

Value resize(const Call& c, Filter filter, decltype(&resize_axis) along = resize_axis) {
  if (filter >= Filter::Linear && !is_float(c.dtype())) unsupported("it needs floats");
  Value x = filter >= Filter::Linear ? widen(c.self()) : c.self();
  for (int axis = 2; axis < x.rank(); ++axis) {
    if (c.context.undefined_sizes(c.shape().at(axis)).empty()) continue;
    const Value scaled = c.formula(x.size(axis), DType::F64) * given_scale(c, x.rank() - axis);
    c.context.read_size(cast(scaled, DType::I64), c.shape().at(axis));
  }
  for (int axis = x.rank() - 1; axis >= 2; --axis) x = along(c, x, axis, filter);
  return x;
}

/// `grid_sample`, for two or three spatial axes.
class Sampler {
 public:
  explicit Sampler(const Call& c)
      : c_(c),
        image_(widen(c.self())),
        grid_(widen(c.tensor("grid"))),
        mode_(c.integer("interpolation_mode")),
        padding_(c.integer("padding_mode")),
        corners_(c.flag("align_corners")) {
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
          [](Call& c) { return resize(c, Filter::Linear, resize_axis_smoothly); });
  ops.add("_upsample_bicubic2d_aa",
          [](Call& c) { return resize(c, Filter::Cubic, resize_axis_smoothly); });
  ops.add("affine_grid_generator", affine_grid);
  ops.add("grid_sampler grid_sampler_2d grid_sampler_3d",
          [](Call& c) { return Sampler(c).sample(); });
}

}  // namespace flyback::import

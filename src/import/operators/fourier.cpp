// The operators of `torch.fft`, and `stft`.
#include <cmath>

#include "base/error.h"
#include "base/util.h"
#include "import/complex.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

constexpr int kForward = -1, kInverse = 1;

Complex transformed_along(const Complex& z, int axis, int sign) {
  const Complex rows = z.each([&](Value part) { return move_axis(part, axis, -1); });
  return fourier(rows, sign == kInverse).each([&](Value part) {
    return move_axis(part, -1, axis);
  });
}

/// The whole spectrum of `n` real numbers, from its first half.
Complex mirrored(const Complex& half, int axis, Expr n) {
  const Shape shape = with_size(half.re.shape(), axis, n);
  const Indices at = axes_of(shape);
  const Complex whole = half.each([&](Value part) {
    return reindex_padded(part, shape, with_size(at, axis, min(at[axis], n - at[axis])));
  });
  if (!whole.im) return whole;
  const Value is_mirrored = iota(half.re.graph(), less(n, 2 * at[axis]), DType::Bool, shape);
  return {whole.re, where(is_mirrored, -whole.im, whole.im)};
}

/// The result is divided by the number of elements to the power `exponent`. Where it is real, the
/// input holds half of the last axis. Else `last_length` may be more than the result shows of it.
void give_transform(Call& c, std::vector<int> axes, int sign, double exponent, Expr last_length) {
  const Shape shape = shape_without_parts(c.layout());
  Complex z = complex_operand(c, c.at(0), widened(c.dtype()));
  if (axes.empty()) return give_complex(c, z);
  const int last = axes.back();
  axes.pop_back();
  const bool gives_real = !c.layout().is_complex;
  Expr count = last_length;
  for (const int axis : axes) count = count * shape[axis];
  const double scale = std::pow(static_cast<double>(static_value(count)), -exponent);
  if (scale != 1) z = z.each([&](Value part) { return part * scale; });
  if (!gives_real)
    z = cut_or_padded(transformed_along(cut_or_padded(z, last, last_length), last, sign), last,
                      shape.at(last));
  for (const int axis : axes)
    z = transformed_along(cut_or_padded(z, axis, shape.at(axis)), axis, sign);
  if (gives_real) z = transformed_along(mirrored(z, last, last_length), last, sign);
  give_complex(c, z);
}

Shape input_shape(const Call& c) { return shape_without_parts(c.self_tensor().layout()); }

/// The three operators to which PyTorch reduces the others.
void plain_transform(Call& c, int sign) {
  const Shape from = input_shape(c);
  const std::vector<int> axes =
      c.sizes("dim").empty() ? std::vector<int>() : c.axes("dim", static_cast<int>(from.size()));
  give_transform(c, axes, sign, 0.5 * static_cast<double>(c.integer("normalization")),
                 axes.empty() ? 1 : c.size("last_dim_size", from.at(axes.back())));
}

/// `torch.fft`'s. Without `dim` or `s` it takes the last `usual_axes`, or all if that is 0.
void public_transform(Call& c, int usual_axes, int sign, bool is_inverse) {
  const Shape from = require_axes(input_shape(c), 1), lengths = c.sizes(c.has("s") ? "s" : "n");
  const int rank = static_cast<int>(from.size());
  std::vector<int> axes = c.axes("dim", rank);
  if (!c.has("dim")) {
    const int count = usual_axes > 0    ? usual_axes
                      : lengths.empty() ? rank
                                        : static_cast<int>(lengths.size());
    axes.erase(axes.begin(), axes.end() - std::min(count, rank));
  }
  const Expr length = !c.layout().is_complex                    ? c.shape().at(axes.back())
                      : lengths.empty() || lengths.back() == -1 ? from[axes.back()]
                                                                : lengths.back();
  const std::string norm = c.word("norm", "backward");
  give_transform(c, axes, sign,
                 norm == "ortho"                      ? 0.5
                 : (norm == "backward") == is_inverse ? 1
                                                      : 0,
                 length);
}

void short_time_transform(Call& c) {
  if (c.flag("center", c.overload == "center") || c.flag("align_to_window"))
    unsupported("its input must already be padded");
  const int64_t n = c.integer("n_fft"), width = c.integer("win_length", n);
  const Expr hop = c.size("hop_length", n / 4);
  const Shape from = require_axes(input_shape(c), 1);
  Shape frames = with_size(from, -1, c.shape().at(from.size()));
  frames.emplace_back(n);
  c.context.assume(non_negative(from.back() - n), "a window fits");
  const Complex window = c.has("window") ? complex_operand(c, c["window"], c.dtype())
                                         : Complex{c.constant(1, c.dtype(), {width})};
  const Complex framed = complex_operand(c, c.at(0), c.dtype()).each([&](Value part) {
    return reindex(part, frames, [&](Indices at) {
      const Expr sample = at.end()[-2] * hop + at.back();
      at.pop_back();
      return with_size(at, -1, sample);
    });
  });
  const Complex centred = window.each(
      [&](Value part) { return reindex_padded(part, {n}, {axes_of({n})[0] - (n - width) / 2}); });
  const Complex spectra =
      cut_or_padded(fourier(framed * centred), -1, c.shape().at(from.size() - 1));
  const Value pairs = spectra.each(transpose).interleaved();  // A real result has this shape too.
  c.give(c.flag("normalized") ? pairs / std::sqrt(static_cast<double>(n)) : pairs);
}

}  // namespace

void add_fourier(Operators& ops) {
  ops.define("_fft_r2c", [](Call& c) { plain_transform(c, kForward); });
  ops.define("_fft_c2r", [](Call& c) { plain_transform(c, kInverse); });
  ops.define("_fft_c2c",
             [](Call& c) { plain_transform(c, c.flag("forward") ? kForward : kInverse); });
  for (const std::string kind : {"", "r", "h"}) {
    for (const std::string direction : {"", "i"}) {
      const bool is_inverse = !direction.empty();
      const int sign = is_inverse ? kInverse : kForward;
      const auto define = [&](std::string_view suffix, int usual_axes) {
        ops.define(text("fft_{}{}fft{}", direction, kind, suffix),
                   [=](Call& c) { public_transform(c, usual_axes, sign, is_inverse); });
      };
      define("", 1), define("2", 2), define("n", 0);
    }
  }
  ops.define("stft", short_time_transform);
}

}  // namespace flyback::import

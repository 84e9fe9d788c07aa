// Fourier transforms of any static length. Each stage of a Cooley-Tukey FFT is a GEMM with a small
// DFT matrix. A large prime length becomes a convolution, by Bluestein's algorithm.
#include <bit>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/util.h"
#include "graph/products.h"
#include "import/complex.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

/// Stages aim at the first radix. A prime up to the second is a stage too.
constexpr int64_t kUsualRadix = 32, kLargestRadix = 128;
/// Larger tables of roots are computed in every call, so float32 data gets float32 ones.
constexpr int64_t kLargestFoldedTable = 2048;
constexpr int kForward = -1, kInverse = 1;

/// `exp(2 pi i * turns / n)`, for a formula of the axes of `shape`.
Complex roots(Value like, const Shape& shape, Expr turns, int64_t n) {
  const DType dtype =
      element_count(shape).hint() <= kLargestFoldedTable ? DType::F64 : like.dtype();
  const Value angle = iota(like.graph(), (turns + n / 2) % n - n / 2, dtype, shape) *
                      (2 * std::numbers::pi / static_cast<double>(n));
  return {cast(map(Op::Cos, {angle}), like.dtype()), cast(map(Op::Sin, {angle}), like.dtype())};
}

/// Cuts the axis short, or adds zeros.
Complex cut_or_padded(const Complex& z, int axis, Expr length) {
  return z.each([&](Value part) {
    const Shape shape = with_size(part.shape(), axis, length);
    return reindex_padded(part, shape, axes_of(shape));
  });
}

/// `shape`, with two axes in place of its last.
Shape split_last(Shape shape, Expr outer, Expr inner) {
  shape.back() = outer;
  shape.push_back(inner);
  return shape;
}

Complex direct(const Complex& z, int64_t n, int sign) {
  const Shape square = {n, n}, shape = z.re.shape();
  const Complex w = roots(z.re, square, sign * axes_of(square)[0] * axes_of(square)[1], n);
  const auto row = [&](const Complex& parts) {
    return z.im ? reshape(parts.interleaved(), with_size(parts.re.shape(), -1, 2 * n)) : parts.re;
  };
  const Value matrix = move_axis(Complex{row(conjugate(w)), row({w.im, w.re})}.interleaved(), 2, 1);
  const Value rows = reshape(row(z), {element_count(with_size(shape, -1, 1)), matrix.size(2)});
  const Value product = contract(rows, reshape(matrix, {2 * n, matrix.size(2)}));
  return Complex::from_interleaved(reshape(product, split_last(shape, n, 2)));
}

/// The divisor that best shares `n` out among the fewest stages, or 0.
int64_t radix_for(int64_t n) {
  const double size = std::log(static_cast<double>(n));
  const double ideal = size / std::ceil(size / std::log(kUsualRadix) - 1e-9);
  const auto miss = [&](int64_t radix) {
    return std::abs(std::log(static_cast<double>(radix)) - ideal);
  };
  int64_t best = 0;
  for (int64_t radix = 2; radix <= std::min(n, kLargestRadix); ++radix) {
    if (n % radix == 0 && (best == 0 || miss(radix) < miss(best))) best = radix;
  }
  return best;
}

Complex transformed(const Complex& z, int sign);

/// Since `2 j k = j^2 + k^2 - (k - j)^2`, the transform is a convolution with a chirp.
Complex as_convolution(const Complex& z, int64_t n, int sign) {
  const auto length = static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * n - 1));
  const Expr j = axes_of({n})[0], k = axes_of({length})[0], distance = min(k, length - k);
  const Complex chirp = roots(z.re, {n}, sign * j * j, 2 * n);
  const Complex filter =
      roots(z.re, {length}, -sign * distance * distance, 2 * n).each([&](Value part) {
        return part / length;
      });
  const Complex spectrum =
      transformed(cut_or_padded(z * chirp, -1, length), kForward) * transformed(filter, kForward);
  return cut_or_padded(transformed(spectrum, kInverse), -1, n) * chirp;
}

/// Along the last axis, without any scaling.
Complex transformed(const Complex& z, int sign) {
  const Shape shape = z.re.shape();
  const int64_t n = static_value(shape.back());
  if (n <= 1 || z.re.count() == 0) return z;
  const int64_t radix = radix_for(n);
  if (radix == n) return direct(z, n, sign);
  if (radix == 0) return as_convolution(z, n, sign);
  const Shape grid = {n / radix, radix};
  const Complex columns = z.each(
      [&](Value part) { return transpose(reshape(part, split_last(shape, radix, n / radix))); });
  const Complex twiddled = direct(columns, radix, sign) *
                           roots(z.re, grid, sign * axes_of(grid)[0] * axes_of(grid)[1], n);
  return transformed(twiddled.each(transpose), sign).each([&](Value part) {
    return reshape(transpose(part), shape);
  });
}

Complex transformed_along(const Complex& z, int axis, int sign) {
  const Complex rows = z.each([&](Value part) { return move_axis(part, axis, -1); });
  return transformed(rows, sign).each([&](Value part) { return move_axis(part, -1, axis); });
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
  if (!gives_real)
    z = cut_or_padded(transformed_along(cut_or_padded(z, last, last_length), last, sign), last,
                      shape.at(last));
  for (const int axis : axes) {
    z = transformed_along(cut_or_padded(z, axis, shape.at(axis)), axis, sign);
    count = count * shape[axis];
  }
  if (gives_real) z = transformed_along(mirrored(z, last, last_length), last, sign);
  const double scale = std::pow(static_cast<double>(static_value(count)), -exponent);
  give_complex(c, scale == 1 ? z : z.each([&](Value part) { return part * scale; }));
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
  const Shape frames = split_last(from, c.shape().at(from.size()), n);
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
      cut_or_padded(transformed(framed * centred, kForward), -1, c.shape().at(from.size() - 1));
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

// Each stage of a Cooley-Tukey FFT is a shorter transform, or a GEMM with a small DFT matrix. A
// large prime length becomes a convolution, by Bluestein's algorithm.
#include <bit>
#include <cmath>
#include <numbers>

#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/complex.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "select/families/fft.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

/// Stages aim at the first radix. A prime up to the second is a stage too.
constexpr int64_t kUsualRadix = 32, kLargestRadix = 128;
/// Larger tables of roots are computed in every call, so float32 data gets float32 ones.
constexpr int64_t kLargestFoldedTable = 2048;
constexpr int kForward = -1, kInverse = 1;

/// The packer has none, so what depends only on weights goes without.
bool has_kernel(Value rows, const Target& target) {
  return !rows.is_constant() && !fft_radices(rows.size(-1)->value, rows.dtype(), target).empty();
}

/// `exp(2 pi i * turns / n)`, for a formula of the axes of `shape`.
Complex roots(Value like, const Shape& shape, Expr turns, int64_t n) {
  const DType dtype =
      element_count(shape).hint() <= kLargestFoldedTable ? DType::F64 : like.dtype();
  const Value angle = iota(like.graph(), (turns + n / 2) % n - n / 2, dtype, shape) *
                      (2 * std::numbers::pi / static_cast<double>(n));
  return {cast(map(Op::Cos, {angle}), like.dtype()), cast(map(Op::Sin, {angle}), like.dtype())};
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

Complex transformed(const Complex& z, int sign, const Target& target);

/// Since `2 j k = j^2 + k^2 - (k - j)^2`, the transform is a convolution with a chirp.
Complex as_convolution(const Complex& z, int64_t n, int sign, const Target& target) {
  const auto length = static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * n - 1));
  const Expr j = axes_of({n})[0], k = axes_of({length})[0], distance = min(k, length - k);
  const Complex chirp = roots(z.re, {n}, sign * j * j, 2 * n);
  const Complex filter =
      roots(z.re, {length}, -sign * distance * distance, 2 * n).each([&](Value part) {
        return part / length;
      });
  const Complex spectrum = transformed(cut_or_padded(z * chirp, -1, length), kForward, target) *
                           transformed(filter, kForward, target);
  return cut_or_padded(transformed(spectrum, kInverse, target), -1, n) * chirp;
}

/// Along the last axis, without any scaling.
Complex transformed(const Complex& z, int sign, const Target& target) {
  const Shape shape = z.re.shape();
  const int64_t n = shape.back()->value;
  if (has_kernel(z.re, target)) return fourier(z, sign == kInverse);
  const int64_t radix = radix_for(n);
  if (radix == n) return direct(z, n, sign);
  if (radix == 0) return as_convolution(z, n, sign, target);
  const Shape grid = {n / radix, radix};
  const Complex columns = z.each(
      [&](Value part) { return transpose(reshape(part, split_last(shape, radix, n / radix))); });
  const Complex twiddled = transformed(columns, sign, target) *
                           roots(z.re, grid, sign * axes_of(grid)[0] * axes_of(grid)[1], n);
  return transformed(twiddled.each(transpose), sign, target).each([&](Value part) {
    return reshape(transpose(part), shape);
  });
}

}  // namespace

GraphPtr expand_fourier(const Graph& graph, const Context& context) {
  const auto lacks_kernel = [&](const Node& node) {
    return node.as<Fourier>() != nullptr && !has_kernel(node.operands[0], context.target);
  };
  const GraphPtr expanded =
      replace(graph, lacks_kernel, [&](const Node& old, const std::vector<Value>& in) {
        if (!old.is_constant && in[0].count().hint() >= kLeastRemarkedElements)
          context.remark(
              old, "fft may be slower than in eager, since each stage is a pass through memory");
        const Complex z{in[0], in.size() > 1 ? in[1] : Value()};
        const Complex first = cut_or_padded(transformed(z, kForward, context.target), -1,
                                            old.results[0].shape.back());
        return std::vector{first.re, first.imaginary()};
      });
  return expanded ? run_passes(std::array{rewrite::narrow}, *expanded, context) : nullptr;
}

}  // namespace flyback::select

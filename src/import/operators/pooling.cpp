// Pooling, as a reduction over each output position's window.
#include "base/error.h"
#include "base/util.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

/// One window along one axis: taps at `start + tap * step`, of which those before `end` count.
struct Window {
  Expr start, end, taps, step = 1;
};

/// The windows of the last `rank` axes, as formulas of the result's position.
class Windows {
 public:
  Windows(const Call& c, size_t rank,
          const std::function<Window(size_t axis, Expr position, Expr size, Expr count)>& window_of)
      : input_(c.self()), shape_(require_axes(c.shape(), rank)), first_(shape_.size() - rank) {
    const Indices at = axes_of(shape_);
    for (size_t i = first_; i < shape_.size(); ++i) {
      each.push_back(window_of(i - first_, at[i], input_.shape().at(i), shape_[i]));
      c.context.assume(less(0, input_.shape()[i]) * less(0, shape_[i]), "a window fits");
    }
    taps_ = mapped(each, [](const Window& window) { return window.taps; });
    shape_.push_back(element_count(taps_));
    const Indices tap = unflatten(axes_of(shape_).back(), taps_);
    map_.indices = at;
    for (size_t i = 0; i < rank; ++i) {
      const Expr index = map_.indices[first_ + i] = each[i].start + tap[i] * each[i].step;
      map_.guard = map_.guard * within(index, side(i)) * less(index, each[i].end);
    }
  }

  Expr side(size_t axis) const { return input_.shape()[first_ + axis]; }
  /// With the taps along a new last axis, and 0 for those outside.
  Value elements() const { return reindex(input_, {shape_, map_}); }
  Value is_inside() const { return iota(input_.graph(), map_.guard, DType::Bool, shape_); }
  /// Where each tap lies in the flattened pooled axes.
  Value flat_positions() const {
    const auto skipped = static_cast<ptrdiff_t>(first_);
    const Expr flat =
        offset_of({map_.indices.begin() + skipped, map_.indices.end()},
                  contiguous_strides({input_.shape().begin() + skipped, input_.shape().end()}));
    return iota(input_.graph(), flat, DType::I64, shape_);
  }

  std::vector<Window> each;

 private:
  Value input_;
  Shape shape_, taps_;
  size_t first_;
  IndexMap map_;
};

Windows sliding(const Call& c, size_t rank) {
  const Shape kernel = c.sizes("kernel_size", {}, rank), stride = c.sizes("stride", kernel, rank);
  const Shape padding = c.sizes("padding", {0}, rank), dilation = c.sizes("dilation", {1}, rank);
  return {c, rank, [&](size_t i, Expr position, Expr size, Expr) {
            return Window{position * stride[i] - padding[i], size + padding[i], kernel[i],
                          dilation[i]};
          }};
}

Windows adaptive(const Call& c, size_t rank) {
  return {c, rank, [](size_t, Expr position, Expr size, Expr count) {
            const std::optional<Expr> even = exact_quotient(size, count);
            if (even) return Window{position * *even, size, *even};
            return Window{position * size / count, ceil_div((position + 1) * size, count),
                          ceil_div(size, count) + 1};
          }};
}

void max_pool(Call& c, const Windows& windows) {
  const Value x = windows.elements(), inside = windows.is_inside();
  const Value candidates = where(inside, x, c.constant(lowest(x.dtype()), x.dtype()));
  const Value best = reduce(candidates, Combiner::Max);
  c.give(best);
  if (!c.wants_more()) return;
  // Eager takes the first of equals, but the last NaN.
  const Value positions = windows.flat_positions();
  const Value first =
      reduce(where(inside & equals(x, best), positions, symbolic::kUnbounded), Combiner::Min);
  c.give(where(is_nan(best), reduce(where(is_nan(x), positions, 0), Combiner::Max), first));
}

Value average_pool(const Call& c, const Windows& windows, bool counts_padding) {
  Expr count = 1;
  for (size_t i = 0; i < windows.each.size(); ++i) {
    const Window& window = windows.each[i];
    const Expr end = min(window.start + window.taps, window.end);
    count = count * (counts_padding ? end - window.start
                                    : min(end, windows.side(i)) - max(window.start, 0));
  }
  const Value total = reshape(sum(windows.elements()), c.shape());
  return total / c.formula(c.size("divisor_override", count), total.dtype(), c.shape());
}

}  // namespace

void add_pooling(Operators& ops) {
  for (size_t rank = 1; rank <= 3; ++rank) {
    ops.define(text("max_pool{0}d max_pool{0}d_with_indices", rank),
               [=](Call& c) { max_pool(c, sliding(c, rank)); });
    ops.define(text("adaptive_max_pool{}d", rank),
               [=](Call& c) { max_pool(c, adaptive(c, rank)); });
    ops.add(text("avg_pool{}d", rank), [=](Call& c) {
      return average_pool(c, sliding(c, rank), c.flag("count_include_pad", true));
    });
    ops.add(text("adaptive_avg_pool{0}d _adaptive_avg_pool{0}d", rank),
            [=](Call& c) { return average_pool(c, adaptive(c, rank), false); });
    ops.add(text("max_unpool{}d", rank), [=](Call& c) {
      std::vector<int> pooled = sequence(require_axes(c.shape(), rank).size());
      pooled.erase(pooled.begin(), pooled.end() - static_cast<ptrdiff_t>(rank));
      const Value zeros = merge_last(c.constant(0, c.dtype(), c.shape()), pooled);
      return reshape(scatter_along(zeros, -1, merge_last(c.tensor("indices"), pooled),
                                   merge_last(c.self(), pooled)),
                     c.shape());
    });
  }
}

}  // namespace flyback::import

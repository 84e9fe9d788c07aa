// Builds the nodes that move elements about: views, gathers, scatters and concatenation.
#pragma once

#include "graph/graph.h"

namespace flyback::graph {

/// A new shape for a tensor, and where in the old one each new position lies.
struct View {
  Shape shape;
  IndexMap map;
};

/// Each reshape of a view can multiply the divisions in its formulas. With more than this, the view
/// is stored first.
inline constexpr int kMostDivisions = 64;
int divisions_in(const Indices& formulas);

View reshaped(const Shape& from, const Shape& to);
View permuted(const Shape& from, const std::vector<int>& order);
View expanded(const Shape& from, const Shape& to);
View sliced(const Shape& from, int axis, Expr start, Expr length, Expr step = 1);
View selected(const Shape& from, int axis, Expr index);

/// `indices` are the operands that the map's `lookup`s stand for, each below its entry in
/// `extents`.
Value reindex(Value source, View view, std::vector<Value> indices = {}, Shape extents = {},
              bool clamps = false);
/// `index_of` maps the axes of `shape` to the source's indices.
Value reindex(Value source, const Shape& shape, const std::function<Indices(Indices)>& index_of);
/// As `reindex`, but positions outside the source are `outside`.
Value reindex_padded(Value source, const Shape& shape, const Indices& indices, Number outside = 0);

inline Value reshape(Value v, const Shape& shape) { return reindex(v, reshaped(v.shape(), shape)); }
inline Value flattened(Value v) { return reshape(v, {v.count()}); }
inline Value expand(Value v, const Shape& shape) { return reindex(v, expanded(v.shape(), shape)); }
inline Value permute(Value v, const std::vector<int>& order) {
  return reindex(v, permuted(v.shape(), order));
}
inline Value slice(Value v, int axis, Expr start, Expr length, Expr step = 1) {
  return reindex(v, sliced(v.shape(), axis, start, length, step));
}
inline Value select(Value v, int axis, Expr index) {
  return reindex(v, selected(v.shape(), axis, index));
}
/// Negative axes count from the end, of the result for `unsqueeze`.
Value unsqueeze(Value value, int axis);
Value move_axis(Value value, int from, int to);
inline Value transpose(Value value) { return move_axis(value, -1, -2); }

/// The result has the shape of `indices`, which replace the position along `axis`.
Value gather(Value source, int axis, Value indices);
Value scatter(Value base, Value updates, Scatter how, std::vector<Value> indices = {});
/// The inverse of `gather`.
Value scatter_along(Value base, int axis, Value indices, Value updates,
                    std::optional<Combiner> combiner = {}, bool distinct = false);
Value concatenate(std::vector<Value> parts, int axis);
Value stage(Value value, int axis = -1, int row_alignment = 0);
/// As `cast`, but of what a plain view is taken of, so that the view stays outermost.
Value cast_under_view(Value value, DType dtype);

Shape broadcast_shape(std::span<const Value> values);
/// `shape`, with `size` along `axis`.
Shape with_size(Shape shape, int axis, Expr size);

}  // namespace flyback::graph

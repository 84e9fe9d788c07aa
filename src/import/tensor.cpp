#include "import/tensor.h"

#include "base/error.h"
#include "base/util.h"
#include "import/reinterpret.h"

namespace flyback::import {

graph::Value Storage::read() const {
  return source ? reinterpreted(source->read(), layout.spec.dtype, layout.spec.shape) : value;
}

void Storage::write(graph::Value content) {
  if (aliased_unseen) unsupported("it writes to memory that a resized tensor shares");
  if (source)
    return source->write(reinterpreted(content, source->layout().spec.dtype, source->shape()));
  value = content;
  written = true;
}

Tensor::Tensor(graph::Value value, const Layout& layout, int parameter)
    : storage_(std::make_shared<Storage>(Storage{value, layout, parameter})),
      indices_(axes_of(value.shape())),
      layout_(layout) {}

graph::Value Tensor::read() const {
  return graph::reindex(storage_->read(), {shape(), {indices_}});
}

void Tensor::write(graph::Value value) const {
  storage_->write(graph::scatter(storage_->read(), graph::expand(value, shape()), {{indices_}}));
}

Tensor Tensor::reinterpreted(const Layout& layout) const {
  Tensor result(import::reinterpreted(read(), layout.spec.dtype, layout.spec.shape), layout);
  result.storage_->source = std::make_shared<Tensor>(*this);
  return result;
}

Tensor Tensor::viewed(const graph::View& view, const Layout& layout) const {
  Tensor result = *this;
  result.indices_ =
      mapped(indices_, [&](Expr index) { return at_indices(index, view.map.indices); });
  result.layout_ = layout;
  return result;
}

Tensor Tensor::paired_with(const Tensor& imaginary) const {
  Tensor result = *this;
  result.layout_.spec.shape.emplace_back(2);
  result.layout_.spec.strides.emplace_back(1);
  result.layout_.is_complex = true;
  const Expr part = axes_of(result.shape()).back();
  for (size_t axis = 0; axis < indices_.size(); ++axis)
    result.indices_[axis] = indices_[axis] + part * (imaginary.indices_[axis] - indices_[axis]);
  return result;
}

Tensor Tensor::whole() const {
  Tensor result = *this;
  result.layout_ = storage_->layout;
  result.indices_ = axes_of(result.shape());
  return result;
}

graph::View strided_view(const Layout& storage, const Shape& shape, const Shape& strides,
                         Expr offset) {
  const TensorSpec& held = storage.spec;
  const Expr flat = offset_of(axes_of(shape), strides) + offset - storage.offset;
  const Expr last = offset - storage.offset + span_of(shape, strides) - 1;
  const bool inside =
      (offset - storage.offset).hint() >= 0 && last.hint() < element_count(held.shape).hint();
  if (element_count(shape) != 0 && (!is_dense(held.shape, held.strides) || !inside)) {
    unsupported("its strides reach memory that is not part of the tensor");
  }
  return {shape, {unflatten(flat, held.shape, stride_order(held.strides))}};
}

}  // namespace flyback::import

// PyTorch's tensors during import: views of storages, whose content is a pure graph value.
#pragma once

#include "graph/indexing.h"

namespace flyback::import {

/// Where eager PyTorch would hold a tensor's elements.
struct Layout {
  TensorSpec spec;
  Expr offset = 0;
  bool is_complex = false;  ///< Then `spec` has one more axis, for the two parts of each element.
};

class Tensor;

struct Storage {
  graph::Value read() const;
  void write(graph::Value content);

  graph::Value value;  ///< Its content now, unless it has a source. Each write replaces it.
  Layout layout;
  int parameter = -1;
  bool written = false;
  bool aliased_unseen = false;  ///< Its memory has another name that writes would not reach.
  std::shared_ptr<const Tensor> source = {};  ///< The tensor whose bytes it shows as another dtype.
};

class Tensor {
 public:
  /// A tensor that is the whole of a new storage.
  Tensor(graph::Value value, const Layout& layout, int parameter = -1);

  graph::Value read() const;
  void write(graph::Value value) const;
  /// A view of the same storage. `layout` is where eager PyTorch has that view.
  Tensor viewed(const graph::View& view, const Layout& layout) const;
  /// Its bytes as the dtype of `layout`. Writes through either reach the other.
  Tensor reinterpreted(const Layout& layout) const;

  /// The complex view whose parts are this and another view of its storage.
  Tensor paired_with(const Tensor& imaginary) const;

  /// All of its storage.
  Tensor whole() const;

  const Shape& shape() const { return layout_.spec.shape; }
  const Layout& layout() const { return layout_; }
  Storage& storage() const { return *storage_; }

 private:
  std::shared_ptr<Storage> storage_;
  Indices indices_;  ///< The storage's index for each of this tensor's positions.
  Layout layout_;
};

/// The positions in a storage that `as_strided` means. `offset` counts from the storage's start.
graph::View strided_view(const Layout& storage, const Shape& shape, const Shape& strides,
                         Expr offset);

}  // namespace flyback::import

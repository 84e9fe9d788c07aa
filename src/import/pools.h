// Weights that overlap in memory, of which the model writes one: a KV cache and its slices, say.
// They become views of one piece of state, a pool. Other weights stay apart, free to be packed.
#pragma once

#include "import/import.h"
#include "import/tensor.h"

namespace flyback::import {

struct Pool {
  std::string name;
  Bytes content;
  DType dtype;

  Layout layout() const;
  bool holds(std::string_view weight) const;
  /// The weight with this content and layout, as a view of the pool's tensor.
  Tensor view(const Tensor& whole, std::string_view weight, const Layout& layout) const;
};

/// Of a model that was read with all its weights apart.
std::vector<Pool> find_pools(const Model& model);

/// Whether two weights, each with its content, have a byte in common.
bool share_memory(const TensorSpec& a, std::string_view of_a, const TensorSpec& b,
                  std::string_view of_b);

}  // namespace flyback::import

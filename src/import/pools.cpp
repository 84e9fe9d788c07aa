#include "import/pools.h"

#include "base/overlap.h"
#include "base/util.h"
#include "graph/arithmetic.h"

namespace flyback::import {
namespace {

struct Weight {
  const Parameter* parameter;
  Bytes content;

  const char* begin() const { return content.view.data(); }
  const char* end() const { return begin() + content.view.size(); }
};

bool needs_pool(std::span<const Weight> weights) {
  for (const Weight& one : weights) {
    const auto meets = [&](const Weight& other) {
      return &other != &one && share_memory(one.parameter->spec, one.content.view,
                                            other.parameter->spec, other.content.view);
    };
    if (one.parameter->written && std::ranges::any_of(weights, meets)) return true;
  }
  return false;
}

Pool pool_of(std::span<const Weight> weights, const char* end) {
  const Weight& first = weights.front();
  Pool pool{text("the pool of {}", first.parameter->name), first.content,
            first.parameter->spec.dtype};
  pool.content.view = {first.begin(), end};
  for (const Weight& weight : weights) {
    const DType own = weight.parameter->spec.dtype;
    if (own != pool.dtype)
      pool.dtype = graph::signed_like(bytes_of(own) < bytes_of(pool.dtype) ? own : pool.dtype);
  }
  return pool;
}

}  // namespace

Layout Pool::layout() const { return {{dtype, {std::ssize(content.view) / bytes_of(dtype)}, {1}}}; }

bool Pool::holds(std::string_view weight) const {
  return !weight.empty() && weight.data() >= content.view.data() &&
         weight.data() < content.view.end();
}

Tensor Pool::view(const Tensor& whole, std::string_view weight, const Layout& layout) const {
  const auto& [own_dtype, shape, strides] = layout.spec;
  const int64_t start = weight.data() - content.view.data(), size = bytes_of(dtype);
  if (start % size != 0) unsupported("the weights in {} are not aligned with each other", name);
  const auto flat = [&](DType type) {
    return Layout{{type, {std::ssize(weight) / bytes_of(type)}, {1}}, layout.offset};
  };
  Tensor span = whole.viewed(
      graph::sliced(whole.shape(), 0, start / size, std::ssize(weight) / size), flat(dtype));
  if (own_dtype != dtype) span = span.reinterpreted(flat(own_dtype));
  return span.viewed({shape, {{offset_of(axes_of(shape), strides)}}}, layout);
}

std::vector<Pool> find_pools(const Model& model) {
  std::vector<Weight> weights;
  for (const Parameter& parameter : model.graph->signature.parameters) {
    const auto content = model.weights.find(parameter.name);
    if (parameter.role >= Role::Constant && content != model.weights.end() &&
        !content->second.view.empty())
      weights.push_back({&parameter, content->second});
  }
  std::ranges::stable_sort(weights, {}, &Weight::begin);
  std::vector<Pool> pools;
  for (auto first = weights.begin(), next = first; first != weights.end(); first = next) {
    const char* end = first->end();
    for (; next != weights.end() && next->begin() < end; ++next) end = std::max(end, next->end());
    if (needs_pool({first, next})) pools.push_back(pool_of({first, next}, end));
  }
  return pools;
}

bool share_memory(const TensorSpec& a, std::string_view of_a, const TensorSpec& b,
                  std::string_view of_b) {
  if (std::max(of_a.begin(), of_b.begin()) >= std::min(of_a.end(), of_b.end())) return false;
  const auto numbers = [](const Shape& sizes) { return mapped(sizes, std::mem_fn(&Expr::hint)); };
  return overlap({of_a.data(), bytes_of(a.dtype), numbers(a.shape), numbers(a.strides)},
                 {of_b.data(), bytes_of(b.dtype), numbers(b.shape), numbers(b.strides)});
}

}  // namespace flyback::import

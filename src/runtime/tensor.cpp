#include "runtime/tensor.h"

#include <cstring>

#include "base/error.h"
#include "base/util.h"

namespace flyback::runtime {
namespace {

void copy_elements(const Tensor& from, const Tensor& to, size_t axis, const char* read,
                   char* written) {
  const int64_t size = bytes_of(from.dtype);
  if (axis == from.shape.size()) {
    std::memcpy(written, read, size);
    return;
  }
  for (int64_t i = 0; i < from.shape[axis]; ++i) {
    copy_elements(from, to, axis + 1, read + i * from.strides[axis] * size,
                  written + i * to.strides[axis] * size);
  }
}

}  // namespace

int64_t Tensor::bytes() const {
  if (contains(shape, 0)) return 0;
  int64_t span = 1, step = 0;
  bool is_possible = true;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    is_possible = is_possible && shape[axis] > 0 &&
                  !__builtin_mul_overflow(strides[axis] < 0 ? 1 - shape[axis] : shape[axis] - 1,
                                          strides[axis], &step) &&
                  !__builtin_add_overflow(span, step, &span);
  }
  if (!is_possible || __builtin_mul_overflow(span, bytes_of(dtype), &span))
    fail("a tensor has the impossible shape [{}] with strides [{}]", join(shape), join(strides));
  return span;
}

std::vector<int64_t> dense_strides(const std::vector<int64_t>& shape) {
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(shape[axis], 1), &stride))
      fail("a tensor has the impossible shape [{}]", join(shape));
  }
  return strides;
}

Bytes with_strides(const Tensor& from, const std::vector<int64_t>& strides) {
  const Tensor to{nullptr, from.dtype, from.shape, strides};
  Bytes copy = Bytes::zeros(to.bytes());
  if (copy.view.empty()) return copy;
  auto* written = const_cast<char*>(copy.view.data());
  if (from.strides == strides) {
    std::memcpy(written, from.data, copy.view.size());
  } else {
    copy_elements(from, to, 0, static_cast<const char*>(from.data), written);
  }
  return copy;
}

}  // namespace flyback::runtime

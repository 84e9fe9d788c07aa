// A tensor in someone's memory, with all its sizes known.
#pragma once

#include <vector>

#include "base/dtype.h"
#include "base/file.h"
#include "base/target.h"

namespace flyback::runtime {

struct Tensor {
  void* data = nullptr;
  DType dtype = DType::U8;
  std::vector<int64_t> shape = {}, strides = {};
  DeviceKind device = DeviceKind::Cpu;
  int ordinal = 0;

  /// From its first element to the end of its last. Throws if the layout is impossible.
  int64_t bytes() const;
};

std::vector<int64_t> dense_strides(const std::vector<int64_t>& shape);
/// The elements of a tensor in host memory, laid out with these strides.
Bytes with_strides(const Tensor& from, const std::vector<int64_t>& strides);

}  // namespace flyback::runtime

// A tensor in someone's memory, with all its sizes known.
#pragma once

#include <vector>

#include "base/dtype.h"
#include "base/file.h"
#include "base/overlap.h"
#include "base/target.h"

namespace flyback::runtime {

struct Tensor {
  void* data = nullptr;
  DType dtype = DType::U8;
  std::vector<int64_t> shape = {}, strides = {};
  DeviceKind device = DeviceKind::Cpu;
  int ordinal = 0;

  /// From its lowest byte to its highest. Throws if the layout is impossible.
  int64_t bytes() const;
  Footprint footprint() const { return {data, bytes_of(dtype), shape, strides}; }
  /// How many of those bytes negative strides put before `data`.
  int64_t bytes_before() const {
    return static_cast<int64_t>(reinterpret_cast<uintptr_t>(data) - footprint().extent().begin);
  }
};

std::vector<int64_t> dense_strides(const std::vector<int64_t>& shape);
/// The elements of a tensor in host memory, laid out with these strides.
Bytes with_strides(const Tensor& from, const std::vector<int64_t>& strides);

}  // namespace flyback::runtime

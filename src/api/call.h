// One call through the C API.
#pragma once

#include <dlpack/dlpack.h>

#include <random>

#include "runtime/instance.h"

namespace flyback::api {

/// What a session gives each of its calls.
struct Resources {
  std::function<runtime::Memory(size_t bytes, runtime::Stream)> allocate;
  std::shared_ptr<int32_t> fault;
  std::mt19937_64 seeds{std::random_device()()};
};

struct OwnedTensor {
  runtime::Tensor tensor;
  runtime::Memory owner;  ///< Null for a view of the caller's own input.
};

/// Returns the results that are tensors or numbers.
std::vector<OwnedTensor> call(runtime::Instance& instance, std::span<const DLTensor> inputs,
                              Resources& resources, runtime::Stream stream);

}  // namespace flyback::api

// Reads the tensors of any Python library by DLPack.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/tensor.h"

namespace flyback::python {

namespace nb = nanobind;

/// It takes a type's C exchange API if there is one, since a capsule costs several times as much.
/// A result is valid for as long as its tensor lives.
class TensorReader {
 public:
  runtime::Tensor operator()(nb::handle tensor);

 private:
  struct ExchangeApi;

  nb::object type_;
  const ExchangeApi* api_ = nullptr;
};

}  // namespace flyback::python

// Tensors as DLPack describes them.
#pragma once

#include <dlpack/dlpack.h>

#include "runtime/tensor.h"

namespace flyback::runtime {

/// Pinned memory counts as the CPU's, and managed memory as a GPU's.
Tensor from_dlpack(const DLTensor& tensor);
DLDataType to_dlpack(DType dtype);
DLDevice to_dlpack(DeviceKind device, int ordinal);
/// `owner` is dropped when the result's deleter runs.
DLManagedTensor* to_dlpack(Tensor tensor, std::shared_ptr<const void> owner);

}  // namespace flyback::runtime

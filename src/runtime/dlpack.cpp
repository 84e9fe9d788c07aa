#include "runtime/dlpack.h"

#include <algorithm>

#include "base/error.h"

namespace flyback::runtime {

Tensor from_dlpack(const DLTensor& given) {
  // Programs take e8m0 and pairs of e2m1 as bytes.
  constexpr int kE8M0 = 14, kE2M1 = 17;
  const bool is_bytes =
      given.dtype.code == kE8M0 || (given.dtype.code == kE2M1 && given.dtype.lanes == 2);
  const DLDataType dtype = is_bytes ? to_dlpack(DType::U8) : given.dtype;
  const auto type = std::ranges::find_if(all_dtypes(), [&](const DTypeTraits& t) {
    return t.dlpack_code == dtype.code && t.bytes * 8 == dtype.bits;
  });
  if (type == all_dtypes().end() || dtype.lanes != 1)
    fail("an input has a dtype that Flyback does not support");
  const int device = given.device.device_type;
  const bool on_gpu = device == kDLCUDA || device == kDLCUDAManaged;
  if (!on_gpu && device != kDLCPU && device != kDLCUDAHost)
    fail("an input is on a device that Flyback does not support");
  if (given.ndim < 0 || (given.ndim > 0 && given.shape == nullptr)) fail("an input has no shape");
  Tensor tensor{static_cast<char*>(given.data) + given.byte_offset,
                type->dtype,
                {given.shape, given.shape + given.ndim},
                {},
                on_gpu ? DeviceKind::Cuda : DeviceKind::Cpu,
                given.device.device_id};
  tensor.strides = given.strides == nullptr
                       ? dense_strides(tensor.shape)
                       : std::vector<int64_t>(given.strides, given.strides + given.ndim);
  if (given.data == nullptr && tensor.bytes() > 0) fail("an input has no data");
  return tensor;
}

DLDataType to_dlpack(DType dtype) {
  return {static_cast<uint8_t>(traits(dtype).dlpack_code),
          static_cast<uint8_t>(bytes_of(dtype) * 8), 1};
}

DLDevice to_dlpack(DeviceKind device, int ordinal) {
  return device == DeviceKind::Cuda ? DLDevice{kDLCUDA, ordinal} : DLDevice{kDLCPU, 0};
}

DLManagedTensor* to_dlpack(Tensor tensor, std::shared_ptr<const void> owner) {
  struct Held {
    Tensor tensor;
    std::shared_ptr<const void> owner;
    DLManagedTensor managed;
  };
  auto* held = new Held{std::move(tensor), std::move(owner), {}};
  auto& [data, dtype, shape, strides, device, ordinal] = held->tensor;
  held->managed = {{data, to_dlpack(device, ordinal), static_cast<int>(shape.size()),
                    to_dlpack(dtype), shape.data(), strides.data(), 0},
                   held,
                   [](DLManagedTensor* self) { delete static_cast<Held*>(self->manager_ctx); }};
  return &held->managed;
}

}  // namespace flyback::runtime

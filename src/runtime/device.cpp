#include "runtime/device.h"

#include <atomic>

#include "base/error.h"

namespace flyback::runtime {

Device& Device::open(DeviceKind kind, int ordinal) {
  return kind == DeviceKind::Cuda ? cuda_device(ordinal) : cpu_device();
}

void Device::synchronize_all() {
  for (Device* device : open_cuda_devices()) {
    device->synchronize();
    device->raise_fault();
  }
}

void Device::encode(const program::TensorMap&, uint64_t, const std::function<int64_t(Expr)>&,
                    uint64_t*) const {
  fail("this device has no copy engine for tensor maps");
}

void Device::raise_fault() {
  const std::atomic_ref<int32_t> flag(*fault());
  if (flag.load(std::memory_order_relaxed) == 0) return;
  const bool is_index = flag.exchange(0) == static_cast<int32_t>(program::Fault::IndexOutOfRange);
  fail("{}{}",
       is_index ? "an index is out of range"
                : "an assertion failed, or a mask does not select as many elements as it was given",
       target().is_cuda() ? " in an earlier call on the GPU" : "");
}

}  // namespace flyback::runtime

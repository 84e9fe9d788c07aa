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

Bytes Device::download_dense(const Tensor& tensor, Stream stream) {
  Bytes spanned = Bytes::zeros(tensor.bytes());
  auto* lowest = const_cast<char*>(spanned.view.data());
  const int64_t before = tensor.bytes_before();
  download({{{lowest, static_cast<char*>(tensor.data) - before, spanned.view.size()}}}, stream);
  const Tensor host{lowest + before, tensor.dtype, tensor.shape, tensor.strides};
  const std::vector<int64_t> dense = dense_strides(host.shape);
  return host.strides == dense ? spanned : with_strides(host, dense);
}

void Device::write_seed(void* to, uint64_t seed, Stream stream) {
  upload(to, {reinterpret_cast<const char*>(&seed), sizeof seed}, stream);
}

void Device::encode(const program::TensorMap&, uint64_t, const std::function<int64_t(Expr)>&,
                    uint64_t*) const {
  fail("this device has no TMA for tensor maps");
}

void Device::raise_fault(int32_t* reported) {
  const std::atomic_ref<int32_t> flag(reported != nullptr ? *reported : *fault());
  if (flag.load(std::memory_order_relaxed) == 0) return;
  const auto found = static_cast<program::Fault>(flag.exchange(0));
  fail("{}{}",
       found == program::Fault::IndexOutOfRange ? "an index is out of range"
       : found == program::Fault::DivisionByZero
           ? "an integer is divided by zero"
           : "an assertion failed: an operator got a value that it does not take, such as an "
             "invalid probability or class, or a mask does not select as many elements as it was "
             "given",
       target().is_cuda() ? " in an earlier call on the GPU" : "");
}

}  // namespace flyback::runtime

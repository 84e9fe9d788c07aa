// Calls with tensors in host memory, whatever the program's device.
#pragma once

#include "base/safetensors.h"
#include "runtime/instance.h"

namespace flyback::runtime {

class HostCall : public Caller {
 public:
  /// `inputs` are keyed by the parameters' names. An integer is a 0-d int64 tensor.
  HostCall(Instance& instance, const std::vector<StoredTensor>& inputs, uint64_t seed = 0);

  /// May be repeated, and then writes the same outputs.
  void run() { instance_.run(arguments_, *this); }
  /// `output_0`, `output_1`, ..., contiguous. Results that are not tensors or numbers are left out.
  std::vector<StoredTensor> results();

 private:
  void* allocate_output(int index, const Tensor& layout) override;
  Memory allocate(size_t bytes) override { return device_.allocate(bytes); }
  void* restride(size_t argument, const std::vector<int64_t>& strides, bool written) override;
  uint64_t seed() override { return seed_++; }
  Memory seed_tensor(Device& device) override;

  void* place(size_t argument, std::string_view content);

  Instance& instance_;
  Device& device_;
  uint64_t seed_;
  Memory seed_memory_;  ///< Kept, so that a timed call does not allocate.
  std::vector<StoredTensor> inputs_;
  std::vector<Argument> arguments_;
  std::map<size_t, Memory> placed_;
  std::map<int, std::pair<Memory, size_t>> outputs_;
};

}  // namespace flyback::runtime

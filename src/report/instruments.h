// Times single kernels on a device, and finds the device's own limits.
#pragma once

#include "runtime/device.h"

namespace flyback::report {

class Instruments {
 public:
  explicit Instruments(runtime::Device& device);

  /// Runs it once, alone, on the caches as they are. On a GPU, this is what it adds to a queue of
  /// kernels that do not overlap, so it includes its launch but none of the host's time.
  double time(const runtime::Dispatch& dispatch, runtime::Stream stream = nullptr);

  /// How fast all its processors read main memory.
  double bytes_per_second();
  /// The most multiplications and additions that it can do with operands of this type.
  double flops_per_second(DType operands, bool tf32);

 private:
  double time_all(std::span<const runtime::Dispatch> dispatches, runtime::Stream stream);
  double best_time(const runtime::Dispatch& dispatch);
  runtime::Dispatch spin(uint64_t cycles) const { return {spin_.get(), 1, 1, 0, {cycles}}; }

  runtime::Device& device_;
  std::unique_ptr<runtime::Replay> replay_;
  runtime::Memory spin_, read_;  ///< A GPU's two probes.
  double overhead_ = 0;          ///< What a timing takes beyond its kernels.
};

}  // namespace flyback::report

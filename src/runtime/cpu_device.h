// The processor that the runtime itself runs on.
#pragma once

#include "runtime/device.h"

namespace flyback::runtime {

class CpuDevice : public Device {
 public:
  Target target() const override { return Target::this_cpu(); }
  Memory reserve(size_t bytes) override;
  Memory allocate(size_t bytes, uint8_t byte) override;
  void upload(void* to, std::string_view from, Stream) override;
  void upload_all(std::span<const std::pair<void*, Bytes>> copies, Stream) override;
  void download(std::span<const Download> copies, Stream) override;
  Memory load(const program::Code& code, const Target& compiled_for) override;
  std::unique_ptr<Replay> make_replay(const Target&, const LaunchOptions&) override;
  double time(const std::function<void()>& enqueue, Stream) override;
  int32_t* fault() override;
  std::shared_ptr<int32_t> new_fault() override { return std::make_shared<int32_t>(0); }
};

}  // namespace flyback::runtime

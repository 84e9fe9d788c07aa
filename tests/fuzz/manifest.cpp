// An entry point of a `.fly` file's manifest, whose checksum a fuzzer could not guess. The runtime
// then follows it for one call, with kernels that do nothing.
#include "program/manifest.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/util.h"
#include "fuzz.h"
#include "runtime/host_call.h"

namespace flyback {
namespace {

constexpr int64_t kMostBytes = 1 << 20;

struct NoReplay : runtime::Replay {
  void run(std::span<const runtime::Dispatch>, runtime::Stream) override {}
};

/// The CPU's memory, in small amounts.
struct IdleDevice : runtime::Device {
  Device& cpu = runtime::cpu_device();

  Target target() const override { return {}; }
  runtime::Memory reserve(size_t bytes) override { return allocate(bytes, 0); }
  runtime::Memory allocate(size_t bytes, uint8_t byte) override {
    if (bytes > kMostBytes) fail("out of memory");
    return cpu.allocate(bytes, byte);
  }
  void upload(void* to, std::string_view from, runtime::Stream) override { cpu.upload(to, from); }
  void upload_all(std::span<const std::pair<void*, Bytes>> copies, runtime::Stream) override {
    cpu.upload_all(copies);
  }
  void download(std::span<const Download> copies, runtime::Stream) override {
    cpu.download(copies);
  }
  runtime::Memory load(const program::Code&, const Target&) override { return {}; }
  std::unique_ptr<runtime::Replay> make_replay(const Target&,
                                               const runtime::LaunchOptions&) override {
    return std::make_unique<NoReplay>();
  }
  double time(const std::function<void()>&, runtime::Stream) override { return 0; }
  int32_t* fault() override { return cpu.fault(); }
  std::shared_ptr<int32_t> new_fault() override { return cpu.new_fault(); }
};

void require_small(const TensorSpec& spec) {
  if (std::max(spec.bytes().hint(), element_count(spec.shape).hint()) > kMostBytes)
    fail("out of memory");
}

StoredTensor zeros_for(const Parameter& parameter) {
  const runtime::Tensor layout{nullptr, parameter.spec.dtype,
                               mapped(parameter.spec.shape, std::mem_fn(&Expr::hint))};
  runtime::Tensor dense = layout;
  dense.strides = runtime::dense_strides(layout.shape);
  if (parameter.role != Role::Integer)
    return {parameter.name, dense.dtype, dense.shape, Bytes::zeros(dense.bytes())};
  const int64_t value = parameter.value.hint();
  return {parameter.name, DType::I64, {}, Bytes::own({reinterpret_cast<const char*>(&value), 8})};
}

}  // namespace

void fuzz(const Bytes& input) {
  program::Program program;
  try {
    program = program::from_manifest(parse_json(input.view));
  } catch (const Json::exception&) {
    return;  // `parse_package` turns these into an `Error`.
  }
  program.str();
  program.target = {};
  IdleDevice device;
  std::vector<StoredTensor> inputs;
  std::vector<runtime::Memory> weights;
  for (const Result& result : program.signature.results) require_small(result.spec);
  for (const Parameter& parameter : program.signature.parameters) {
    require_small(parameter.spec);
    if (parameter.is_argument()) inputs.push_back(zeros_for(parameter));
    if (parameter.role >= Role::Constant)
      weights.push_back(device.reserve(parameter.spec.bytes().hint()));
  }
  runtime::Instance instance(std::make_shared<runtime::Executable>(std::move(program), device),
                             mapped(weights, [](const auto& weight) { return weight.get(); }));
  runtime::HostCall call(instance, inputs);
  call.run();
  call.results();
}

}  // namespace flyback

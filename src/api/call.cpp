#include "api/call.h"

#include <cstring>

#include "runtime/dlpack.h"

namespace flyback::api {
namespace {

using runtime::Memory;
using runtime::Tensor;

template <class Number>
OwnedTensor host_scalar(DType dtype, Number value) {
  const auto held = std::make_shared<Number>(value);
  return {{held.get(), dtype}, held};
}

class Call : public runtime::Caller {
 public:
  Call(runtime::Instance& instance, Resources& resources, runtime::Stream on)
      : instance_(instance),
        device_(instance.executable().device),
        resources_(resources),
        outputs_(instance.signature().outputs.size()) {
    stream = on;
    fault = resources.fault.get();
  }

  void run(std::span<const DLTensor> inputs) {
    for (const Parameter& parameter : instance_.signature().parameters) {
      if (parameter.is_argument()) parameters_.push_back(&parameter);
    }
    copies_.resize(inputs.size());
    for (const DLTensor& input : inputs) add_argument(runtime::from_dlpack(input));
    if (device_.is_capturing(stream)) device_.keep_for_graph(resources_.fault, stream);
    instance_.run(arguments_, *this);
  }

  OwnedTensor result(const Result& result) const {
    const runtime::Sizes& sizes = instance_.sizes();
    if (result.kind == Result::Kind::Integer) return host_scalar(DType::I64, sizes(result.value));
    if (result.kind == Result::Kind::Boolean)
      return host_scalar(DType::Bool, sizes(result.value) != 0);
    OwnedTensor view{sizes(result.spec)};
    if (result.kind == Result::Kind::Argument) {
      const size_t argument = instance_.argument_of(result.source);
      view.owner = copies_[argument];
      view.tensor.data = view.owner ? view.owner.get() : tensor_at(argument).data;
    } else {
      view.owner = outputs_[result.source];
      view.tensor.data = view.owner.get();
    }
    const int64_t offset = view.tensor.bytes() == 0 ? 0 : sizes(result.value);
    view.tensor.data = static_cast<char*>(view.tensor.data) + offset * bytes_of(view.tensor.dtype);
    view.tensor.device = instance_.executable().program.target.device;
    view.tensor.ordinal = device_.ordinal();
    return view;
  }

 private:
  const Tensor& tensor_at(size_t argument) const { return std::get<Tensor>(arguments_[argument]); }

  /// Whatever is still wrong with it afterwards, the instance reports.
  void add_argument(Tensor tensor) {
    const size_t position = arguments_.size();
    const Role role = position < parameters_.size() ? parameters_[position]->role : Role::Constant;
    const bool on_host = tensor.device == DeviceKind::Cpu;
    if (role == Role::Integer) {
      if (!on_host || tensor.dtype != DType::I64 || !tensor.shape.empty())
        fail("the input '{}' must be a 0-d int64 tensor on the CPU", parameters_[position]->name);
      int64_t value = 0;
      std::memcpy(&value, tensor.data, sizeof value);
      arguments_.emplace_back(value);
      return;
    }
    if (role == Role::Tensor && on_host && instance_.executable().program.target.is_cuda()) {
      require_copyable(position);
      const int64_t bytes = tensor.bytes(), before = tensor.bytes_before();
      const std::string_view content(static_cast<const char*>(tensor.data) - before, bytes);
      tensor.data = static_cast<char*>(copy_to_device(position, content)) + before;
      tensor.device = DeviceKind::Cuda;
      tensor.ordinal = device_.ordinal();
    }
    arguments_.emplace_back(std::move(tensor));
  }

  void require_copyable(size_t argument) const {
    const Parameter& parameter = *parameters_[argument];
    if (parameter.written) {
      fail(
          "the model writes its input '{}', which must be on its device, aligned to {} bytes and "
          "with the strides [{}]",
          parameter.name, kVectorBytes, join(parameter.spec.strides));
    }
    if (device_.is_capturing(stream)) {
      fail(
          "a CUDA graph cannot capture the copy of the input '{}': it must be on the GPU, aligned "
          "to {} bytes and with the strides [{}]",
          parameter.name, kVectorBytes, join(parameter.spec.strides));
    }
  }

  void* copy_to_device(size_t argument, std::string_view content) {
    copies_[argument] = allocate(content.size());
    device_.upload(copies_[argument].get(), content, stream);
    return copies_[argument].get();
  }

  void* restride(size_t argument, const std::vector<int64_t>& strides, bool) override {
    require_copyable(argument);
    Tensor host = tensor_at(argument);
    const Bytes dense = device_.download_dense(host, stream);
    host.data = const_cast<char*>(dense.view.data());
    host.strides = runtime::dense_strides(host.shape);
    return copy_to_device(argument, with_strides(host, strides).view);
  }

  void* allocate_output(int index, const Tensor& layout) override {
    return (outputs_[index] = allocate(layout.bytes())).get();
  }

  Memory allocate(size_t bytes) override { return resources_.allocate(bytes, stream); }
  uint64_t seed() override { return resources_.seeds(); }

  runtime::Instance& instance_;
  runtime::Device& device_;
  Resources& resources_;
  std::vector<const Parameter*> parameters_;
  std::vector<runtime::Argument> arguments_;
  std::vector<Memory> copies_, outputs_;
};

}  // namespace

std::vector<OwnedTensor> call(runtime::Instance& instance, std::span<const DLTensor> inputs,
                              Resources& resources, runtime::Stream stream) {
  Call call(instance, resources, stream);
  call.run(inputs);
  std::vector<OwnedTensor> results;
  for (const Result& result : instance.signature().results) {
    if (result.kind != Result::Kind::Literal) results.push_back(call.result(result));
  }
  return results;
}

}  // namespace flyback::api

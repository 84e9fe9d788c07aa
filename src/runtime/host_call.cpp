#include "runtime/host_call.h"

#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/util.h"

namespace flyback::runtime {
namespace {

template <class Number>
StoredTensor scalar(std::string name, DType dtype, Number value) {
  return {std::move(name),
          dtype,
          {},
          Bytes::own({reinterpret_cast<const char*>(&value), sizeof value})};
}

}  // namespace

HostCall::HostCall(Instance& instance, const std::vector<StoredTensor>& inputs, uint64_t seed)
    : instance_(instance), device_(instance.executable().device), seed_(seed) {
  std::vector<Parameter> wanted = instance.signature().parameters;
  std::erase_if(wanted, [](const Parameter& parameter) { return !parameter.is_argument(); });
  const std::string expected = join(mapped(wanted, [](const Parameter& parameter) {
    return text("'{}' as {}[{}]", parameter.name, parameter.spec.dtype, join(parameter.spec.shape));
  }));
  for (const Parameter& parameter : wanted) {
    const auto input = std::ranges::find(inputs, parameter.name, &StoredTensor::name);
    if (input == inputs.end()) {
      const auto given =
          mapped(inputs, [](const StoredTensor& other) { return text("'{}'", other.name); });
      fail("the input '{}' is missing: the program takes {}, but got {}", parameter.name, expected,
           given.empty() ? "nothing" : join(given));
    }
    inputs_.push_back(*input);
    const std::string_view content = input->data.view;
    if (parameter.role == Role::Integer) {
      if (input->dtype != DType::I64 || !input->shape.empty())
        fail("the input '{}' must be a 0-d int64 tensor", input->name);
      int64_t value = 0;
      std::memcpy(&value, content.data(), sizeof value);
      arguments_.emplace_back(value);
      continue;
    }
    Tensor tensor{const_cast<char*>(content.data()), input->dtype, input->shape,
                  dense_strides(input->shape)};
    if (!parameter.is_by_value()) {
      std::tie(tensor.device, tensor.ordinal) =
          std::pair(device_.target().device, device_.ordinal());
      tensor.data = place(arguments_.size(), content);
    }
    // A file cannot say that a tensor is broadcast, but its content can show it.
    for (size_t axis = 0; axis < std::min(tensor.shape.size(), parameter.spec.strides.size());
         ++axis) {
      if (parameter.spec.strides[axis] != 0) continue;
      Tensor repeated{const_cast<char*>(content.data()), tensor.dtype, tensor.shape,
                      tensor.strides};
      repeated.strides[axis] = 0;
      if (with_strides(repeated, dense_strides(tensor.shape)).view == content)
        tensor.strides[axis] = 0;
    }
    arguments_.emplace_back(tensor);
  }
  for (const StoredTensor& input : inputs) {
    if (std::ranges::count(wanted, input.name, &Parameter::name) > 0) continue;
    fail("the program has no input '{}': it takes {}", input.name,
         expected.empty() ? "none" : expected);
  }
}

void* HostCall::place(size_t argument, std::string_view content) {
  const Memory& memory = placed_[argument] = device_.allocate(content.size());
  device_.upload(memory.get(), content);
  return memory.get();
}

void* HostCall::restride(size_t argument, const std::vector<int64_t>& strides, bool) {
  auto& tensor = std::get<Tensor>(arguments_[argument]);
  tensor.data = const_cast<char*>(inputs_[argument].data.view.data());
  tensor.data = place(argument, with_strides(tensor, strides).view);
  tensor.strides = strides;
  return tensor.data;
}

void* HostCall::allocate_output(int index, const Tensor& layout) {
  auto& [memory, bytes] = outputs_[index];
  if (!memory || std::cmp_not_equal(bytes, layout.bytes())) {
    bytes = layout.bytes();
    memory = device_.allocate(bytes);
  }
  return memory.get();
}

Memory HostCall::seed_tensor(Device& device) {
  if (!seed_memory_) seed_memory_ = allocate(sizeof(uint64_t));
  device.write_seed(seed_memory_.get(), seed(), stream);
  return seed_memory_;
}

std::vector<StoredTensor> HostCall::results() {
  device_.synchronize();
  device_.raise_fault();
  const Sizes& sizes = instance_.sizes();
  std::vector<StoredTensor> stored;
  int number = 0;
  for (const Result& result : instance_.signature().results) {
    const std::string name = text("output_{}", number++);
    if (result.kind == Result::Kind::Integer)
      stored.push_back(scalar(name, DType::I64, sizes(result.value)));
    if (result.kind == Result::Kind::Boolean)
      stored.push_back(scalar(name, DType::Bool, sizes(result.value) != 0));
    if (result.kind > Result::Kind::Argument && result.kind != Result::Kind::Real) continue;

    const bool is_argument = result.kind == Result::Kind::Argument;
    const Memory& memory = is_argument ? placed_.at(instance_.argument_of(result.source))
                                       : outputs_.at(result.source).first;
    Tensor view = sizes(result.spec);
    const int64_t offset = view.bytes() == 0 ? 0 : sizes(result.value);
    view.data = static_cast<char*>(memory.get()) + offset * bytes_of(view.dtype);
    stored.push_back({name, view.dtype, view.shape, device_.download_dense(view)});
  }
  return stored;
}

}  // namespace flyback::runtime

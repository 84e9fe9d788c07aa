#include "call.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "runtime/host_call.h"
#include "tensor_reader.h"

namespace flyback::python {
namespace {

class PythonCaller : public runtime::Caller {
 public:
  PythonCaller(const nb::sequence& given, nb::handle framework, size_t output_count)
      : outputs(output_count), framework_(framework) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    stream = reinterpret_cast<runtime::Stream>(nb::cast<uintptr_t>(framework.attr("stream")()));
    arguments.reserve(nb::len(given));
    tensors.reserve(nb::len(given));
    for (const nb::handle argument : given) {
      tensors.push_back(nb::borrow(argument));
      if (nb::isinstance<nb::int_>(argument)) {
        arguments.emplace_back(nb::cast<int64_t>(argument));
      } else {
        arguments.emplace_back(read_(argument));
      }
    }
  }

  void copy_back() const {
    for (const auto& [original, copy] : written_copies_) framework_.attr("copy")(original, copy);
  }

  std::vector<runtime::Argument> arguments;
  std::vector<nb::object> tensors, outputs;

 private:
  nb::object empty(const runtime::Tensor& layout) const {
    return framework_.attr("empty")(name_of(layout.dtype), layout.shape, layout.strides);
  }

  void* allocate_output(int index, const runtime::Tensor& layout) override {
    const nb::gil_scoped_acquire python;
    return read_(outputs[index] = empty(layout)).data;
  }

  runtime::Memory allocate(size_t bytes) override {
    const nb::gil_scoped_acquire python;
    const nb::object block = empty({nullptr, DType::U8, {static_cast<int64_t>(bytes)}, {1}});
    return hold(block, read_(block).data);
  }

  void* restride(size_t argument, const std::vector<int64_t>& strides, bool written) override {
    const nb::gil_scoped_acquire python;
    const nb::object original = tensors[argument];
    const nb::object copy = copies_.emplace_back(framework_.attr("restrided")(original, strides));
    if (written) written_copies_.emplace_back(original, copy);
    // If it was only misaligned, the results that view it can still view the original.
    const runtime::Tensor given = read_(original);
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      if (given.shape[axis] > 1 && given.strides[axis] != strides[axis]) tensors[argument] = copy;
    }
    return read_(copy).data;
  }

  uint64_t seed() override {
    const nb::gil_scoped_acquire python;
    return nb::cast<uint64_t>(framework_.attr("seed")());
  }

  runtime::Memory seed_tensor(runtime::Device&) override {
    const nb::gil_scoped_acquire python;
    const nb::object drawn = framework_.attr("seed_tensor")();
    return hold(drawn, read_(drawn).data);
  }

  nb::handle framework_;
  TensorReader read_;
  std::vector<nb::object> copies_;
  std::vector<std::pair<nb::object, nb::object>> written_copies_;
};

nb::object result_of(const Result& result, const runtime::Instance& instance,
                     const PythonCaller& caller, nb::handle framework) {
  const runtime::Sizes& sizes = instance.sizes();
  switch (result.kind) {
    case Result::Kind::Integer: return nb::int_(sizes(result.value));
    case Result::Kind::Boolean: return nb::bool_(sizes(result.value) != 0);
    case Result::Kind::Real: return caller.outputs[result.source].attr("item")();
    case Result::Kind::Literal: return nb::module_::import_("json").attr("loads")(result.literal);
    default: break;
  }
  const bool is_output = result.kind == Result::Kind::Output;
  const Signature& signature = instance.signature();
  nb::object base = is_output ? caller.outputs[result.source]
                              : caller.tensors[instance.argument_of(result.source)];
  const TensorSpec& whole =
      is_output ? signature.outputs[result.source] : signature.parameters[result.source].spec;
  if (result.spec == whole && result.value == 0) return base;
  return framework.attr("view")(base, sizes(result.spec.shape), sizes(result.spec.strides),
                                sizes(result.value));
}

}  // namespace

runtime::Memory hold(nb::object object, void* address) {
  return {address, [held = object.release()](void*) {
            const nb::gil_scoped_acquire python;
            held.dec_ref();
          }};
}

runtime::Launcher& current_launcher() {
  thread_local runtime::Launcher launcher;
  return launcher;
}

nb::list call(runtime::Instance& instance, const nb::sequence& arguments, nb::handle framework) {
  PythonCaller caller(arguments, framework, instance.signature().outputs.size());
  caller.launcher = current_launcher();
  {
    const nb::gil_scoped_release others_may_run;
    instance.run(caller.arguments, caller);
  }
  caller.copy_back();
  nb::list results;
  for (const Result& result : instance.signature().results)
    results.append(result_of(result, instance, caller, framework));
  return results;
}

nb::list call_from_host(runtime::Instance& instance, const nb::sequence& arguments,
                        nb::handle framework) {
  runtime::Device& host = runtime::Device::open(DeviceKind::Cpu, 0);
  TensorReader read;
  std::vector<StoredTensor> inputs;
  for (const Parameter& parameter : instance.signature().parameters) {
    if (!parameter.is_argument()) continue;
    const runtime::Tensor given = read(arguments[inputs.size()]);
    inputs.push_back({parameter.name, given.dtype, given.shape, host.download_dense(given)});
  }
  const auto seed = nb::cast<uint64_t>(framework.attr("seed")());
  std::vector<StoredTensor> outputs;
  {
    const nb::gil_scoped_release others_may_run;
    runtime::HostCall on_device(instance, inputs, seed);
    on_device.run();
    outputs = on_device.results();
  }
  nb::list results;
  auto output = outputs.begin();
  for (const Result& result : instance.signature().results) {
    if (result.kind == Result::Kind::Literal) {
      results.append(nb::module_::import_("json").attr("loads")(result.literal));
      continue;
    }
    const auto& [name, dtype, shape, data] = *output++;
    const nb::object array =
        framework.attr("empty")(name_of(dtype), shape, runtime::dense_strides(shape));
    data.view.copy(static_cast<char*>(read(array).data), data.view.size());
    results.append(result.kind > Result::Kind::Argument ? array.attr("item")() : array);
  }
  return results;
}

}  // namespace flyback::python

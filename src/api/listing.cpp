#include "api/listing.h"

#include "base/util.h"
#include "runtime/dlpack.h"

namespace flyback::api {

Listing::Listing(const runtime::Model& model) {
  const DLDevice host = runtime::to_dlpack(DeviceKind::Cpu, 0),
                 own = runtime::to_dlpack(model.device.target().device, model.device.ordinal());
  for (const auto& [name, executable] : model.entries) {
    const Signature& signature = executable->program.signature;
    auto &inputs = arguments_.emplace_back(), &outputs = arguments_.emplace_back();
    for (const Parameter& parameter : signature.parameters) {
      if (!parameter.is_argument()) continue;
      inputs.push_back(
          describe(parameter.name, parameter.spec, parameter.role == Role::Tensor ? own : host));
      inputs.back().is_written = parameter.written ? 1 : 0;
    }
    for (const int number : sequence(signature.results.size())) {
      const Result& result = signature.results[number];
      const std::string output = text("output_{}", number);
      switch (result.kind) {
        case Result::Kind::Literal: break;
        case Result::Kind::Integer: outputs.push_back(describe(output, {DType::I64}, host)); break;
        case Result::Kind::Boolean: outputs.push_back(describe(output, {DType::Bool}, host)); break;
        default: outputs.push_back(describe(output, result.spec, own));
      }
    }
    entries_.push_back(
        {name.c_str(), inputs.data(), inputs.size(), outputs.data(), outputs.size()});
  }
}

flyback_argument Listing::describe(const std::string& name, const TensorSpec& spec,
                                   DLDevice device) {
  const std::vector<int64_t>& shape = shapes_.emplace_back(
      mapped(spec.shape, [](Expr size) { return size.is_constant() ? size->value : -1; }));
  return {texts_.emplace_back(name).c_str(),
          texts_.emplace_back(text("{}[{}]", spec.dtype, join(spec.shape))).c_str(),
          device,
          runtime::to_dlpack(spec.dtype),
          static_cast<int>(shape.size()),
          shape.data(),
          0};
}

}  // namespace flyback::api

// From a model with its weights to an entry point of a `.fly` file.
#include <bit>
#include <cmath>
#include <cstring>

#include "base/hash.h"
#include "base/util.h"
#include "compiler/compile.h"
#include "runtime/instance.h"

namespace flyback::compiler {
namespace {

template <class Element, class Widen>
rewrite::ValueRange range_of_elements(std::string_view bytes, Widen widen) {
  decltype(widen(Element())) low = 0, high = 0;
  bool whole = true;
  for (size_t at = 0; at < bytes.size(); at += sizeof(Element)) {
    Element element;
    std::memcpy(&element, bytes.data() + at, sizeof element);
    const auto value = widen(element);
    low = at == 0 ? value : std::min(low, value);
    high = at == 0 ? value : std::max(high, value);
    if constexpr (std::is_floating_point_v<decltype(low)>)
      whole = whole && value == std::floor(value);
  }
  return {static_cast<double>(low), static_cast<double>(high), whole};
}

rewrite::ValueRange range_of(std::string_view bytes, DType dtype) {
  const auto plain = [&]<class T>(T) { return range_of_elements<T>(bytes, [](T x) { return x; }); };
  switch (dtype) {
    case DType::Bool:
    case DType::U8: return plain(uint8_t());
    case DType::I8: return plain(int8_t());
    case DType::I16: return plain(int16_t());
    case DType::I32: return plain(int32_t());
    case DType::I64: return plain(int64_t());
    case DType::F32: return plain(0.0F);
    case DType::F64: return plain(0.0);
    case DType::BF16:
      return range_of_elements<uint16_t>(
          bytes, [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
    default:  // Infinities come out as 65536, which is just as far from any code.
      return range_of_elements<uint16_t>(bytes, [](uint32_t bits) {
        return std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112F;
      });
  }
}

/// Holds what the packer makes. Its memory starts as zeros, so that padding is the same in every
/// file.
class Packing : public runtime::Caller {
 public:
  Packing(const Signature& signature, const import::Weights& weights) {
    for (const Parameter& parameter : signature.parameters) {
      Bytes& content = sources.emplace_back(weights.at(parameter.name));
      const runtime::Sizes sizes;
      arguments.emplace_back(runtime::Tensor{const_cast<char*>(content.view.data()),
                                             parameter.spec.dtype, sizes(parameter.spec.shape),
                                             sizes(parameter.spec.strides)});
    }
    for (const TensorSpec& spec : signature.outputs) {
      const runtime::Memory memory = runtime::cpu_device().allocate(spec.bytes().hint());
      outputs.push_back(
          {{static_cast<char*>(memory.get()), static_cast<size_t>(spec.bytes().hint())}, memory});
    }
  }

  std::vector<runtime::Argument> arguments;
  std::vector<Bytes> sources, outputs;

 private:
  void* allocate_output(int index, const runtime::Tensor&) override {
    return const_cast<char*>(outputs[index].view.data());
  }
  runtime::Memory allocate(size_t bytes) override { return runtime::cpu_device().allocate(bytes); }
  void* restride(size_t, const std::vector<int64_t>&, bool) override {
    fail("a weight is not aligned to its elements");
  }
  uint64_t seed() override { return 0; }
};

}  // namespace

void add_entry(program::Package& package, const std::string& name, const import::Model& model,
               const Options& options) {
  std::map<std::string, rewrite::ValueRange> ranges;
  Compiled compiled =
      compile(*model.graph, options, Target::this_cpu(), [&](const Parameter& weight) {
        if (!ranges.contains(weight.name))
          ranges[weight.name] = range_of(model.weights.at(weight.name).view, weight.spec.dtype);
        return ranges[weight.name];
      });
  runtime::Instance packer(
      std::make_shared<runtime::Executable>(std::move(compiled.packer), runtime::cpu_device()), {});
  Packing packing(packer.signature(), model.weights);
  packer.run(packing.arguments, packing);

  auto result = packer.signature().results.begin();
  for (Parameter& parameter : compiled.main.signature.parameters) {
    if (parameter.role == Role::State)
      package.weights.try_emplace(parameter.name, model.weights.at(parameter.name));
    if (parameter.role != Role::Constant) continue;
    const bool is_packed = result->kind == Result::Kind::Output;
    const Bytes& content = (is_packed ? packing.outputs : packing.sources)[result++->source];
    // Entry points that pack a weight alike name it alike, and so share it.
    if (is_packed) parameter.name = "packed." + digest(content.view);
    package.weights.try_emplace(parameter.name, content);
  }
  package.entries.emplace_back(name, std::move(compiled.main));
}

}  // namespace flyback::compiler

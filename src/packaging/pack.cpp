#include "packaging/pack.h"

#include "base/error.h"
#include "base/hash.h"
#include "base/parallel.h"
#include "base/progress.h"
#include "base/util.h"

namespace flyback::packaging {
namespace {

using program::Operand;

/// Runs it one launch at a time, so that only the weights in work are in host memory beside what it
/// has made. Its outputs start as zeros, so padding is the same in every file.
std::vector<Bytes> pack(const runtime::Executable& packer, const std::vector<Bytes>& sources) {
  runtime::Device& device = packer.device;
  const std::vector<const program::Launch*> launches = launches_of(packer.program.steps);
  ensure(launches.size() == packer.program.steps.size(), "packing weights needs the host");
  Progress progress("packing weights", launches.size());
  const auto zeros = [](Expr bytes) { return Bytes::zeros(bytes.hint()); };
  const Bytes arena = zeros(packer.program.arena_bytes);
  std::vector<Bytes> outputs = mapped(packer.program.signature.outputs,
                                      [&](const TensorSpec& spec) { return zeros(spec.bytes()); });

  std::map<const Bytes*, runtime::Memory> on_gpu;
  const auto place_of = [&](const Bytes& content) -> const char* {
    if (!device.target().is_cuda()) return content.view.data();
    runtime::Memory& memory = on_gpu[&content];
    if (!memory) device.upload((memory = device.reserve(content.view.size())).get(), content.view);
    return static_cast<const char*>(memory.get());
  };
  const auto address_of = [&](const Operand& operand) {
    const void* address = device.fault();
    if (operand.kind == Operand::Kind::Parameter) address = place_of(sources[operand.index]);
    if (operand.kind == Operand::Kind::Output) address = place_of(outputs[operand.index]);
    if (operand.kind == Operand::Kind::Arena) address = place_of(arena) + operand.value.hint();
    return reinterpret_cast<uint64_t>(address);
  };
  const std::unique_ptr<runtime::Replay> replay =
      device.make_replay(packer.program.target, {.overlap = false, .graphs = false});
  for (const program::Launch* launch : launches) {
    runtime::Dispatch dispatch{packer.kernels[launch->code].get()};
    runtime::prepare(*launch, device, &Expr::hint, address_of, dispatch);
    replay->run({&dispatch, 1}, nullptr);
    for (const Operand& operand : launch->operands) {
      if (operand.kind == Operand::Kind::Parameter) release_pages(sources[operand.index]);
    }
    progress.advance();
  }
  for (const Bytes& output : outputs) {
    if (!on_gpu.contains(&output)) continue;
    const runtime::Device::Download copy{const_cast<char*>(output.view.data()),
                                         on_gpu[&output].get(), output.view.size()};
    device.download({&copy, 1});
  }
  device.raise_fault();
  return outputs;
}

}  // namespace

/// Returns the name under which the package has this memory: `name`, unless that is taken.
std::string Store::add(std::string name, const Bytes& content) {
  const auto [known, is_new] = names_.try_emplace({content.view.data(), content.view.size()});
  if (!is_new && !content.view.empty()) return known->second;
  while (!weights_.try_emplace(name, content).second) name += "'";
  return known->second = name;
}

void Store::fill(program::Program& entry, const runtime::Executable& packer,
                 const std::vector<std::string>& names, const std::vector<Bytes>& contents) {
  const std::vector<Bytes> packed = pack(packer, contents);
  const Progress progress("hashing weights");
  std::vector<std::string> checksums(packed.size());
  parallel_for(packed.size(), [&](size_t i) { checksums[i] = digest(packed[i].view); });
  const Signature& packing = packer.program.signature;
  size_t constants = 0, state = packing.parameters.size();
  for (Parameter& parameter : entry.signature.parameters) {
    if (parameter.role == Role::State)
      parameter.name = add(names.at(state), contents[state]), ++state;
    if (parameter.role != Role::Constant) continue;
    const Result& result = packing.results.at(constants++);
    if (result.kind != Result::Kind::Output) {
      parameter.name = add(names.at(result.source), contents[result.source]);
      continue;
    }
    // Entry points that pack a weight alike name it alike, and so share it.
    parameter.name = "packed." + checksums.at(result.source);
    weights_.try_emplace(parameter.name, packed[result.source]);
  }
}

}  // namespace flyback::packaging

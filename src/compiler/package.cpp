#include "compiler/package.h"

#include <set>

#include "base/hash.h"
#include "base/parallel.h"
#include "base/progress.h"
#include "base/util.h"
#include "compiler/value_range.h"
#include "runtime/instance.h"

namespace flyback::compiler {
namespace {

using program::Operand;

/// Runs the packer one launch at a time, so that only the weights in work are in memory beside
/// what it has made. Its outputs start as zeros, so padding is the same in every file.
std::vector<Bytes> pack(program::Program packer, const std::vector<Bytes>& sources) {
  const runtime::Executable code(std::move(packer), runtime::cpu_device());
  const std::vector<const program::Launch*> launches = launches_of(code.program.steps);
  ensure(launches.size() == code.program.steps.size(), "packing weights needs the host");
  Progress progress("packing weights", launches.size());
  const auto zeros = [](Expr bytes) { return Bytes::zeros(bytes.hint()); };
  const Bytes arena = zeros(code.program.arena_bytes);
  std::vector<Bytes> outputs = mapped(code.program.signature.outputs,
                                      [&](const TensorSpec& spec) { return zeros(spec.bytes()); });
  const auto address_of = [&](const Operand& operand) {
    const void* address = code.device.fault();
    if (operand.kind == Operand::Kind::Parameter) address = sources[operand.index].view.data();
    if (operand.kind == Operand::Kind::Output) address = outputs[operand.index].view.data();
    if (operand.kind == Operand::Kind::Arena) address = arena.view.data() + operand.value.hint();
    return reinterpret_cast<uint64_t>(address);
  };
  const std::unique_ptr<runtime::Replay> replay = code.device.make_replay(code.program.target, {});
  for (const program::Launch* launch : launches) {
    runtime::Dispatch dispatch{code.kernels[launch->code].get()};
    runtime::prepare(*launch, code.device, &Expr::hint, address_of, dispatch);
    replay->run({&dispatch, 1}, nullptr);
    for (const Operand& operand : launch->operands) {
      if (operand.kind == Operand::Kind::Parameter) release_pages(sources[operand.index]);
    }
    progress.advance();
  }
  code.device.raise_fault();
  return outputs;
}

/// Returns the name under which the package now has this content.
std::string add_weight(program::Package& package, std::string name, const Bytes& content) {
  const auto [known, is_new] = package.weights.try_emplace(name, content);
  if (is_new || known->second.view == content.view) return name;
  return add_weight(package, name + "'", content);
}

void add_entry(program::Package& package, const EntryPoint& entry) {
  const import::Weights& weights = entry.model.weights;
  std::map<std::string, rewrite::ValueRange> ranges;
  Compiled compiled =
      compile(*entry.model.graph, entry.options, Target::this_cpu(), [&](const Parameter& weight) {
        if (!ranges.contains(weight.name)) {
          const Progress progress("scanning weights");
          ranges[weight.name] = value_range(weights.at(weight.name), weight.spec.dtype);
        }
        return ranges[weight.name];
      });
  const Signature packing = compiled.packer.signature;
  const auto sources =
      mapped(packing.parameters, [&](const Parameter& source) { return weights.at(source.name); });
  const std::vector<Bytes> packed = pack(std::move(compiled.packer), sources);

  const Progress progress("hashing weights");
  std::vector<std::string> names(packed.size());
  parallel_for(packed.size(), [&](size_t i) { names[i] = "packed." + digest(packed[i].view); });
  auto result = packing.results.begin();
  for (Parameter& parameter : compiled.main.signature.parameters) {
    if (parameter.role != Role::Constant) continue;
    // Entry points that pack a weight alike name it alike, and so share it.
    if (result->kind == Result::Kind::Output) {
      parameter.name = names[result->source];
      package.weights.try_emplace(parameter.name, packed[result->source]);
    } else {
      parameter.name = add_weight(package, parameter.name, sources[result->source]);
    }
    ++result;
  }
  package.entries.emplace_back(entry.name, std::move(compiled.main));
}

/// An entry point that only reads what another writes must not take it for a constant.
void share_state(program::Package& package, std::span<EntryPoint> entries) {
  std::map<std::string, TensorSpec> written;
  for (const EntryPoint& entry : entries) {
    for (const Parameter& parameter : entry.model.graph->signature.parameters) {
      if (parameter.role != Role::State) continue;
      written.try_emplace(parameter.name, parameter.spec);
      package.weights.try_emplace(parameter.name, entry.model.weights.at(parameter.name));
    }
  }
  for (EntryPoint& entry : entries) {
    for (Parameter& parameter : entry.model.graph->signature.parameters) {
      if (parameter.role < Role::Constant || !written.contains(parameter.name)) continue;
      if (parameter.spec != written[parameter.name])
        fail("the entry points disagree on the layout of the buffer '{}'", parameter.name);
      parameter.role = Role::State;
    }
  }
}

}  // namespace

program::Package compile_package(std::span<EntryPoint> entries) {
  if (entries.empty()) fail("a .fly file needs an entry point");
  std::set<std::string> names;
  for (const EntryPoint& entry : entries) {
    if (entry.name.empty() || !names.insert(entry.name).second)
      fail("each entry point needs a name of its own, and '{}' is not one", entry.name);
    if (entry.options.target.device != entries[0].options.target.device)
      fail("the entry points '{}' and '{}' are for different devices", entries[0].name, entry.name);
  }
  program::Package package;
  share_state(package, entries);
  for (const EntryPoint& entry : entries) add_entry(package, entry);
  return package;
}

}  // namespace flyback::compiler

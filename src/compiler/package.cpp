#include "compiler/package.h"

#include <set>

#include "base/hash.h"
#include "base/parallel.h"
#include "base/progress.h"
#include "base/util.h"
#include "compiler/value_range.h"
#include "import/pools.h"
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

/// The package's weights. Tracing may give one tensor another name in each entry point, and one
/// name to different tensors, so only their memory tells which are the same.
class Store {
 public:
  explicit Store(program::Package& package) : weights_(package.weights) {}

  /// Returns the name under which the package has this memory: `name`, unless that is taken.
  std::string add(std::string name, const Bytes& content) {
    const auto [known, is_new] = names_.try_emplace({content.view.data(), content.view.size()});
    if (!is_new && !content.view.empty()) return known->second;
    while (!weights_.try_emplace(name, content).second) name += "'";
    return known->second = name;
  }

  /// Entry points that pack a weight alike name it alike, and so share it.
  std::string add_packed(const std::string& checksum, const Bytes& content) {
    return weights_.try_emplace("packed." + checksum, content).first->first;
  }

 private:
  std::map<std::string, Bytes>& weights_;
  std::map<std::pair<const void*, size_t>, std::string> names_;
};

program::Program compile_entry(const EntryPoint& entry, Store& store) {
  const import::Weights& weights = entry.model.weights;
  std::map<std::string, rewrite::ValueRange> ranges;
  Compiled compiled =
      compile(*entry.model.graph, entry.options, Target::this_cpu(), [&](const Parameter& weight) {
        if (!ranges.contains(weight.name)) {
          const Progress progress("scanning weights");
          ranges[weight.name] = value_range(weights.at(weight.name), weight.spec);
        }
        return ranges[weight.name];
      });
  const Signature packing = compiled.packer.signature;
  const auto sources =
      mapped(packing.parameters, [&](const Parameter& source) { return weights.at(source.name); });
  const std::vector<Bytes> packed = pack(std::move(compiled.packer), sources);

  const Progress progress("hashing weights");
  std::vector<std::string> checksums(packed.size());
  parallel_for(packed.size(), [&](size_t i) { checksums[i] = digest(packed[i].view); });
  auto result = packing.results.begin();
  for (Parameter& parameter : compiled.main.signature.parameters) {
    if (parameter.role == Role::State)
      parameter.name = store.add(parameter.name, weights.at(parameter.name));
    if (parameter.role != Role::Constant) continue;
    parameter.name = result->kind == Result::Kind::Output
                         ? store.add_packed(checksums[result->source], packed[result->source])
                         : store.add(parameter.name, sources[result->source]);
    ++result;
  }
  return std::move(compiled.main);
}

/// An entry point that only reads what another writes must not take it for a constant.
void share_state(const import::Model& writer, import::Model& other) {
  for (const Parameter& state : writer.graph->signature.parameters) {
    if (!state.written || state.role != Role::State) continue;
    const std::string_view written = writer.weights.at(state.name).view;
    for (Parameter& weight : other.graph->signature.parameters) {
      if (weight.role < Role::Constant) continue;
      const std::string_view held = other.weights.at(weight.name).view;
      if (!import::share_memory(state.spec, written, weight.spec, held)) continue;
      if (held.data() != written.data() || weight.spec != state.spec) {
        unsupported("one entry point writes '{}', and another holds a different view of it as '{}'",
                    state.name, weight.name);
      }
      weight.role = Role::State;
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
  for (const EntryPoint& writer : entries) {
    for (EntryPoint& other : entries) {
      if (&other != &writer) share_state(writer.model, other.model);
    }
  }
  program::Package package;
  Store store(package);
  for (const EntryPoint& entry : entries)
    package.entries.emplace_back(entry.name, compile_entry(entry, store));
  return package;
}

}  // namespace flyback::compiler

#include "packaging/package.h"

#include <set>

#include "base/progress.h"
#include "base/util.h"
#include "compiler/toolchain.h"
#include "import/pools.h"
#include "interpreter/interpreter.h"
#include "packaging/pack.h"
#include "packaging/recipe.h"
#include "packaging/value_range.h"

namespace flyback::packaging {
namespace {

/// This processor, at a level that others of its family have too. Without a C++ compiler, a GPU's
/// weights are packed by kernels for that GPU.
Target packer_target(const Target& target) {
  const bool has_avx2 = Target::this_cpu().cpu().has.int16_dot;
  const Target cpu = Target::named(DeviceKind::Cpu, has_avx2 ? "avx2" : "portable");
  try {
    if (target.is_cuda()) compiler::Toolchain::for_target(cpu)->cache();
  } catch (const Error&) {
    return target;
  }
  return cpu;
}

/// The interpreter stands in for a GPU that this machine lacks.
runtime::Executable runnable_packer(const compiler::Compiled& compiled) {
  const Target& target = compiled.packer.target;
  try {
    return {compiled.packer, runtime::Device::open(target.device)};
  } catch (const Error&) {
    if (!target.is_cuda()) throw;
  }
  return {interpreter::of_schedule(*compiled.packer_graph, {.target = target, .runs_once = true}),
          interpreter::device()};
}

std::set<int> parameters_read(const program::Program& packer) {
  std::set<int> read;
  for (const program::Launch* launch : launches_of(packer.steps)) {
    for (const program::Operand& operand : launch->operands) {
      if (operand.kind == program::Operand::Kind::Parameter) read.insert(operand.index);
    }
    for (const program::TensorMap& map : launch->maps) {
      if (map.base.kind == program::Operand::Kind::Parameter) read.insert(map.base.index);
    }
  }
  for (const Result& result : packer.signature.results) {
    if (result.kind == Result::Kind::Argument) read.insert(result.source);
  }
  return read;
}

/// The names of the weights that a checkpoint has, by address and size. Tied ones share both.
using SavedNames = std::multimap<std::pair<const char*, size_t>, std::string>;

Source source_of(const Parameter& weight, const import::Model& model, const SavedNames& saved) {
  const Bytes& content = model.weights.at(weight.name);
  Source source{{weight.name}, weight.spec};
  bool is_saved = model.saved.contains(weight.name);
  const auto [first, last] = saved.equal_range({content.view.data(), content.view.size()});
  for (const auto& [place, name] : std::ranges::subrange(first, last)) {
    if (name == weight.name || content.view.empty()) continue;
    source.names.push_back(name);
    is_saved = true;
  }
  if (!is_saved) source.kept = content;
  return source;
}

std::pair<program::Program, Recipe> compile_entry(const EntryPoint& entry, Store& store) {
  const import::Weights& weights = entry.model.weights;
  std::map<std::string, rewrite::ValueRange> ranges;
  const auto range_of = [&](const Parameter& weight) {
    if (!ranges.contains(weight.name)) {
      const Progress progress("scanning weights");
      ranges[weight.name] = loosened(value_range(weights.at(weight.name), weight.spec));
    }
    return ranges[weight.name];
  };
  compiler::Compiled compiled =
      compile(*entry.model.graph, entry.options, packer_target(entry.options.target), range_of);

  Recipe recipe{compiled.packer, {}};
  std::vector<Bytes> contents;
  SavedNames saved;
  for (const std::string& name : entry.model.saved) {
    const std::string_view content = weights.at(name).view;
    saved.emplace(std::pair(content.data(), content.size()), name);
  }
  const auto add_source = [&](const Parameter& weight, bool matters) {
    Source& source = recipe.sources.emplace_back(matters ? source_of(weight, entry.model, saved)
                                                         : Source{{}, weight.spec});
    if (ranges.contains(weight.name)) source.assumed = ranges[weight.name];
    contents.push_back(weights.at(weight.name));
  };
  const std::set<int> read = parameters_read(compiled.packer);
  for (const Parameter& weight : compiled.packer.signature.parameters)
    add_source(weight,
               read.contains(static_cast<int>(contents.size())) || ranges.contains(weight.name));
  for (const Parameter& weight : compiled.main.signature.parameters) {
    if (weight.role == Role::State) add_source(weight, true);
  }
  store.fill(compiled.main, runnable_packer(compiled), names_of(recipe), contents);
  return {std::move(compiled.main), std::move(recipe)};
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
  std::vector<Recipe> recipes;
  for (const EntryPoint& entry : entries) {
    auto [program, recipe] = compile_entry(entry, store);
    package.entries.emplace_back(entry.name, std::move(program));
    recipes.push_back(std::move(recipe));
  }
  for (const int i : sequence(recipes.size())) save_recipe(package, i, recipes[i]);
  return package;
}

}  // namespace flyback::packaging

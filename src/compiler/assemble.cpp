#include "compiler/assemble.h"

#include <utility>

#include "base/error.h"
#include "base/util.h"
#include "compiler/provenance.h"
#include "compiler/step_tree.h"
#include "compiler/variants.h"

namespace flyback::compiler {
namespace {

using program::Operand;
using Place = loops::Buffer::Place;

}  // namespace

program::Step host_step(const schedule::Schedule& plan, const schedule::Kernel& kernel) {
  const std::string origin = kernel.origins.empty() ? "" : kernel.origins.back()->str();
  if (const auto* require = std::get_if<graph::Require>(&kernel.host)) {
    return program::Require{require->condition, text("{} ({})", require->message, origin)};
  }
  const loops::Scalar load = kernel.parts[0].stores[0].value;
  return program::Read{operand_of(plan, load->buffer()), load->dtype,
                       std::get<graph::Read>(kernel.host).size, origin};
}

Operand operand_of(const schedule::Schedule& plan, loops::BufferId id) {
  id = plan.module.owner_of(id);
  const loops::Buffer& buffer = plan.module.buffers[id];
  if (buffer.place == Place::Parameter) return {Operand::Kind::Parameter, buffer.index};
  if (buffer.place == Place::Output) return {Operand::Kind::Output, buffer.index};
  const auto offset = plan.memory.offsets.find(id);
  if (offset != plan.memory.offsets.end()) return {Operand::Kind::Arena, 0, offset->second};
  ensure(buffer.place == Place::Temporary, "a kernel uses memory that it was not given");
  return {Operand::Kind::Late, id, buffer.elements * bytes_of(buffer.dtype)};
}

Choices::Choices(schedule::Schedule& plan, const Target& target)
    : target(target), class_of_(plan.kernels.size()) {
  std::unordered_map<std::string, size_t> by_source;
  for (const schedule::Kernel& kernel : plan.kernels) {
    const size_t index = candidates_.size();
    if (kernel.kind == schedule::Kind::Host) {
      candidates_.emplace_back();
      continue;
    }
    candidates_.push_back(codegen::candidates(plan.module, kernel, target));
    ensure(!candidates_.back().empty(), "no kernel fits {}", target.arch());
    const auto [entry, is_new] = by_source.try_emplace(generated(index, 0).source, classes.size());
    if (is_new) classes.push_back({entry->first, {}});
    classes[entry->second].kernels.push_back(index);
    class_of_[index] = entry->second;
  }
}

const codegen::Generated& Choices::generated(size_t kernel, size_t candidate) {
  const auto [entry, is_new] = generated_.try_emplace({kernel, candidate});
  if (is_new) entry->second = candidates_[kernel].at(candidate).generate();
  return entry->second;
}

void Choices::dictate(const std::function<size_t(const std::vector<std::string>&)>& choose) {
  const auto tiles_of_class = mapped(std::exchange(classes, {}), [&](const Class& group) {
    const size_t first = group.kernels[0];
    return mapped(sequence(candidates_[first].size()),
                  [&](int i) { return generated(first, i).tile; });
  });
  for (size_t kernel = 0; kernel < candidates_.size(); ++kernel) {
    const size_t count = candidates_[kernel].size();
    if (count == 0) continue;
    const std::vector<std::string>& tiles = tiles_of_class[class_of_[kernel]];
    const size_t chosen = count == 1 ? 0 : choose(tiles);
    if (chosen >= count) fail("`choose` gave {} for a kernel with {} candidates", chosen, count);
    class_of_[kernel] = classes.size();
    classes.push_back({generated(kernel, 0).source, {kernel}, chosen});
  }
}

program::Launch launch_of(const schedule::Schedule& plan, const codegen::Generated& generated) {
  program::Launch launch{.blocks = generated.blocks,
                         .threads = generated.threads,
                         .scratch_bytes = generated.scratch_bytes};
  for (const auto& [buffer, map] : generated.maps)
    launch.maps.emplace_back(map).base = operand_of(plan, buffer);
  launch.operands = mapped(generated.arguments, [&](const codegen::Argument& argument) {
    return std::visit(Overloaded{[&](loops::BufferId buffer) { return operand_of(plan, buffer); },
                                 [](Expr size) { return Operand{Operand::Kind::Size, 0, size}; },
                                 [](std::monostate) { return Operand{Operand::Kind::Errors}; }},
                      argument);
  });
  return launch;
}

namespace {

/// The condition that 32-bit indices reach far enough in all kernels that may use them.
Expr fits_narrow_indices(const schedule::Schedule& plan, Choices& choices) {
  std::vector<Expr> all, largest;
  for (size_t kernel = 0; kernel < plan.kernels.size(); ++kernel) {
    if (choices.candidates(kernel).empty()) continue;
    for (const Expr magnitude : choices.generated(kernel, choices.chosen(kernel)).magnitudes)
      push_unique(all, magnitude);
  }
  std::ranges::stable_sort(all, std::greater(), &Expr::hint);
  Expr fits = 1;
  for (const Expr magnitude : all) {
    const auto covers = [&](Expr other) { return proves_non_negative(other - magnitude); };
    if (std::ranges::any_of(largest, covers)) continue;
    largest.push_back(magnitude);
    fits = fits * non_negative(codegen::kLargestNarrowIndex - magnitude);
  }
  return fits;
}

}  // namespace

program::Program assemble(const schedule::Schedule& plan, Choices& choices) {
  program::Program program{choices.target, plan.module.signature, {}, plan.memory.arena_bytes, {}};
  std::unordered_map<std::string, int> code_of;
  std::map<int, std::string> wide_sources;  // By code.
  const auto step_of = [&](size_t index) -> program::Step {
    const schedule::Kernel& kernel = plan.kernels[index];
    if (kernel.kind == schedule::Kind::Host) return host_step(plan, kernel);
    const codegen::Generated& generated = choices.generated(index, choices.chosen(index));
    const auto [entry, is_new] =
        code_of.try_emplace(generated.source, static_cast<int>(program.codes.size()));
    if (is_new) program.codes.push_back({generated.name, generated.source});
    if (!generated.wide_source.empty())
      wide_sources.try_emplace(entry->second, generated.wide_source);
    program::Launch launch = launch_of(plan, generated);
    launch.code = entry->second;
    launch.provenance = provenance_of(plan, index);
    launch.provenance.tile = generated.tile;
    launch.provenance.costs = generated.remarks;
    launch.provenance.tuned = choices.is_tuned(index);
    return launch;
  };
  StepTree tree(program.steps);
  for (size_t index = 0; index < plan.kernels.size(); ++index) {
    const schedule::Kernel& kernel = plan.kernels[index];
    if (const auto* begin = std::get_if<graph::LoopBegin>(&kernel.host)) {
      tree.open_loop(begin->counter, begin->turns, kernel.condition);
    } else if (const auto* repeat = std::get_if<loops::Repeat>(&kernel.host)) {
      tree.close_loop(repeat->stops);
    } else {
      tree.add(step_of(index), kernel.condition);
    }
  }
  const Expr fits = fits_narrow_indices(plan, choices);
  if (fits == 1) return program;
  program::Program wide = program;
  for (const auto& [code, source] : wide_sources) wide.codes[code].source = source;
  return add_variant(std::move(wide), fits, std::move(program));
}

}  // namespace flyback::compiler

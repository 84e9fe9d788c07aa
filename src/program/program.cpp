#include "program/program.h"

#include "base/text.h"
#include "base/util.h"

namespace flyback::program {
namespace {

std::string describe(const Program& program, const Operand& operand) {
  switch (operand.kind) {
    case Operand::Kind::Parameter: return program.signature.parameters[operand.index].name;
    case Operand::Kind::Output: return text("output_{}", operand.index);
    case Operand::Kind::Arena: return text("arena + {}", operand.value);
    case Operand::Kind::Late: return text("late_{}", operand.index);
    case Operand::Kind::Size: return operand.value.str();
    default: return "errors";
  }
}

std::string describe(const Program& program, const std::vector<Step>& steps,
                     const std::string& indent) {
  std::string printed;
  for (const Step& step : steps) {
    printed += indent;
    if (const auto* launch = std::get_if<Launch>(&step)) {
      auto operands =
          mapped(launch->maps, [&](const TensorMap& map) { return describe(program, map.base); });
      for (const Operand& operand : launch->operands)
        operands.push_back(describe(program, operand));
      printed += text("launch {}[{} x {}]({})\n", program.codes[launch->code].name, launch->blocks,
                      launch->threads, join(operands));
    } else if (const auto* read = std::get_if<Read>(&step)) {
      printed += text("read {} from {}\n", read->size, describe(program, read->source));
    } else if (const auto* require = std::get_if<Require>(&step)) {
      printed += text("require {}\n", require->condition);
    } else if (const auto* branch = std::get_if<Branch>(&step)) {
      printed +=
          text("if {}:\n{}", branch->condition, describe(program, branch->then, indent + "  "));
      if (!branch->otherwise.empty())
        printed += text("{}else:\n{}", indent, describe(program, branch->otherwise, indent + "  "));
    } else if (const auto* loop = std::get_if<Loop>(&step)) {
      printed += text("for {} below {}{}:\n{}", loop->counter, loop->turns,
                      loop->stops == 0 ? "" : text(", until {}", loop->stops),
                      describe(program, loop->steps, indent + "  "));
    }
  }
  return printed;
}

}  // namespace

std::string Program::str() const { return describe(*this, steps, ""); }

const std::vector<Step>& typical_steps(const std::vector<Step>& steps) {
  const auto* branch = steps.size() == 1 ? std::get_if<Branch>(steps.data()) : nullptr;
  if (branch == nullptr || !branch->is_variant) return steps;
  return typical_steps(branch->condition.hint() != 0 ? branch->then : branch->otherwise);
}

std::vector<const Launch*> launches_of(const std::vector<Step>& steps) {
  std::vector<const Launch*> found;
  for (const Step& step : steps) {
    if (const auto* launch = std::get_if<Launch>(&step)) found.push_back(launch);
    if (const auto* branch = std::get_if<Branch>(&step)) {
      for (const auto* side : {&branch->then, &branch->otherwise}) {
        for (const Launch* inner : launches_of(*side)) found.push_back(inner);
      }
    }
    if (const auto* loop = std::get_if<Loop>(&step)) {
      for (const Launch* inner : launches_of(loop->steps)) found.push_back(inner);
    }
  }
  return found;
}

bool has_loops(const std::vector<Step>& steps) {
  return std::ranges::any_of(steps, [](const Step& step) {
    const auto* branch = std::get_if<Branch>(&step);
    return branch != nullptr ? has_loops(branch->then) || has_loops(branch->otherwise)
                             : std::holds_alternative<Loop>(step);
  });
}

}  // namespace flyback::program

#include "compiler/avoid_spills.h"

#include "base/util.h"

namespace flyback::compiler {
namespace {

constexpr size_t kMostAlternatives = 4;
/// The cost of a spill is unknown, and often small. No slower alternative than this replaces one.
constexpr double kSlowestAlternative = 1.15;

}  // namespace

bool avoid_spills(Choices& choices, const std::vector<program::Code>& built,
                  const std::vector<std::string>& warnings, const Toolchain& toolchain) {
  std::vector<std::string> warned;
  for (size_t i = 0; i < built.size(); ++i) {
    if (!warnings[i].empty()) warned.push_back(built[i].source);
  }
  std::vector<Choices::Class*> open;
  for (Choices::Class& group : choices.classes) {
    if (!group.is_tuned && contains(warned, group.source)) open.push_back(&group);
  }
  bool moved = false;
  for (size_t next = 1; next <= kMostAlternatives; ++next) {
    std::erase_if(open, [&](const Choices::Class* group) {
      const std::vector<codegen::Candidate>& ranked = choices.candidates(group->kernels[0]);
      return group->chosen != 0 || next >= ranked.size() ||
             ranked[next].seconds > kSlowestAlternative * ranked[0].seconds;
    });
    if (open.empty()) break;
    std::vector<program::Code> codes = mapped(open, [&](const Choices::Class* group) {
      const codegen::Generated& generated = choices.generated(group->kernels[0], next);
      return program::Code{generated.name, generated.source};
    });
    const std::vector<std::string> said = toolchain.build(codes);
    for (size_t i = 0; i < open.size(); ++i) {
      if (said[i].empty()) open[i]->chosen = next, moved = true;
    }
  }
  return moved;
}

}  // namespace flyback::compiler

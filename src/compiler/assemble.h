// From scheduled kernels, and a choice for each, to a program.
#pragma once

#include "codegen/codegen.h"

namespace flyback::compiler {

/// The candidates of every kernel. Kernels whose first choices have the same source, as repeated
/// layers do, form a class and choose together.
class Choices {
 public:
  Choices(schedule::Schedule& plan, const Target& target);

  struct Class {
    std::string source;  ///< Of its first candidate.
    std::vector<size_t> kernels;
    size_t chosen = 0;
    bool is_tuned = false;
  };

  const std::vector<codegen::Candidate>& candidates(size_t kernel) const {
    return candidates_[kernel];
  }
  const codegen::Generated& generated(size_t kernel, size_t candidate);
  size_t chosen(size_t kernel) const { return classes[class_of_[kernel]].chosen; }
  bool is_tuned(size_t kernel) const { return classes[class_of_[kernel]].is_tuned; }
  /// Asks for the choice of every kernel that has one, in order.
  void dictate(const std::function<size_t(const std::vector<std::string>& tiles)>& choose);

  Target target;
  std::vector<Class> classes;

 private:
  std::vector<std::vector<codegen::Candidate>> candidates_;
  std::vector<size_t> class_of_;
  std::map<std::pair<size_t, size_t>, codegen::Generated> generated_;
};

program::Operand operand_of(const schedule::Schedule& plan, loops::BufferId id);
program::Step host_step(const schedule::Schedule& plan, const schedule::Kernel& kernel);
/// All of a launch but its code and its provenance.
program::Launch launch_of(const schedule::Schedule& plan, const codegen::Generated& generated);
/// Its codes have source, and no binaries yet.
program::Program assemble(const schedule::Schedule& plan, Choices& choices);

}  // namespace flyback::compiler

// Nests a list of steps into a program's branches and loops.
#pragma once

#include "program/program.h"

namespace flyback::compiler {

class StepTree {
 public:
  explicit StepTree(std::vector<program::Step>& steps) : steps_(steps) {}

  /// The step runs only where `condition` holds.
  void add(program::Step step, Expr condition);
  /// What is added until `close_loop` is its body.
  void open_loop(Expr counter, Expr turns, Expr condition);
  void close_loop(Expr stops);

 private:
  struct OpenLoop {
    program::Loop loop;
    Expr condition;
  };

  std::vector<program::Step>& steps_;
  std::vector<OpenLoop> open_;
};

}  // namespace flyback::compiler

// Builds a program whose launches are closures.
#pragma once

#include <functional>

#include "compiler/step_tree.h"
#include "graph/graph.h"

namespace flyback::interpreter {

/// What a launch gets in one call.
struct Frame {
  std::vector<void*> buffers;  ///< Of its operands. One that is passed by value is in a copy.
  std::unordered_map<Expr, int64_t> sizes;
  int32_t& fault;

  /// `index_of` gives the indices' values by their ids.
  int64_t value_of(Expr formula, const std::function<int64_t(int64_t)>& index_of = {}) const;
};

class Steps {
 public:
  Steps(const Signature& signature, Expr arena_bytes);

  void launch(std::vector<program::Operand> buffers, Expr condition,
              std::function<void(const Frame&)> work);
  /// A `Read` or a `Require`. Later launches get the size that it reads.
  void on_host(program::Step step, Expr condition);
  void open_loop(const graph::LoopBegin& loop, Expr condition);
  void close_loop(Expr stops);

  program::Program program;

 private:
  compiler::StepTree tree_{program.steps};
  std::vector<Expr> sizes_;
  std::vector<size_t> lasting_sizes_;  ///< How many outlast each open loop.
};

}  // namespace flyback::interpreter

// The nodes of one exported graph, and of the graphs nested in them.
#pragma once

#include "import/call.h"
#include "import/schema.h"

namespace flyback::import {

class Body {
 public:
  Body(const Json& graph, Context& context, Sizes& sizes)
      : graph_(graph), context_(context), sizes_(sizes) {}

  /// What the graph's record says about one of its tensors or numbers.
  Expected expected(const Json& argument) const;
  /// Takes one argument for each of the graph's inputs, and returns its outputs.
  Arguments run(const Arguments& inputs);

 private:
  Argument read(const Json& argument) const;
  Argument read(const std::string& kind, const Json& value) const;
  void run_node(const Json& node);
  void run_operator(const std::string& name, Call& call);
  /// The formula by which later nodes know a number that an operator has worked out as `own`.
  Expr reconcile(Expr own, const Json& output);
  void run_nested(std::string_view name, const Json& inputs, Call& call);
  void run_flex_attention(const Json& inputs, Call& call);
  void run_cond(const Json& inputs, Call& call);
  void run_while_loop(const Json& inputs, Call& call);
  /// A `map` is a scan that `carries` nothing.
  void run_scan(const Json& inputs, Call& call, bool carries);
  /// A loop's body or test. It takes the turn's `own` values, and then what all turns share.
  std::vector<Value> run_turn(const Json& input, const std::vector<Value>& own,
                              const Arguments& shared);
  Arguments run_subgraph(const Json& input, const Arguments& arguments);

  const Json& graph_;
  Context& context_;
  Sizes& sizes_;
  std::unordered_map<std::string, Argument> named_;
};

/// The name that a tensor or symbolic number has in its graph, else empty.
std::string name_in_graph(const Json& argument);

}  // namespace flyback::import

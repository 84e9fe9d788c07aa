#include "rewrite/passes.h"

#include <array>

#include "graph/rebuild.h"

namespace flyback::rewrite {

graph::GraphPtr rewrite(const graph::Graph& graph, const Context& context) {
  static constexpr std::array kPasses = {
      narrow, group_experts, recognise_quantized, expand_sorts, find_key_ranges,
  };
  return run_passes(kPasses, graph, context);
}

}  // namespace flyback::rewrite

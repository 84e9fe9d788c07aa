#include "rewrite/passes.h"

#include <array>

#include "graph/rebuild.h"

namespace flyback::rewrite {

graph::GraphPtr rewrite(const graph::Graph& graph, const Context& context) {
  static constexpr std::array kPasses = {
<<<<<<< HEAD
      recognise_attention, narrow, group_experts, recognise_quantized, expand_sorts, split_scores,
=======
      narrow, unsort_experts, group_experts, recognise_quantized, expand_sorts, find_key_ranges,
>>>>>>> 8b5588b (wip unsort)
  };
  return run_passes(kPasses, graph, context);
}

}  // namespace flyback::rewrite

#include "rewrite/passes.h"

#include <array>

#include "graph/rebuild.h"

namespace flyback::rewrite {

graph::GraphPtr rewrite(const graph::Graph& graph, const Context& context) {
  static constexpr std::array kPasses = {
      recognise_attention, narrow,        find_gemms,
      unsort_experts,      group_experts, recognise_int8_convolutions,
      recognise_quantized, split_gates,   expand_sorts,
      split_scores,
  };
  return run_passes(kPasses, graph, context);
}

}  // namespace flyback::rewrite

#include "rewrite/passes.h"

#include <array>

#include "graph/rebuild.h"

namespace flyback::rewrite {

graph::GraphPtr rewrite(const graph::Graph& graph, const Context& context) {
  static constexpr std::array kPasses = {
      narrow,
      expand_sorts,
      recognise_quantized,
      find_key_ranges,
  };
  return run_passes(kPasses, graph, context);
}

}  // namespace flyback::rewrite

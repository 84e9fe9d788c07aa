// The operators that `benchmarks.operators` finds slower than eager, as docs/operators.md lists
// them.
#include <unordered_set>

#include "base/text.h"
#include "select/passes.h"

namespace flyback::select {
namespace {

struct SlowOperators {
  std::string_view names;  ///< Each has a space on both sides.
  bool on_cpu, on_gpu;
  std::string_view why;
};

constexpr std::array<SlowOperators, 11> kSlowOperators = {{
    {" sort argsort msort mode ", false, true, "a merge sort makes more passes than a radix sort"},
    {" erfinv special_ndtri ", true, true, "it is solved by Newton's method"},
    {" i0 special_i0e special_i1 special_i1e ", true, true, "both of its series are summed"},
    {" special_log_ndtr ", false, true, "the formulas of both its tails are computed"},
    {" erfc fmod sin cos tan ", true, false, "it is exact for any argument"},
    {" cumsum logcumsumexp ", true, false, "a scan along contiguous rows is scalar code"},
    {" _upsample_bilinear2d_aa _upsample_bicubic2d_aa ", true, false,
     "each pixel gathers its taps"},
    {" nonzero repeat_interleave ", true, true, "a scan finds the place of each element"},
    {" index_reduce ", true, false, "it sorts its updates, and makes several passes"},
    {" triangular_solve linalg_solve_triangular ", true, true, "its blocks are inverted"},
    {" multilabel_margin_loss_forward ", true, true, "it compares all pairs of classes"},
}};

}  // namespace

graph::GraphPtr remark_on_operators(const graph::Graph& graph, const Context& context) {
  std::unordered_set<const Origin*> seen;
  for (const graph::Node& node : graph.nodes()) {
    if (!node.origin || node.results.empty() ||
        element_count(node.results[0].shape).hint() < kLeastRemarkedElements)
      continue;
    const auto* map = node.as<graph::Map>();
    if (map != nullptr && map->op == Op::Pow && is_float(node.results[0].dtype) &&
        !context.target.is_cuda())
      context.remark(node, "a power may be slower than in eager, since it is taken in float64");
    if (!seen.insert(node.origin.get()).second) continue;
    const std::string_view name = node.origin->bare_op();
    for (const auto& [names, on_cpu, on_gpu, why] : kSlowOperators) {
      if ((context.target.is_cuda() ? on_gpu : on_cpu) &&
          names.find(text(" {} ", name)) != std::string_view::npos)
        context.remark(node, text("{} may be slower than in eager, since {}", name, why));
    }
  }
  return nullptr;
}

}  // namespace flyback::select

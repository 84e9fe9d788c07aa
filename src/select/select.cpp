#include "select/select.h"

#include <array>

#include "graph/rebuild.h"
#include "select/passes.h"

namespace flyback::select {
namespace {

// clang-format off
constexpr std::array kPasses = {
    remark_on_operators,
    multiply_codes,
    widen_float8,
    tile_groups,
    pack_gqa,
    pad_heads,
    unfuse_attention,
    read_quantized_caches,
    split_keys,
    lay_out_convolutions,
    reduce_thin_gemms,
    parallelize_scatters,
    spell_moments,
    split_long_rows,
    choose_gemm_families,
    split_k,
    stage_biases,
    keep_wide,
    stage_operands,
    skip_zeros,
};
// clang-format on

/// In multiplications: about a microsecond of a GPU without its tensor cores.
constexpr int64_t kLeastRemarkedWork = 1 << 24;

}  // namespace

bool is_worth_a_remark(const graph::Node& node) {
  return (node.operands[0].count() * node.operands[1].size(-2)).hint() >= kLeastRemarkedWork;
}

Selected select_kernels(const graph::Graph& graph, const Target& target,
                        const Target& packer_target, const RangeOfWeight& range_of) {
  std::vector<Remark> remarks;
  const graph::GraphPtr expanded = expand_fourier(graph, {{range_of, &remarks}, target});
  std::vector<Variant> variants = split_by_size(expanded ? *expanded : graph, target);
  for (Variant& variant : variants) {
    variant.remarks.insert(variant.remarks.end(), remarks.begin(), remarks.end());
    const Context context{{range_of, &variant.remarks}, target, variant.few_rows};
    variant.graph = run_passes(kPasses, *variant.graph, context);
  }
  Selected selected = split_frozen(graph.signature, std::move(variants));
  if (packer_target.device != target.device && needs_any(*selected.packer, &graph::Node::is_heavy))
    selected.packer = run_passes(kPasses, *selected.packer, Context{{}, packer_target});
  return selected;
}

}  // namespace flyback::select

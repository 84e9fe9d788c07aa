// What `select` does to each variant, in order. Each pass is one file. It returns a new graph, or
// null if it has nothing to change, and remarks on each slow path that it takes.
#pragma once

#include "select/families/families.h"
#include "select/select.h"

namespace flyback::select {

struct Context : rewrite::Context {
  Target target = {};
  Expr few_rows = 0;  ///< See `Variant`.
};

/// Splits each Fourier transform that no kernel takes whole into stages. It comes before the graph
/// has variants, which the GEMMs that it makes may need.
graph::GraphPtr expand_fourier(const graph::Graph& graph, const Context& context);
/// Changes nothing, and remarks on the large operators that are known to be slower than eager's.
graph::GraphPtr remark_on_operators(const graph::Graph& graph, const Context& context);
/// Makes a grouped GEMM that no family supports a batched one, over tiles of one group's rows.
graph::GraphPtr tile_groups(const graph::Graph& graph, const Context& context);
/// Pads heads with zeros to a multiple of 8, where a family then supports the attention.
graph::GraphPtr pad_heads(const graph::Graph& graph, const Context& context);
/// Spells out the attention that no family supports.
graph::GraphPtr unfuse_attention(const graph::Graph& graph, const Context& context);
/// Gives attention with few queries the bytes of a float8 or int8 KV cache themselves.
graph::GraphPtr read_quantized_caches(const graph::Graph& graph, const Context& context);
/// Split-KV beyond what a cluster does: a second kernel joins the parts by their log-sum-exps.
graph::GraphPtr split_keys(const graph::Graph& graph, const Context& context);
/// Chooses each convolution's layout: channels-last (NHWC) wherever its channels can fill vectors.
/// Depthwise convolutions become reductions over their taps.
graph::GraphPtr lay_out_convolutions(const graph::Graph& graph, const Context& context);
/// Spells as a reduction, or as elementwise work, each GEMM whose tiles would be mostly empty.
graph::GraphPtr reduce_thin_gemms(const graph::Graph& graph, const Context& context);
/// W8A8: where the model has quantized A as it has B, to int8 or e4m3, multiplies the codes.
graph::GraphPtr multiply_codes(const graph::Graph& graph, const Context& context);
/// Turns the float8 operands that the target cannot multiply into bfloat16, which holds them
/// exactly. An A with scales is dequantized.
graph::GraphPtr widen_float8(const graph::Graph& graph, const Context& context);
/// GQA packing: the few queries of the heads that share their keys become the rows of one head,
/// which reads the KV cache once.
graph::GraphPtr pack_gqa(const graph::Graph& graph, const Context& context);
/// Lets many threads share a scatter whose updates may meet, with the same bits in every run. It
/// finds the last update of each place, or sorts the updates by place and joins each group.
graph::GraphPtr parallelize_scatters(const graph::Graph& graph, const Context& context);
/// Spells a row's mean and squared deviations with sums. A long row is read only once.
graph::GraphPtr spell_moments(const graph::Graph& graph, const Context& context);
/// Splits long reductions and scans in two levels, so that many processors share them.
graph::GraphPtr split_long_rows(const graph::Graph& graph, const Context& context);
/// Gives each GEMM its family. One that cannot decode a quantized B gets it dequantized.
graph::GraphPtr choose_gemm_families(const graph::Graph& graph, const Context& context);
/// Split-K beyond what a cluster does: the next kernel sums the parts of a streaming GEMM.
graph::GraphPtr split_k(const graph::Graph& graph, const Context& context);
/// Puts in memory an attention's dense bias, if its kernel would gather it score by score.
graph::GraphPtr stage_biases(const graph::Graph& graph, const Context& context);
/// Fixes the rounding points: a value between two arithmetic steps stays wide if it has no other
/// use. It knows no device, but must follow the passes that add arithmetic.
graph::GraphPtr keep_wide(const graph::Graph& graph, const Context& context);
/// Puts the operands of heavy primitives in memory, in layouts that their kernels copy whole.
graph::GraphPtr stage_operands(const graph::Graph& graph, const Context& context);
/// Where a mask makes most of a GEMM's A zero, gives each tile of rows the range of K that is left.
graph::GraphPtr skip_zeros(const graph::Graph& graph, const Context& context);

/// Whether a heavy node has enough work for a slow path to matter.
bool is_worth_a_remark(const graph::Node& node);

}  // namespace flyback::select

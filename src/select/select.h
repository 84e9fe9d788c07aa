// The first stage that knows the device. For each size variant it chooses kernel families, layouts
// and staging, and spells out what no family supports.
#pragma once

#include "base/target.h"
#include "rewrite/passes.h"

namespace flyback::select {

/// On fewer elements, a call's fixed costs hide a slow operator or loop, so it gets no remark.
inline constexpr int64_t kLeastRemarkedElements = 1 << 19;

using rewrite::Remark;

/// The graph with narrower ranges and other hints for its sizes, which keep their names.
struct Variant {
  Expr condition = 1;  ///< It serves the calls for which this holds, and no earlier variant's does.
  graph::GraphPtr graph;
  bool is_tuned = true;
  Expr few_rows = 0;  ///< A formula that the condition keeps within `kSkinnyRows`.
  std::vector<Remark> remarks = {};
};

struct Selected {
  /// With constants in place of the frozen weights. The variants' differ only in their sizes.
  Signature signature;
  /// They take the same constants. The last one's condition is 1.
  std::vector<Variant> variants;
  /// Takes the frozen weights, and returns those constants in their order.
  graph::GraphPtr packer;
};

using RangeOfWeight = decltype(rewrite::Context::range_of);

/// The packer runs on `packer_target`, which is wherever the weights are.
Selected select_kernels(const graph::Graph& graph, const Target& target,
                        const Target& packer_target, const RangeOfWeight& range_of);

// Its first and last steps. Those between, which run on each variant, are in `passes.h`.

/// One variant for calls of few rows, if a skinny GEMM would serve them, and on a GPU one for each
/// doubling of the work, and one for calls with a size of 0.
std::vector<Variant> split_by_size(const graph::Graph& graph, const Target& target);
/// Moves what depends only on frozen weights out of the variants, unless that takes more memory.
Selected split_frozen(const Signature& signature, std::vector<Variant> variants);

}  // namespace flyback::select

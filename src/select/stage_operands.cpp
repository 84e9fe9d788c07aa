#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "select/operand_layout.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

/// With more rows than this in the other operand, several tiles read each element of this one.
/// Storing it once then costs less than computing or gathering it in each.
constexpr int kRowsWorthStoring = 256;
/// An operand this many times as large as its source, as a convolution's patches are, is gathered.
constexpr int kMostGrowth = 2;
/// Of a source this many times as large as the operand, only the operand is stored.
constexpr int kMostWaste = 4;
/// How many elementwise steps may lie between a parameter and a weight that is decoded on the way.
constexpr int kMostDecodingSteps = 8;

/// In multiplications: about 5 microseconds of `mma.sync`.
constexpr int64_t kLeastWgmmaWork = 1'000'000'000;

/// How a heavy primitive reads one of its operands.
struct Use {
  Expr readers;                    ///< How many rows of the other operand meet each of this one's.
  bool may_be_transposed = false;  ///< Its kernel can also copy it along the other axis.
  bool is_a = false;               ///< Of a GEMM, but not a convolution's patches.
  bool is_patches = false;         ///< It is the A of a convolution.
  bool is_b = false;               ///< Its kernel can decode it on the way.
  bool is_kv = false;              ///< Its kernel can look up the address of each row.
};

bool is_cheap_to_repeat(Value value, int budget = kMostDecodingSteps) {
  if (value.is_constant() || value.as<Input>() != nullptr || value.as<Fill>() != nullptr ||
      address_of(value))
    return true;
  if (budget == 0 || (value.as<Map>() == nullptr && value.as<Reindex>() == nullptr)) return false;
  return std::ranges::all_of(value.node->operands,
                             [&](Value from) { return is_cheap_to_repeat(from, budget - 1); });
}

bool reads_codes(Value value, int budget = kMostDecodingSteps) {
  if (value.as<Input>() != nullptr || value.as<Stage>() != nullptr)
    return (!is_float(value.dtype()) || is_float8(value.dtype())) && value.rank() > 1;
  return budget > 0 && std::ranges::any_of(value.node->operands, [&](Value from) {
           return reads_codes(from, budget - 1);
         });
}

/// In memory with padded rows along `axis`.
Value stage_padded(Value value, int axis) {
  const bool is_long = value.size(axis).hint() * bytes_of(value.dtype()) > 128;
  return stage(value, axis, is_long ? kTmaRowAlignment : kVectorBytes);
}

/// It is copied only if it turns out to have no stride for each axis.
Value with_strides(Value value) {
  const Stage how{.axis = value.rank() - 1, .row_alignment = kVectorBytes, .is_strided = true};
  return value.graph().add(how, {value}, {value.type()});
}

class Stager {
 public:
  Stager(const Node& heavy, const Context& context)
      : heavy_(heavy), context_(context), is_cuda_(context.target.is_cuda()) {}

  Value operator()(Value operand, const Use& use) const {
    const Value source = viewed(operand).source;
    if (use.is_a && is_worth_strides(operand, use)) return with_strides(operand);
    if (source.as<Input>() != nullptr) return of_parameter(operand, use);
    // A short reduction may become elementwise work, so it is not in memory for sure.
    if (source.as<Map>() == nullptr && source.as<Reindex>() == nullptr &&
        source.as<Reduce>() == nullptr)
      return operand;
    if (const std::optional<Address> address = address_of(operand)) {
      if (is_looked_up_in_place(operand, *address, use)) return operand;
      if (use.is_b || use.is_kv) remark("it is gathered in pieces that its kernel cannot copy");
    }
    return use.is_b && is_decoded_in_kernel(operand, use) ? operand : stored(operand, use);
  }

 private:
  static bool is_shared(const Use& use) { return use.readers.hint() > kRowsWorthStoring; }

  void remark(std::string_view why) const {
    if (is_worth_a_remark(heavy_))
      context_.remark(heavy_, text("an operand is copied on every call, since {}", why));
  }

  /// Whether TMA cannot follow its view, as of heads that are joined or windows that are cut out,
  /// and its GEMM is large enough to gain more from `wgmma` than a copy could cost.
  bool is_worth_strides(Value a, const Use& use) const {
    const auto [source, map] = viewed(a);
    const Expr offset = offset_of(map.indices, contiguous_strides(source.shape()));
    const Indices at = axes_of(a.shape());
    const bool is_strided = map.guard == 1 && at_indices(offset, {0, at[1], at[2]})->divisions == 0;
    return context_.target.chip().has.wgmma && is_shared(use) && !is_strided && !a.is_constant() &&
           (a.count() * use.readers).hint() >= kLeastWgmmaWork &&
           a.count().hint() <= kMostGrowth * source.count().hint();
  }

  Value of_parameter(Value operand, const Use& use) const {
    const int last = operand.rank() - 1;
    if (is_copyable(operand, last)) return operand;
    if (operand.is_constant()) return stage_padded(operand, last);
    const bool grows = operand.count().hint() > kMostGrowth * viewed(operand).source.count().hint();
    const bool transposes =
        use.may_be_transposed && bytes_of(operand.dtype()) == 2 && is_copyable(operand, last - 1);
    if (!is_cuda_ || !is_shared(use) || grows || transposes) return operand;
    remark("its rows are not contiguous and aligned to 16 bytes");
    return stage_padded(operand, last);
  }

  /// An index that is constant over a tile is a pointer offset or a TMA coordinate.
  bool is_looked_up_in_place(Value operand, const Address& address, const Use& use) const {
    const int last = operand.rank() - 1;
    const Indices axes = axes_of(operand.shape());
    const bool by_row = (address.indirect_axes & axes[last - 1]->indices) != 0;
    if (by_row) return use.is_kv && !is_shared(use) && is_copyable(operand, last);
    return is_copyable(operand, last) || (use.may_be_transposed && is_copyable(operand, last - 1));
  }

  bool is_decoded_in_kernel(Value operand, const Use& use) const {
    const Value source = viewed(operand).source;
    if ((!is_shared(use) || !is_cuda_) && is_cheap_to_repeat(source) && reads_codes(source))
      return true;
    return is_widened_in_registers(operand, context_.target);
  }

  /// Stores what the operand is a view of, so that other views of it share the copy.
  Value stored(Value operand, const Use& use) const {
    const auto [source, map] = viewed(operand);
    const int last = operand.rank() - 1;
    if (source.count().hint() > kMostWaste * operand.count().hint())
      return stage_padded(operand, last);
    // The source's axis that runs along the operand's last becomes contiguous.
    const Runs pairs(axes_of(operand.shape())[last], 2);
    for (int axis = source.rank() - 1; axis >= 0; --axis) {
      if (!pairs.split(map.indices[axis]).uses(symbolic::index_bit(Runs::kLane))) continue;
      // As of heads that are interleaved. Each of several tiles would gather it.
      if (is_cuda_ && is_shared(use) && !use.is_patches &&
          slope(map.indices[axis], pairs.whole) > 1 &&
          operand.count().hint() <= kMostGrowth * source.count().hint())
        return stage_padded(operand, last);
      const bool pads = is_cuda_ && map.indices[axis] == pairs.whole;
      return reindex(pads ? stage_padded(source, axis) : stage(source, axis),
                     {operand.shape(), map});
    }
    return reindex(stage(source), {operand.shape(), map});
  }

  const Node& heavy_;
  const Context& context_;
  bool is_cuda_;
};

}  // namespace

GraphPtr stage_operands(const Graph& graph, const Context& context) {
  return replace(graph, &Node::is_heavy, [&](const Node& old, const std::vector<Value>& operands) {
    const Stager staged(old, context);
    if (const auto* how = old.as<Contraction>()) {
      GemmOperands<Value> in = how->named(operands);
      in.a = staged(in.a, {.readers = in.b.size(1),
                           .may_be_transposed = true,
                           .is_a = !how->window,
                           .is_patches = how->window.has_value()});
      in.b = staged(in.b, {.readers = in.a.size(1), .may_be_transposed = true, .is_b = true});
      return std::vector{gemm(*how, in)};
    }
    const Attention& how = *old.as<Attention>();
    AttentionOperands<Value> in = how.named(operands);
    in.q = staged(in.q, {.readers = 1});
    const Expr readers = has_keys_for_each(in, in.q.size(2)) ? 1 : in.q.size(2);
    for (Value* kv : {&in.k, &in.v}) *kv = staged(*kv, {.readers = readers, .is_kv = true});
    const Attended result = attention(how, in);
    return std::vector{result.output, result.log_sum_exp};
  });
}

}  // namespace flyback::select

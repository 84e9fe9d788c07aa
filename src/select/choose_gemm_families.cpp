#include "base/text.h"
#include "base/util.h"
#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"
#include "rewrite/dequantized.h"
#include "rewrite/lookups.h"
#include "select/families/gpu_model.h"
#include "select/operand_layout.h"
#include "select/passes.h"

namespace flyback::select {

using namespace graph;

namespace {

constexpr int64_t kCpuVectorLanes = 16;

using Codes = OperandFormat::Codes;

/// Beyond this, `mma.sync` is better served by expanding the weights once.
constexpr int64_t kMostRowsWithoutWgmma = 256;
/// Otherwise Hopper's persistent GEMM is the faster for int8 weights without scales.
constexpr int64_t kMostRowsBoundByMemory = 128, kLeastStreamedWeights = 1 << 22;
/// In bytes. Padding would add too much to a shorter one.
constexpr int64_t kLeastPaddedRow = 512;

/// Each column's sum of B, as [1, 1, N]. Most of it may cancel against the GEMM, so a float32 scale
/// counts as the two half-precision numbers that stand for it in the kernel.
Value column_sums(const OperandFormat& format, const GemmOperands<Value>& in) {
  const auto wide = [&](Value per_block) {
    return spread_over_block(format, cast(per_block, DType::F32));
  };
  Value b = cast(unpacked_codes(format, in.b), DType::F32);
  if (in.zero_points) b = b - wide(in.zero_points);
  if (in.scales) {
    Value scales = wide(in.scales);
    if (format.has_wide_scales) {
      const Value high = widen(pin(cast(scales, format.dtype)));
      scales = high + pin(cast(scales - high, format.dtype));
    }
    b = b * scales;
  }
  return transpose(sum(in.offsets ? b + wide(in.offsets) : b));
}

/// W4A8: an A that the model quantized per row stays int8, for the integer tensor cores. By
/// `((a - z) * s) @ B^T = (a @ B^T - z * column_sums(B)) * s`. Null if that does not apply.
Value with_int8_a(const Contraction& how, GemmOperands<Value> in, GemmProblem problem,
                  const Context& context) {
  const bool is_b_frozen = std::ranges::all_of(std::array{in.zero_points, in.scales, in.offsets},
                                               [](Value v) { return !v || v.is_constant(); });
  problem.a_dtype = DType::I8;
  // A single row gains nothing by it, and a frozen A may be multiplied on the CPU, by the packer.
  if (how.b_format.codes != Codes::Int4 || problem.most_m == 1 || in.a.is_constant() ||
      !is_b_frozen || !skinny_refusal(problem, context.target).empty())
    return {};
  const std::optional<rewrite::Dequantized> a = rewrite::dequantized_in_rows(in.a, context);
  if (!a) return {};
  in.a = a->codes;
  const Value product = gemm(how, in);
  return (a->zero_points ? product - a->zero_points * column_sums(how.b_format, in) : product) *
         a->scales;
}

/// Frozen experts are packed K-major before they are picked.
Value with_packed_experts(Value b) {
  const auto picked = is_looked_up(b) && !is_copyable(b, 2) ? rewrite::as_picked(b) : std::nullopt;
  return picked && picked->all.is_constant() ? rewrite::pick(stage(picked->all), picked->ids) : b;
}

/// Frozen codes, with their rows padded for TMA.
Value with_aligned_rows(Value codes) {
  const auto picked = is_looked_up(codes) ? rewrite::as_picked(codes) : std::nullopt;
  const Value all = picked ? picked->all : codes;
  const Expr bytes = all.size(-1) * bytes_of(all.dtype());
  if (!all.is_constant() || divides(kTmaRowAlignment, bytes) || bytes.hint() < kLeastPaddedRow)
    return codes;
  const Value aligned = stage(all, -1, kTmaRowAlignment);
  return picked ? rewrite::pick(aligned, picked->ids) : aligned;
}

/// Whether no other family has a kernel that reads only B's own bytes, as fast as they come.
bool needs_streaming(const GemmProblem& problem, const GemmOperands<Value>& in,
                     const Target& target) {
  const OperandFormat& format = problem.how.b_format;
  if (in.group_ends || (problem.m == 1 && problem.b_is_looked_up)) return true;
  if (!format.is_quantized()) return false;
  const int64_t rows = problem.m.hint();
  if (!target.chip().has.wgmma) return rows <= kMostRowsWithoutWgmma;
  return !is_widened_in_registers(dequantized_b(format, in), target) ||
         (rows <= kMostRowsBoundByMemory && in.b.count().hint() >= kLeastStreamedWeights);
}

/// Above 8 rows the skinny GEMM takes two MMAs for each fragment, and is slower on 4-bit weights.
bool streams_faster(const GemmProblem& problem, const Target& target) {
  return target.chip().has.wgmma && problem.how.b_format.codes_per_element() > 1 &&
         problem.m->low > 8 && (problem.n * problem.k).hint() >= kLeastStreamedWeights &&
         streaming_refusal(problem, target).empty();
}

Value choose(const Node& old, GemmOperands<Value> in, const Context& context) {
  Contraction how = *old.as<Contraction>();
  in.b = with_packed_experts(in.b);
  if (context.target.chip().has.tma && how.b_format.codes_per_element() > 1)
    in.b = with_aligned_rows(in.b);
  const GemmProblem problem = GemmProblem::of(how, in, context.few_rows);
  const Refusal refusal = skinny_refusal(problem, context.target);
  if (refusal.empty()) {
    how.family = GemmFamily::Skinny;
    if (const Value in_integers = with_int8_a(how, in, problem, context)) return in_integers;
    if (!streams_faster(problem, context.target)) return gemm(how, in);
  }
  const Refusal not_streamed = streaming_refusal(problem, context.target);
  if (not_streamed.empty() && needs_streaming(problem, in, context.target)) {
    how.family = GemmFamily::Streaming;
    if (in.a_scales) in.a_scales = stage(in.a_scales);
    return gemm(how, in);
  }

  how.family = GemmFamily::Tiled;
  // A CPU decodes B as it packs each panel.
  if (!context.target.is_cuda() && how.b_format.is_quantized() && is_float(in.a.dtype()))
    return gemm(how, in);
  const OperandFormat format = std::exchange(how.b_format, {});
  const Value b = dequantized_b(format, in);
  if (format.is_quantized() && !is_widened_in_registers(b, context.target)) {
    context.remark(
        old, text("{} weights miss the decoding kernels, since {}",
                  format.codes_per_element() > 1 ? "4-bit" : "8-bit",
                  not_streamed.empty() ? "it has more than 256 rows, and the target lacks wgmma"
                                       : not_streamed));
  } else if (context.target.is_cuda() && is_worth_a_remark(old)) {
    if (!problem.uses_tensor_cores() && !splits_float32(problem, context.target)) {
      context.remark(old, text("a GEMM runs without tensor cores, since it is in {}{}",
                               in.a.dtype(), in.a.dtype() == DType::F32 ? " and TF32 is off" : ""));
    } else if (problem.most_m <= kSkinnyRows) {
      context.remark(old, text("a GEMM of few rows misses the decoding kernel, since {}", refusal));
    }
  } else if (!context.target.is_cuda() && is_worth_a_remark(old) &&
             b.size(1)->high < kCpuVectorLanes) {
    context.remark(old, text("a GEMM leaves its tiles mostly empty, since its N is below {}",
                             kCpuVectorLanes));
  }
  return gemm(how, {.a = in.a, .b = b, .group_ends = in.group_ends});
}

}  // namespace

GraphPtr choose_gemm_families(const Graph& graph, const Context& context) {
  const auto is_gemm = [](const Node& node) { return node.as<Contraction>() != nullptr; };
  return replace(graph, is_gemm, [&](const Node& old, const std::vector<Value>& in) {
    return std::vector{choose(old, old.as<Contraction>()->named(in), context)};
  });
}

}  // namespace flyback::select

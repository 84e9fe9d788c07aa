// The hooks that give a quantized B's zero points, scales and offsets.
#include "base/util.h"
#include "codegen/cuda/hooks.h"

namespace flyback::codegen::cuda {
namespace {

std::string_view format_name(graph::Packing packing) {
  return packing == graph::Packing::Nibbles ? "Int4"
         : packing == graph::Packing::Bytes ? "Int8"
                                            : "Unquantized";
}

void write_quant_params(Hooks& hooks, int64_t groups) {
  Printer& out = hooks.out;
  const Problem& problem = hooks.problem;
  // In the graph, `kKey` counts stretches of `kCodeRun` codes. Here it counts groups.
  loops::Substitution in_groups(
      out.pool(), loops::kKey,
      Expr::index(loops::kKey, groups) * (problem.k / (graph::kCodeRun * groups)));
  const auto params_of = [&](Scalar gemm) {
    return mapped(std::span(gemm->operands).subspan(kZeroPoint),
                  [&](Scalar param) { return in_groups(param); });
  };
  // All of a kernel's GEMMs compute them alike, each from its own loads.
  const std::vector<Scalar> params = params_of(problem.op),
                            loads = loops::all_of_kind(params, loops::Kind::Load);
  out.open("struct QuantInputs");
  for (size_t i = 0; i < loads.size(); ++i)
    out.line("Pack<{}, 1> v{};", stored_type(loads[i]->dtype), i);
  out.close(";");

  out.open(
      "static FLY_INLINE QuantInputs load_quant_inputs(const Params& p, Index column, Index "
      "group)");
  out.name_variable(loops::kKey, "group");
  const std::vector<Hooks::Alternative> alternatives = hooks.declare_alternatives("column");
  out.line("return {{{}}};", join(mapped(sequence(loads.size()), [&](int i) {
             const auto of_each = mapped(alternatives, [&](const Hooks::Alternative& alternative) {
               return loops::all_of_kind(params_of(alternative.gemm), loops::Kind::Load).at(i);
             });
             return text("load<1>({})", hooks.select_address(alternatives, of_each));
           })));
  out.close();

  out.open(
      "static FLY_INLINE QuantParams quant_params(const Params& p, const QuantInputs& inputs)");
  for (size_t i = 0; i < loads.size(); ++i) out.bind(loads[i], text("inputs.v{}[0]", i));
  out.line("return {{{}}};", join(mapped(params, [&](Scalar param) { return out.value(param); })));
  out.close();
}

}  // namespace

void write_quantization(Hooks& hooks) {
  const Problem& problem = hooks.problem;
  const graph::Contraction& gemm = problem.gemm();
  const int64_t groups = problem.quant_groups();
  const bool has_offsets = !problem.is_always(kOffset, 0);
  hooks.out.line("static constexpr Format kFormat = Format::{};", format_name(gemm.packing));
  hooks.out.line("using Dequantized = {};",
                 stored_type(problem.op->operands[groups == 0 ? kA : kZeroPoint]->dtype));
  hooks.constant("kGroups", groups);
  hooks.constant("kCodeBase", gemm.base);
  hooks.constant("kHasZeroPoints", !problem.is_always(kZeroPoint, 0));
  hooks.constant("kHasSmallZeroPoints", gemm.small_whole_zeros);
  hooks.constant("kHasScales", !problem.is_always(kScale, 1) || has_offsets);
  hooks.constant("kHasWideScales", problem.has_wide_scales());
  hooks.constant("kHasOffsets", has_offsets);
  if (groups > 0) write_quant_params(hooks, groups);
}

}  // namespace flyback::codegen::cuda

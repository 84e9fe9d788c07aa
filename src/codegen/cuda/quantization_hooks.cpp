// The hooks that give a quantized B's zero points, scales and offsets, and A's scales.
#include "base/util.h"
#include "codegen/cuda/hooks.h"

namespace flyback::codegen::cuda {
namespace {

std::string_view format_name(graph::OperandFormat::Codes codes) {
  static constexpr std::array names = {"Unquantized", "Int8", "Int4", "Table", "E4M3", "E2M1"};
  return names.at(static_cast<size_t>(codes));
}

void write_quant_params(Hooks& hooks) {
  Printer& out = hooks.out;
  const Problem& problem = hooks.problem;
  const auto params_of = [&](Scalar gemm) { return quant_params(out.pool(), gemm); };
  // All of a kernel's GEMMs compute them alike, each from its own loads.
  const std::vector<Scalar> params = params_of(problem.op),
                            loads = loops::all_of_kind(params, loops::Kind::Load);
  out.open("struct QuantInputs");
  for (size_t i = 0; i < loads.size(); ++i)
    out.line("Pack<{}, 1> v{};", stored_type(loads[i]->dtype), i);
  out.close(";");

  out.open(
      "static FLY_INLINE QuantInputs load_quant_inputs(const Params& p, Index batch, "
      "Index column, Index group)");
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
  const graph::OperandFormat& format = problem.gemm().b_format;
  const graph::GemmOperands<Scalar> in = problem.op->gemm_operands();
  hooks.out.line("static constexpr Format kFormat = Format::{};", format_name(format.codes));
  hooks.out.line("using Dequantized = {};",
                 stored_type(format.is_quantized() ? format.dtype : problem.element));
  hooks.constant("kGroups", format.is_quantized() ? problem.k->value / format.block.k : 0);
  hooks.constant("kCodeBase", format.base);
  hooks.constant("kHasZeroPoints", in.zero_points != nullptr);
  hooks.constant("kHasSmallZeroPoints", format.has_small_whole_zero_points);
  hooks.constant("kHasScales", in.scales != nullptr || in.offsets != nullptr);
  hooks.constant("kHasWideScales", format.has_wide_scales);
  hooks.constant("kHasOffsets", in.offsets != nullptr);
  if (format.is_quantized()) write_quant_params(hooks);
  if (format.codes != graph::OperandFormat::Codes::Table) return;
  hooks.out.open("static FLY_INLINE f32 table_entry(const Params& p, Index key)");
  hooks.out.line("return {};", hooks.out.value(in.table));
  hooks.out.close();
}

void write_a_scales(Hooks& hooks) {
  Printer& out = hooks.out;
  const Scalar scales = hooks.problem.op->gemm_operands().a_scales;
  hooks.constant("kHasAScales", scales != nullptr);
  if (scales == nullptr) return;
  ensure(scales->kind == loops::Kind::Load, "the scales of a GEMM's A are not in memory");
  out.open(
      "static FLY_INLINE const f32* a_scale_address(const Params& p, Index batch, Index row, "
      "Index key)");
  const std::string from = out.buffer(scales->buffer());
  out.line("return {} + ({});", from, out.index(scales->index));
  out.close();
}

}  // namespace flyback::codegen::cuda

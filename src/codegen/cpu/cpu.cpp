#include "codegen/cpu/cpu.h"

#include "base/util.h"

namespace flyback::codegen::cpu {
namespace {

bool is_division(Expr formula, uint64_t variables) {
  return (formula->kind == symbolic::Kind::Div || formula->kind == symbolic::Kind::Mod) &&
         formula.uses(variables);
}

}  // namespace

Generated generate(const Job& job) {
  using schedule::Kind;
  if (job.kernel.kind == Kind::Attention) return generate_attention(job);
  if (job.kernel.kind == Kind::Contraction) {
    if (is_skinny(job.module, job.kernel)) return generate_skinny_gemm(job);
    if (const std::optional<Generated> winograd = generate_winograd(job)) return *winograd;
    if (const std::optional<Generated> swapped = generate_swapped_gemm(job)) return *swapped;
    return generate_tiled_gemm(job);
  }
  if (job.kernel.kind == Kind::Rank) return generate_rank(job);
  if (job.kernel.kind == Kind::Order) return generate_order(job);
  if (job.kernel.kind == Kind::Search) return generate_search(job);
  if (job.kernel.kind == Kind::Segments) return generate_segments(job);
  if (job.kernel.kind == Kind::Scan) return generate_scan(job);
  if (job.kernel.kind == Kind::Scatter) return generate_scatter(job);
  const std::optional<Generated> stencil = generate_stencil(job);
  return stencil ? *stencil : generate_rows(job);
}

int lane_divisions(Expr formula) {
  int count = 0;
  walk(formula, [&](Expr part) { count += is_division(part, symbolic::index_bit(kLane)); });
  return count;
}

Expr plain_run_length(const loops::Pool& pool, const std::vector<Store>& stores, Expr variable) {
  if (variable.is_constant()) return 1;
  const Expr extent = variable->operands[0];
  std::vector<Expr> divisions, lengths = {extent};
  const auto inspect = [&](Expr formula) {
    walk(formula, [&](Expr part) {
      if (!is_division(part, variable->indices)) return;
      push_unique(divisions, part);
      const Expr length = part->operands[1];
      if (length->indices == 0 && length.hint() >= 4 && divides(length, extent))
        push_unique(lengths, length);
    });
  };
  for (const Store& store : stores) inspect(store.offset);
  for (const Scalar scalar : loops::in_order(pool.roots_of(stores))) {
    inspect(scalar->index);
    inspect(scalar->guard);
  }
  return std::ranges::min(lengths, {}, [&](Expr length) {
    const Runs runs(variable, length);
    int remaining = 0;
    for (const Expr division : divisions) remaining += lane_divisions(runs.split(division));
    return std::pair(remaining, -length.hint());
  });
}

void hoist_padding(Printer& out, std::span<const Scalar> roots, Expr lanes) {
  constexpr int64_t kMostZeros = 8192;  // As in `kZeros`.
  for (const Scalar load : out.missing(roots)) {
    if (load->kind != loops::Kind::Load || load->guard == 1 || !load->uses(kLane) ||
        !load->inputs.empty() || lanes->high > kMostZeros)
      continue;
    const Expr start = load->index - Expr::index(kLane, lanes);
    if ((start + load->guard).uses(symbolic::index_bit(kLane))) continue;
    const std::string name = out.fresh("from"), condition = out.condition(load->guard),
                      buffer = out.buffer(load->buffer());
    out.line("const auto* {} = {} ? {} + ({}) : kZeros<{}>;", name, condition, buffer,
             out.index(start), stored_type(load->dtype));
    out.bind(load,
             text(load->dtype == DType::Bool ? "bool(read({}, lane))" : "read({}, lane)", name));
  }
}

void open_lanes(Printer& out, std::span<const Scalar> roots, std::string_view variable,
                std::string_view count) {
  // GCC does not vectorize a select whose condition is the same for all lanes, as for padding. So
  // each such condition is spelled as a comparison with the lane.
  std::vector<Scalar> conditions;
  for (const Scalar step : out.missing(roots)) {
    if (step->is(Op::Select) && out.is_bound(step->operands[0]) && !step->operands[0]->uses(kLane))
      push_unique(conditions, step->operands[0]);
  }
  const auto limits = mapped(conditions, [&](Scalar condition) {
    const std::string limit = out.fresh("limit");
    out.line("const i32 {} = opaque({} ? 2 : 0);", limit, out.value(condition));
    return limit;
  });
  out.line("FLY_LANES");
  out.open("for (Index {0} = 0; {0} < {1}; ++{0})", variable, count);
  for (const int i : sequence(conditions.size()))
    out.bind(conditions[i], text("((i32({}) & 1) < {})", variable, limits[i]));
}

std::string entry_point(const Job& job, std::string_view call) {
  return text(
      "extern \"C\" [[gnu::visibility(\"default\")]]\n"
      "void {}(const fly::Params* arguments, Index task, [[maybe_unused]] char* scratch) {{\n"
      "  const fly::Params p = *arguments;\n  {};\n}}\n",
      job.name(), call);
}

}  // namespace flyback::codegen::cpu

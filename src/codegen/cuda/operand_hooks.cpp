// The hooks by which threads load operands: `source` for `cp.async`, and otherwise `gather`.
#include "base/util.h"
#include "codegen/cuda/hooks.h"
#include "codegen/cuda/lanes.h"
#include "codegen/passes.h"

namespace flyback::codegen::cuda {
namespace {

using loops::kColumn;
using loops::kK;
using loops::kRow;

constexpr std::string_view kParameters = "const Params& p, Index batch, Index line, Index chunk";

void open_operand(Hooks& hooks, std::string_view name, const ThreadLoaded& operand, bool copies) {
  hooks.out.open("struct {}", name);
  hooks.out.name_variable(operand.line, "line");
  if (!operand.inner.is_constant())
    hooks.out.name_variable(static_cast<int>(operand.inner->value), "chunk");
  hooks.constant("kTransposed", operand.is_transposed);
  hooks.constant("kCopies", copies);
  hooks.constant("kConstant", operand.is_constant);
  hooks.constant("kLooksUp", !operand.value->inputs.empty());
}

void open_source(Printer& out) { out.open("static FLY_INLINE Source source({})", kParameters); }

void open_gather(Printer& out, Scalar value) {
  out.open("static FLY_INLINE Pack<{}, {}> gather({})", stored_type(value->dtype), per_chunk(value),
           kParameters);
}

Scalar in_chunks(loops::Pool& pool, Scalar load, const Runs& chunks) {
  return split_into_runs(pool, {{.value = load}}, chunks)[0].value;
}

/// How many of a chunk's bytes lie within its line.
Expr valid_bytes(Scalar load, const Runs& chunks) {
  const Expr extent = chunks.whole->operands[0];
  const int64_t width = per_chunk(load);
  return divides(width, extent) ? kVectorBytes
                                : min(extent - chunks.run * width, width) * bytes_of(load->dtype);
}

/// Computes one chunk of `value` along `inner`, with zeros past the end, and returns its `Pack`.
std::string gather_chunk(Printer& out, Scalar value, Expr inner) {
  loops::Pool& pool = out.pool();
  const Runs chunks(inner, per_chunk(value));
  const Expr extent = inner.is_constant() ? 1 : inner->operands[0],
             position = chunks.run * chunks.length + chunks.lane;
  const Expr in_bounds = divides(chunks.length, extent) ? 1 : less(position, extent);
  Scalar lanes = loops::Substitution(
      pool, std::unordered_map<int64_t, Expr>{{inner.is_constant() ? -1 : inner->value, position}},
      in_bounds)(value);
  if (lanes->kind != loops::Kind::Load) {
    lanes =
        pool.apply(Op::Select, value->dtype,
                   {pool.formula(in_bounds, DType::Bool), lanes, pool.constant(0, value->dtype)});
  }
  return Lanes(out, per_chunk(value)).gather(lanes);
}

/// The B of several GEMMs. Each column selects its own weight, so merging them needs no copy.
void write_merged_b(Hooks& hooks, const ThreadLoaded& b, OperandPath path) {
  Printer& out = hooks.out;
  const bool copies = path == OperandPath::Copy && b.value->guard == 1;
  open_operand(hooks, "B", b, copies);
  if (copies) {
    const Runs chunks(b.inner, per_chunk(b.value));
    open_source(out);
    const std::vector<Hooks::Alternative> alternatives = hooks.declare_alternatives("line");
    const auto loads = mapped(alternatives, [&](const Hooks::Alternative& alternative) {
      return in_chunks(out.pool(), alternative.gemm->operands[kB], chunks);
    });
    out.line("return {{{}, int({})}};", hooks.select_address(alternatives, loads),
             out.index(valid_bytes(b.value, chunks)));
    out.close();
  }
  open_gather(out, b.value);
  for (const Hooks::Alternative& alternative : hooks.declare_alternatives("line")) {
    out.open("if ({})", alternative.condition);
    out.name_variable(kColumn, alternative.column);
    out.line("return {};", gather_chunk(out, alternative.gemm->operands[kB], b.inner));
    out.close();
  }
  out.line("return {{}};");
  out.close();
  out.close(";");
}

}  // namespace

void write_operand(Hooks& hooks, std::string_view name, const ThreadLoaded& operand) {
  Printer& out = hooks.out;
  const bool copies = is_copyable(out.module(), operand.value, operand.inner);
  open_operand(hooks, name, operand, copies);
  if (copies) {
    const Runs chunks(operand.inner, per_chunk(operand.value));
    const Scalar load = in_chunks(out.pool(), operand.value, chunks);
    open_source(out);
    const std::string from = out.buffer(load->buffer()),
                      start = out.index(load->index - chunks.lane),
                      bytes = out.index(valid_bytes(load, chunks));
    out.line("return {{{} + ({}), int({})}};", from, start,
             load->guard == 1 ? bytes : text("{} ? {} : 0", out.condition(load->guard), bytes));
    out.close();
  }
  open_gather(out, operand.value);
  out.line("return {};", gather_chunk(out, operand.value, operand.inner));
  out.close();
  out.close(";");
}

void write_a(Hooks& hooks, OperandPath path) {
  const Problem& problem = hooks.problem;
  const Scalar value = problem.op->operands[kA];
  if (problem.has_prologue()) {
    hooks.out.line("struct A {{ static constexpr bool kTransposed = false; }};");
  } else if (path == OperandPath::TransposedCopy) {
    write_operand(
        hooks, "A",
        {.value = value, .line = kK, .inner = Expr::index(kRow, problem.m), .is_transposed = true});
  } else {
    write_operand(hooks, "A", {.value = value, .line = kRow, .inner = k_variable(problem.op, kA)});
  }
}

void write_b(Hooks& hooks, OperandPath path) {
  const Problem& problem = hooks.problem;
  const bool is_transposed = path == OperandPath::TransposedCopy;
  const ThreadLoaded b{
      .value = problem.op->operands[kB],
      .line = is_transposed ? kK : kColumn,
      .inner = is_transposed ? Expr::index(kColumn, problem.n) : k_variable(problem.op, kB),
      .is_transposed = is_transposed,
      .is_constant = problem.b_is_constant()};
  problem.has_one_gemm() ? write_operand(hooks, "B", b) : write_merged_b(hooks, b, path);
}

void write_k_range(Hooks& hooks) {
  Printer& out = hooks.out;
  const Problem& problem = hooks.problem;
  out.open("static FLY_INLINE KRange k_range(const Params& p, Index batch, Index row)");
  const std::string k = out.index(problem.k);
  if (const std::optional<graph::KRanges>& ranges = problem.gemm().k_ranges) {
    const graph::GemmOperands<Scalar> in = problem.op->gemm_operands();
    const std::string begin = out.value(in.k_begin), end = out.value(in.k_end);
    out.line("return clamped_k_range<{}>({}, {}, {});", ranges->step, begin, end, k);
  } else {
    out.line("return {{0, {}}};", k);
  }
  out.close();
}

}  // namespace flyback::codegen::cuda

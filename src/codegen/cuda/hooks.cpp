#include "codegen/cuda/hooks.h"

#include "base/util.h"

namespace flyback::codegen::cuda {

using loops::kColumn;

Hooks::Hooks(const Problem& problem) : problem(problem), out(problem.job.module, DeviceKind::Cuda) {
  out.open("struct Problem");
  out.line("using Params = fly::Params;");
  out.line("using Element = {};", stored_type(problem.element));
  out.line("using Acc = {};", register_type(problem.op->dtype));
  if (problem.job.kernel.kind == schedule::Kind::Attention) {
    size("queries", problem.m);
  } else {
    size("m", problem.m);
    size("n", problem.n);
    size("k", problem.k);
  }
  size("batches", problem.job.kernel.batches);
}

void Hooks::size(std::string_view name, Expr value) {
  out.line("static FLY_INLINE Index {}(const Params& p) {{ return {}; }}", name, out.index(value));
}

void Hooks::for_each_span(std::string_view column,
                          const std::function<void(const Problem::Span&)>& body) {
  for (const Problem::Span& span : problem.spans) {
    const bool is_first = &span == &problem.spans.front(), is_last = &span == &problem.spans.back();
    out.open("{}{}", is_first ? "" : "else ",
             is_last ? "" : text("if ({} < {})", column, out.index(span.end())));
    out.line("const Index own = quotient({} - {}, {});", column, out.index(span.begin),
             span.ops.size());
    out.name_variable(kColumn, "own");
    body(span);
    out.close();
  }
}

std::vector<Hooks::Alternative> Hooks::declare_alternatives(std::string_view column) {
  std::vector<Alternative> alternatives;
  for (const Problem::Span& span : problem.spans) {
    const std::string own = out.fresh("column");
    out.line("const Index {} = quotient({} - {}, {});", own, column, out.index(span.begin),
             span.ops.size());
    for (const Scalar& gemm : span.ops) {
      std::string condition = text("{} < {}", column, out.index(span.end()));
      if (&gemm != &span.ops.back()) condition += text(" && {} % 2 == 0", column);
      alternatives.push_back({.gemm = gemm, .condition = condition, .column = own});
    }
  }
  return alternatives;
}

std::string Hooks::select_address(const std::vector<Alternative>& alternatives,
                                  const std::vector<Scalar>& loads) {
  // If all offsets move alike along K, that term stays outside the selection, which the compiler
  // can then hoist out of the main loop.
  const auto along_k = [](Scalar load) {
    return load->index - substitute(load->index, [](Expr leaf) {
             return leaf->kind == symbolic::Kind::Index && leaf->value > kColumn ? 0 : leaf;
           });
  };
  Expr common = along_k(loads[0]);
  if (common.uses(symbolic::index_bit(kColumn)) ||
      std::ranges::any_of(loads, [&](Scalar load) { return along_k(load) != common; }))
    common = 0;
  const Expr lane = loads[0]->uses(kLane) ? Expr::index(kLane, per_chunk(loads[0])) : 0;
  std::string selection;
  for (size_t i = 0; i < loads.size(); ++i) {
    out.name_variable(kColumn, alternatives[i].column);
    const std::string from = out.buffer(loads[i]->buffer());
    const std::string address =
        text("{} + ({})", from, out.index(loads[i]->index - (common == 0 ? lane : common)));
    selection +=
        i + 1 < loads.size() ? text("{} ? {} : ", alternatives[i].condition, address) : address;
  }
  return common == 0 ? text("({})", selection)
                     : text("({}) + ({})", selection, out.index(common - lane));
}

Generated Hooks::finish(std::string_view header, std::string_view kernel, Launch launch,
                        int64_t padding_bytes) {
  constant("kThreads", launch.threads);
  out.close(";");
  out.line("static_assert({}<Problem>::kSharedBytes{} == {}, \"the launch's shared memory\");",
           kernel, padding_bytes > 0 ? text(" + {}", padding_bytes) : "", launch.shared_bytes);
  return cuda::finish(problem.job, out, header, text("fly::{}<fly::Problem>::run(p)", kernel),
                      std::move(launch));
}

}  // namespace flyback::codegen::cuda

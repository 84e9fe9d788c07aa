#include "codegen/cpu/cpu.h"

#include "base/util.h"

namespace flyback::codegen::cpu {

Generated generate(const Job& job) {
  if (job.kernel.kind == schedule::Kind::Attention) return generate_attention(job);
  if (job.kernel.kind != schedule::Kind::Contraction) return generate_rows(job);
  return streams_weights(job) ? generate_skinny(job) : generate_contraction(job);
}

Expr plain_run_length(const loops::Pool& pool, const std::vector<Store>& stores, Expr variable) {
  if (variable.is_constant()) return 1;
  const Expr extent = variable->operands[0];
  Expr shortest = extent;
  const auto inspect = [&](Expr formula) {
    walk(formula, [&](Expr part) {
      const bool divides_it =
          (part->kind == symbolic::Kind::Div || part->kind == symbolic::Kind::Mod) &&
          part.uses(variable->indices);
      if (!divides_it || part->operands[1]->indices != 0) return;
      const Expr length = part->operands[1];
      if (length.hint() >= 4 && length.hint() < shortest.hint() && divides(length, extent))
        shortest = length;
    });
  };
  for (const Store& store : stores) inspect(store.offset);
  for (const Scalar scalar : loops::in_order(pool.roots_of(stores))) {
    inspect(scalar->index);
    inspect(scalar->guard);
  }
  return shortest;
}

std::string entry_point(const Job& job, std::string_view call) {
  return text(
      "extern \"C\" void {}(const fly::Params* arguments, Index task, [[maybe_unused]] char* "
      "scratch) {{\n"
      "  const fly::Params p = *arguments;\n  {};\n}}\n",
      job.name(), call);
}

}  // namespace flyback::codegen::cpu

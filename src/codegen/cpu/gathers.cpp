#include "codegen/cpu/gathers.h"

#include "base/util.h"
#include "codegen/cpu/light.h"

namespace flyback::codegen::cpu {
namespace {

/// In the units of `OpTraits::cost`: a second loop, and each gather's trip through an array.
constexpr int kFissionCost = 4, kArrayCost = 2;

bool is_gather(Scalar scalar) {
  return scalar->kind == loops::Kind::Load &&
         std::ranges::any_of(scalar->inputs, [](Scalar index) { return index->uses(kLane); });
}

/// One loop computes them all for the piece.
void compute_into_arrays(Printer& out, const std::vector<Scalar>& scalars, int64_t slots) {
  if (scalars.empty()) return;
  const auto names = mapped(scalars, [&](Scalar scalar) {
    const std::string name = out.fresh("piece");
    out.line("{} {}[{}];", register_type(scalar->dtype), name, slots);
    return name;
  });
  open_slots(out, scalars);
  for (const int i : sequence(scalars.size()))
    out.line("{}[slot] = {};", names[i], out.value(scalars[i]));
  out.close();
  for (const int i : sequence(scalars.size())) out.bind(scalars[i], names[i] + "[slot]");
}

}  // namespace

std::vector<Scalar> gathers_worth_a_loop(const Printer& out, std::span<const Scalar> roots) {
  const std::vector<Scalar> steps = out.missing(roots);
  std::vector<Scalar> gathers;
  std::ranges::copy_if(steps, std::back_inserter(gathers), is_gather);
  const int cost = cost_of(steps) - cost_of(out.missing(gathers));
  const bool stays_scalar =
      std::ranges::any_of(steps, [](Scalar step) { return lane_divisions(step->index) > 0; });
  if (stays_scalar || cost < kFissionCost + kArrayCost * std::ssize(gathers)) gathers.clear();
  return gathers;
}

void gather_piece(Printer& out, const std::vector<Scalar>& gathers, int64_t slots) {
  std::vector<Scalar> indices;  // Those that vector code can compute.
  for (const Scalar step : out.missing(gathers)) {
    if (step->kind == loops::Kind::Checked && step->operands[0]->kind == loops::Kind::Apply &&
        !out.is_bound(step->operands[0]) &&
        std::ranges::none_of(out.missing({step->operands.data(), 1}), is_gather))
      push_unique(indices, step->operands[0]);
  }
  compute_into_arrays(out, indices, slots);
  compute_into_arrays(out, gathers, slots);
}

void branch_around_gathers(Printer& out, std::span<const Scalar> roots) {
  for (const Scalar where : out.missing(roots)) {
    if (!where->is(Op::Select)) continue;
    const auto own = out.missing({&where->operands[1], 1});
    if (std::ranges::none_of(own, [](Scalar s) { return s->kind == loops::Kind::Checked; }) ||
        std::ranges::any_of(own, &loops::ScalarNode::may_fail))
      continue;
    const std::string name = out.fresh("chosen"), condition = out.value(where->operands[0]);
    out.line("{} {} = {};", register_type(where->dtype), name, out.value(where->operands[2]));
    out.open("if ({})", condition);
    out.line("{} = {};", name, out.value(where->operands[1]));
    out.close();
    out.bind(where, name);
  }
}

}  // namespace flyback::codegen::cpu

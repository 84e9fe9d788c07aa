// Depthwise convolution and pooling on the CPU: reductions over a window, whose neighbouring rows
// are the channels of a channels-last image.
//
// The loop over the channels is vectorized. Its body has all taps of a few neighbouring pixels,
// which share their loads.
#include "base/util.h"
#include "codegen/cpu/light.h"
#include "codegen/digits.h"
#include "codegen/passes.h"

namespace flyback::codegen::cpu {
namespace {

/// In the loop's body, for all its pixels.
constexpr int64_t kMostUnrolledTaps = 256;
constexpr int64_t kLeastChannels = 8;

/// The longest tile that wastes little of a line. The last one overlaps its neighbour, so the
/// kernel must not read what it writes.
int64_t pixels_per_tile(const Job& job, Expr line) {
  const schedule::Part& part = job.kernel.parts[0];
  const bool may_overlap = !updates_in_place(job);
  // Each pixel repeats the epilogue, and a small window saves few loads.
  const int64_t most =
      std::min<int64_t>(part.columns->value > 9 ? 7 : 4, kMostUnrolledTaps / part.columns->value);
  for (int64_t tile = std::min(most, line->low); tile > 1; --tile) {
    const bool wastes_little = round_up(line.hint(), tile) * 10 <= line.hint() * 11;
    if (divides(tile, line) || (may_overlap && wastes_little)) return tile;
  }
  return 1;
}

}  // namespace

std::optional<Generated> generate_stencil(const Job& job) {
  const schedule::Part& part = job.kernel.parts[0];
  if (job.kernel.rows == 1 || part.columns == 1 || !part.columns.is_constant() ||
      part.columns->value > kMostUnrolledTaps)
    return std::nullopt;
  const Passes plan = plan_passes(job.module.pool, part.stores);
  const Shape periods = periods_of(job, Expr::index(loops::kRow, job.kernel.rows));
  if (plan.passes.size() != 1 || plan.passes[0].reductions.size() != 1 ||
      finds_index(plan.passes[0].reductions[0]->combiner()) || periods.size() < 2 ||
      !periods[0].is_constant() || periods[0]->value < kLeastChannels)
    return std::nullopt;

  Printer out(job.module, DeviceKind::Cpu);
  const int64_t channels = periods[0]->value;
  const Digits digits(job, periods[0], periods[1]);
  const int64_t tile = pixels_per_tile(job, digits.middle);
  std::vector<Store> stores;
  std::vector<Scalar> reductions;
  for (const int step : sequence(tile)) {
    const Expr pixel = Expr::index(Digits::kMiddle, digits.middle - tile + 1) + step;
    std::ranges::copy(digits.placed(plan.row_stores, pixel, channels), std::back_inserter(stores));
    reductions.push_back(
        digits.placed({{.value = plan.passes[0].reductions[0]}}, pixel, channels)[0].value);
  }
  std::vector<Scalar> elements;  // By taps, and within them by pixels.
  for (const int tap : sequence(part.columns->value)) {
    loops::Substitution at_tap(out.pool(), loops::kColumn, tap);
    for (const Scalar reduction : reductions) elements.push_back(at_tap(reduction->operands[0]));
  }
  const auto is_strided = [&](Scalar load) {
    const Expr start = load->index - Expr::index(kLane, channels);
    return load->uses(kLane) &&
           (!load->inputs.empty() || (start + load->guard).uses(symbolic::index_bit(kLane)));
  };
  if (std::ranges::any_of(loops::all_of_kind(elements, loops::Kind::Load), is_strided))
    return std::nullopt;

  const Expr tiles = ceil_div(digits.middle, tile);
  const TaskLoop tasks(out, "item", digits.outer * tiles, tile * channels * part.columns / 4);
  Digits::name_variables(out);
  out.line("const Index outer = item / ({0}), middle = minimum<Index>(item % ({0}) * {1}, {2});",
           out.index(tiles), tile, out.index(digits.middle - tile));
  out.hoist(elements, {kLane});
  hoist_padding(out, elements, channels);
  open_lanes(out, elements, "lane", std::to_string(channels));
  const Accumulator accumulator(reductions[0]);
  const auto totals = mapped(reductions, [&](Scalar) { return out.fresh("total"); });
  for (const std::string& total : totals)
    out.line("{} {} = {};", accumulator.type, total, accumulator.start);
  for (size_t i = 0; i < elements.size(); ++i) {
    const Scalar element = elements[i];
    const std::string& total = totals[i % tile];
    if (accumulator.combiner == Combiner::Sum && element->is(Op::Mul) &&
        element->dtype == DType::F32) {
      const auto factors =
          mapped(element->operands, [&](Scalar factor) { return out.value(factor); });
      out.line("{0} = multiply_add({1}, {0});", total, join(factors));
    } else {
      out.line("{}", accumulator.update(total, out.value(element), ""));
    }
  }
  for (const int i : sequence(tile)) out.bind(reductions[i], totals[i]);
  for (const Scalar root : out.pool().roots_of(stores)) out.value(root);
  for (const Store& store : stores) out.store(store);
  out.close();
  Generated generated = tasks.finish(job);
  generated.tile = text("stencil, tile of {}", tile);
  return generated;
}

}  // namespace flyback::codegen::cpu

// Chooses the shape of `kernels/cuda_skinny.h`, and instantiates it.
#include <bit>

#include "base/util.h"
#include "codegen/cuda/hopper.h"

namespace flyback::codegen::cuda {
namespace {

constexpr int64_t kMostResidentBytes = 68 << 10, kMostPartialBytes = 30 << 10;
constexpr int64_t kReservedBytes = 3 << 10;
/// In one step a warp takes this many runs of 16 bytes from each of its 16 columns.
constexpr int64_t kStepRuns = 8;
constexpr WeightBoxes kBoxes{16, kStepRuns* kVectorBytes};

struct Plan {
  int64_t threads;
  int64_t ahead;  ///< Steps in flight.
  bool uses_copy_engine;
};

Generated generate(const Heavy& heavy, const Plan& plan) {
  const Job& job = heavy.job;
  const int64_t most_rows = heavy.rows->high, warps = plan.threads / 32,
                groups = heavy.factor_groups();
  const graph::Packing packing = std::get<graph::Contraction>(heavy.first->what).packing;
  const int64_t left_runs = heavy.depth->value * bytes_of(heavy.element) / kVectorBytes;
  const int64_t right_runs = left_runs / (packing == graph::Packing::Nibbles ? 4
                                          : packing == graph::Packing::Bytes ? 2
                                                                             : 1);
  const int64_t steps = ceil_div(right_runs, kStepRuns);

  // One block for each multiprocessor, unless it would then have more tiles than it has room for.
  const Expr all_tiles = ceil_div(heavy.columns, 16);
  const auto partial_bytes = [&](int64_t tiles, int64_t depth_warps) {
    return depth_warps * most_rows * (tiles * 16 + 4) * 4;
  };
  const auto factor_bytes = [&](int64_t tiles) {
    return groups == 0 ? 0
                       : tiles * 16 * (groups | 1) *
                             (heavy.is_always(4, 0) && !heavy.has_wide_scales() ? 4 : 8);
  };
  int64_t tiles = ceil_div(all_tiles.hint(), job.target.processors);
  for (int64_t rounds = 2; tiles > 1 && (partial_bytes(tiles, 2) > kMostPartialBytes ||
                                         factor_bytes(tiles) > job.target.shared_bytes * 2 / 7);
       ++rounds) {
    tiles = ceil_div(all_tiles.hint(), job.target.processors * rounds);
  }
  int64_t depth_warps = 1;
  const auto longest = [&](int64_t split) {
    return ceil_div(tiles, warps / split) * ceil_div(steps, split);
  };
  for (int64_t split = 2; split <= warps; split *= 2) {
    if (partial_bytes(tiles, split) <= kMostPartialBytes && longest(split) < longest(depth_warps))
      depth_warps = split;
  }

  const int64_t left_bytes = most_rows * (ceil_div(left_runs, 8) * 128 + 32);
  const int64_t step_bytes = warps * 16 * kStepRuns * kVectorBytes,
                room = job.target.shared_bytes - kReservedBytes;
  int64_t fixed_bytes = partial_bytes(tiles, depth_warps) + factor_bytes(tiles);
  const bool is_resident =
      !job.kernel.prologue.empty() ||
      left_bytes <= std::min(kMostResidentBytes, room - fixed_bytes - step_bytes);
  fixed_bytes += is_resident ? left_bytes : 0;
  const int64_t ahead = std::max<int64_t>(
      std::min({plan.ahead, longest(depth_warps), (room - fixed_bytes) / step_bytes}), 1);
  const int64_t shared_bytes = fixed_bytes + ahead * step_bytes;
  const int64_t row_threads =
      std::max<int64_t>(plan.threads / static_cast<int64_t>(std::bit_ceil<uint64_t>(most_rows)), 1);

  Hooks hooks(heavy);
  for (const auto& [name, value] :
       {std::pair("kDepth", heavy.depth->value),
        {"kMostRows", most_rows},
        {"kTiles", tiles},
        {"kDepthWarps", depth_warps},
        {"kAhead", ahead},
        {"kCodesPerRun", kVectorBytes / bytes_of(heavy.first->operands[1]->dtype)}}) {
    hooks.constant(name, value);
  }
  hooks.constant("kUsesCopyEngine", plan.uses_copy_engine);
  hooks.constant("kLeftIsResident", is_resident);
  hooks.left(heavy.path(0, false));
  std::vector<MappedBuffer> maps;
  if (plan.uses_copy_engine) {
    kBoxes.describe(heavy, hooks, maps);
  } else {
    hooks.right(heavy.path(1, false));
  }
  hooks.factors();
  hooks.prologue({prologue_width(job), row_threads});
  hooks.epilogue(most_rows * tiles * 16 <= 2 * plan.threads ? 2 : 4);
  return hooks.finish(
      "cuda_skinny.h", "SkinnyContraction",
      {.blocks = ceil_div(all_tiles, tiles),
       .threads = static_cast<int>(plan.threads),
       .shared_bytes = static_cast<int>(shared_bytes),
       .tile = text("skinny {} columns, {} threads, depth in {}, {} steps ahead{}", tiles * 16,
                    plan.threads, depth_warps, ahead, plan.uses_copy_engine ? ", by boxes" : ""),
       .maps = std::move(maps)});
}

}  // namespace

std::vector<Candidate> skinny_candidates(const Job& job) {
  const auto heavy = std::make_shared<Heavy>(job);
  const Rates rates(job.target);
  double seconds =
      rates.launch_seconds +
      static_cast<double>(bytes_moved(job.module, job.kernel).hint()) / rates.memory_bytes;
  // The model cannot tell these apart. They are in the order in which they usually win.
  const bool boxes = job.target.sm == 90 && kBoxes.fit(*heavy);
  std::vector<Plan> plans = {{512, 4, boxes}, {512, 3, boxes}, {512, 3, false}, {256, 6, false}};
  if (job.target.shared_bytes < 128 << 10)
    std::erase_if(plans, [](const Plan& plan) { return plan.threads > 256; });
  return mapped(plans, [&](const Plan& plan) {
    return Candidate{seconds *= 1.001, [=] { return generate(*heavy, plan); }};
  });
}

}  // namespace flyback::codegen::cuda

// Chooses the shape of `kernels/cuda/skinny_gemm.h`, and instantiates it.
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
  bool uses_copy_engine, takes_tiles_at_once = false, uses_digits = false;
  // The rest follows from those.
  int64_t tiles = 0, depth_warps = 0, shared_bytes = 0;
  bool left_is_resident = false;

  bool operator==(const Plan&) const = default;
  int64_t warps() const { return threads / 32; }
  int64_t tiles_per_warp() const { return ceil_div(tiles, warps() / depth_warps); }
};

class SkinnyFamily {
 public:
  explicit SkinnyFamily(const Job& job)
      : heavy_(job),
        most_rows_(heavy_.rows->high),
        groups_(heavy_.factor_groups()),
        left_runs_(heavy_.depth->value * bytes_of(heavy_.element) / kVectorBytes),
        all_tiles_(ceil_div(heavy_.columns, 16)) {
    const graph::Packing packing = std::get<graph::Contraction>(heavy_.first->what).packing;
    has_nibbles_ = packing == graph::Packing::Nibbles;
    growth_ = has_nibbles_                       ? 2 * bytes_of(heavy_.element)
              : packing == graph::Packing::Bytes ? 2
                                                 : 1;
  }

  bool has_boxes() const { return heavy_.job.target.sm == 90 && kBoxes.fit(heavy_); }

  bool has_digits() const {
    const int64_t depth = heavy_.depth->value;
    return growth_ == 4 && most_rows_ <= 2 && depth % 256 == 0 && depth / groups_ % 128 == 0 &&
           (heavy_.job.kernel.prologue.empty() || prologue_width(heavy_.job) == 8);
  }

  /// Whether what a step needs of the left operand takes half the registers of 512 threads.
  bool is_short_of_registers() const { return has_nibbles_ && most_rows_ > 8; }

  /// One block for each multiprocessor, unless it would then have more tiles than it has room for.
  bool fit(Plan& plan) const {
    Plan trial;
    for (int64_t rounds = 1; trial.tiles != 1; ++rounds) {
      trial = plan;
      trial.tiles =
          ceil_div(std::max<int64_t>(all_tiles_.hint(), 1), heavy_.job.target.processors * rounds);
      if (!split_depth(trial) || !share_out_memory(trial)) continue;
      plan = trial;
      return true;
    }
    return false;
  }

  Generated generate(const Plan& plan) const {
    // Without a prologue, many rows come from a short kernel, which leaves memory idle.
    const int64_t early = heavy_.job.kernel.prologue.empty() && most_rows_ > 2 ? plan.ahead
                          : plan.threads > 256 || plan.ahead == 1              ? 1
                                                                               : 2;
    Hooks hooks(heavy_);
    for (const auto& [name, value] :
         {std::pair("kDepth", heavy_.depth->value),
          {"kMostRows", most_rows_},
          {"kTiles", plan.tiles},
          {"kDepthWarps", plan.depth_warps},
          {"kAhead", plan.ahead},
          {"kEarly", early},
          {"kCodesPerRun", kVectorBytes / bytes_of(heavy_.first->operands[1]->dtype)}}) {
      hooks.constant(name, value);
    }
    hooks.constant("kUsesCopyEngine", plan.uses_copy_engine);
    hooks.constant("kTakesTilesAtOnce", plan.takes_tiles_at_once);
    hooks.constant("kUsesDigits", plan.uses_digits);
    hooks.constant("kLeftIsResident", plan.left_is_resident);
    hooks.left(heavy_.path(0, false));
    std::vector<MappedBuffer> maps;
    if (plan.uses_copy_engine) {
      kBoxes.describe(heavy_, hooks, maps);
    } else {
      hooks.right(heavy_.path(1, false));
    }
    hooks.factors();
    hooks.prologue({prologue_width(heavy_.job),
                    plan.threads / static_cast<int64_t>(std::bit_ceil<uint64_t>(most_rows_))});
    hooks.epilogue(most_rows_ * plan.tiles * 16 <= 2 * plan.threads ? 2 : 4);
    read_ahead(hooks);
    return hooks.finish(
        "cuda/skinny_gemm.h", "SkinnyContraction",
        {.blocks = ceil_div(all_tiles_, plan.tiles),
         .threads = static_cast<int>(plan.threads),
         .shared_bytes = static_cast<int>(plan.shared_bytes),
         .tile = text("skinny {} columns{}, {} threads, depth in {}, {} steps ahead{}{}",
                      plan.tiles * 16, plan.takes_tiles_at_once ? " at once" : "", plan.threads,
                      plan.depth_warps, plan.ahead, plan.uses_digits ? ", in digits" : "",
                      plan.uses_copy_engine ? ", by boxes" : ""),
         .maps = std::move(maps)});
  }

 private:
  void read_ahead(Hooks& hooks) const {
    const auto& [buffers, every] = heavy_.job.kernel.reads_ahead;
    hooks.out.open("static FLY_INLINE void read_ahead(const Params& p, u32 warp)");
    for (const BufferId buffer : buffers) {
      const loops::Buffer& held = heavy_.job.module.buffers[buffer];
      hooks.out.line("prefetch_pieces<{}>({}, {}, warp);", every, hooks.out.buffer(buffer),
                     held.elements.hint() * bytes_of(held.dtype));
    }
    hooks.out.close();
  }

  int64_t partial_bytes(const Plan& plan) const {
    return plan.depth_warps * most_rows_ * (plan.tiles * 16 + 4) * 4;
  }
  int64_t factor_bytes(const Plan& plan) const {
    const int64_t each = heavy_.is_always(4, 0) && !heavy_.has_wide_scales() ? 4 : 8;
    return groups_ == 0 ? 0 : plan.tiles * 16 * (groups_ | 1) * each;
  }
  int64_t steps_per_warp(const Plan& plan) const {
    return plan.tiles_per_warp() * ceil_div(left_runs_ / growth_, kStepRuns * plan.depth_warps);
  }

  bool has_room_for_sums(const Plan& plan) const {
    if (!plan.takes_tiles_at_once) return partial_bytes(plan) <= kMostPartialBytes;
    const int64_t registers = ceil_div(most_rows_, 8) * (plan.tiles_per_warp() * 4 + growth_ * 8);
    const int64_t most = plan.threads <= 256 ? 176 : is_short_of_registers() ? 88 : 64;
    return plan.tiles % (plan.warps() / plan.depth_warps) == 0 && registers <= most &&
           plan.tiles_per_warp() <= 16 &&
           partial_bytes(plan) <= heavy_.job.target.shared_bytes - kReservedBytes;
  }

  /// Shares out the warps so that each has the fewest steps.
  bool split_depth(Plan& plan) const {
    // With all tiles at once, warps that split the depth never fetch the same part of the left.
    const int64_t tie = plan.takes_tiles_at_once ? 1 : 0;
    Plan trial = plan;
    for (trial.depth_warps = 1; trial.depth_warps <= plan.warps(); trial.depth_warps *= 2) {
      if (has_room_for_sums(trial) &&
          (plan.depth_warps == 0 || steps_per_warp(trial) < steps_per_warp(plan) + tie))
        plan = trial;
    }
    trial.depth_warps = 2;
    return plan.takes_tiles_at_once ? plan.depth_warps > 0 : has_room_for_sums(trial);
  }

  bool share_out_memory(Plan& plan) const {
    const auto left_bytes = [&](int64_t runs) {
      return most_rows_ * (ceil_div(runs, 8) * 128 + 32);
    };
    const int64_t step_bytes = plan.warps() * 16 * kStepRuns * kVectorBytes,
                  room = heavy_.job.target.shared_bytes - kReservedBytes;
    if (plan.tiles > 1 && factor_bytes(plan) > heavy_.job.target.shared_bytes * 2 / 7) return false;
    // Sums that are all complete at once take the place of the ring.
    int64_t fixed_bytes = factor_bytes(plan) + (plan.takes_tiles_at_once ? 0 : partial_bytes(plan));
    const int64_t whole_left =
        plan.uses_digits ? most_rows_ * (left_runs_ * 25 + 48) : left_bytes(left_runs_);
    plan.left_is_resident =
        plan.uses_digits || !heavy_.job.kernel.prologue.empty() ||
        left_bytes(left_runs_) <= std::min(kMostResidentBytes, room - fixed_bytes - step_bytes);
    fixed_bytes +=
        plan.left_is_resident ? whole_left : plan.warps() * left_bytes(kStepRuns * growth_);
    plan.ahead = std::min({plan.ahead, steps_per_warp(plan), (room - fixed_bytes) / step_bytes});
    // With less than half, two blocks that start early can land on one multiprocessor.
    plan.shared_bytes = std::max({fixed_bytes + plan.ahead * step_bytes, partial_bytes(plan),
                                  int64_t{heavy_.job.target.shared_bytes / 2}});
    return plan.ahead > 0 && (plan.left_is_resident || plan.takes_tiles_at_once);
  }

  Heavy heavy_;
  int64_t most_rows_, groups_, left_runs_;
  int64_t growth_;  ///< How many runs of the left operand meet one of the right.
  bool has_nibbles_;
  Expr all_tiles_;
};

}  // namespace

std::vector<Candidate> skinny_candidates(const Job& job) {
  const auto family = std::make_shared<SkinnyFamily>(job);
  // The model cannot tell these apart. They are in the order in which they usually win.
  const bool boxes = family->has_boxes();
  std::vector<Plan> wanted = {{512, 4, boxes}, {512, 3, boxes}, {512, 3, false}, {256, 6, false}};
  wanted.insert(job.kernel.rows->high > 4 ? wanted.begin() : wanted.end(),
                {{512, 4, boxes, true}, {256, 5, boxes, true}, {256, 3, boxes, true}});
  if (family->is_short_of_registers())
    std::rotate(wanted.begin(), wanted.begin() + 1, wanted.begin() + 3);
  if (family->has_digits()) {
    wanted.resize(1);
    wanted.insert(wanted.begin(), {{512, 3, boxes, false, true},
                                   {512, 4, boxes, false, true},
                                   {512, 2, boxes, false, true},
                                   {256, 4, boxes, false, true}});
  }
  const bool is_small = job.target.shared_bytes < 128 << 10;
  if (is_small) std::erase_if(wanted, [](const Plan& plan) { return plan.threads > 256; });
  std::vector<Plan> plans;
  for (Plan plan : wanted) {
    if (family->fit(plan)) push_unique(plans, plan);
  }
  if (Plan least{128, 8, false, true}; (is_small || plans.empty()) && family->fit(least))
    plans.push_back(least);
  const Rates rates(job.target);
  double seconds =
      rates.launch_seconds +
      static_cast<double>(bytes_moved(job.module, job.kernel).hint()) / rates.memory_bytes;
  return mapped(plans, [&](const Plan& plan) {
    return Candidate{seconds *= 1.001, [=] { return family->generate(plan); }};
  });
}

}  // namespace flyback::codegen::cuda

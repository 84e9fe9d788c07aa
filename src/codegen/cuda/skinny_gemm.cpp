// Chooses configurations of `kernels/cuda/skinny_gemm.h`, and instantiates it.
#include <bit>

#include "base/util.h"
#include "codegen/cuda/hopper.h"
#include "codegen/cuda/skinny_layout.h"

namespace flyback::codegen::cuda {
namespace {

constexpr int64_t kTileN = SkinnyShape::kTileN, kStepChunks = SkinnyShape::kStepChunks;
constexpr TmaB kTmaB{.lines = kTileN, .line_bytes = kStepChunks * kVectorBytes};

// Limits that leave most of shared memory to B's stages.
constexpr int64_t kMaxResidentABytes = 68 << 10, kMaxPartialCBytes = 30 << 10;
constexpr int64_t max_quant_param_bytes(int64_t shared_bytes) { return shared_bytes * 2 / 7; }
/// Static shared memory, and the driver's own.
constexpr int64_t kReservedBytes = 3 << 10;

SkinnyShape shape_of(const Problem& problem) {
  const int64_t groups = problem.quant_groups();
  return {
      .max_m = problem.m->high,
      .k = problem.k->value,
      .dtype = problem.element,
      .format = problem.gemm().packing,
      .group_size = groups == 0 ? 0 : problem.k->value / groups,
      .has_offsets_or_wide_scales = !problem.is_always(kOffset, 0) || problem.has_wide_scales()};
}

class SkinnyGemm {
 public:
  explicit SkinnyGemm(const Job& job)
      : problem_(job),
        shape_(shape_of(problem_)),
        all_tiles_(ceil_div(problem_.n, kTileN)),
        room_(job.target.shared_bytes - kReservedBytes) {}

  /// Those that fit, in the order in which they usually win.
  std::vector<SkinnyConfig> configs() const {
    const bool has_little_memory = problem_.job.target.shared_bytes < 128 << 10;
    std::vector<SkinnyConfig> found;
    for (SkinnyConfig config : preferred()) {
      if ((!has_little_memory || config.threads <= 256) && fit(config)) push_unique(found, config);
    }
    SkinnyConfig smallest{.threads = 128, .stages = 8, .k_outermost = true};
    if ((has_little_memory || found.empty()) && fit(smallest)) found.push_back(smallest);
    return found;
  }

  Generated generate(const SkinnyConfig& config) const {
    Hooks hooks(problem_);
    hooks.constant("kMaxM", shape_.max_m);
    hooks.constant("kK", shape_.k);
    hooks.constant("kTiles", config.tiles);
    hooks.constant("kSplitK", config.split_k);
    hooks.constant("kStages", config.stages);
    hooks.constant("kEarlyStages", early_stages(config));
    hooks.constant("kUsesTma", config.uses_tma);
    hooks.constant("kElementsPerChunkB", per_chunk(problem_.op->operands[kB]));
    hooks.constant("kKOutermost", config.k_outermost);
    hooks.constant("kAIsResident", config.a_is_resident);
    hooks.constant("kUsesFixedPoint", config.uses_fixed_point);
    write_a(hooks, problem_.path(kA, /*may_be_transposed=*/false));
    std::vector<MappedBuffer> maps;
    if (config.uses_tma) {
      kTmaB.write(hooks, maps);
    } else {
      write_b(hooks, problem_.path(kB, /*may_be_transposed=*/false));
    }
    write_quantization(hooks);
    write_prologue(hooks,
                   config.threads / static_cast<int64_t>(std::bit_ceil<uint64_t>(shape_.max_m)));
    // Short runs give more threads a share of a small C.
    const int64_t outputs = shape_.max_m * config.tiles * kTileN;
    write_epilogue(hooks, {.max_width = outputs <= 2 * config.threads ? 2 : 4});
    write_next_weights(hooks);

    // With less than half of an SM's shared memory, PDL may start two of the blocks on one SM.
    const int64_t used = skinny_layout(shape_, config).total,
                  shared_bytes = std::max<int64_t>(used, problem_.job.target.shared_bytes / 2);
    return hooks.finish(
        "cuda/skinny_gemm.h", "SkinnyGemm",
        {.blocks = ceil_div(all_tiles_, config.tiles),
         .threads = static_cast<int>(config.threads),
         .shared_bytes = static_cast<int>(shared_bytes),
         .tile = text(
             "skinny N={}, {} threads, split-K {}, {}{}{}{}", config.tiles * kTileN, config.threads,
             config.split_k, stages_text(config.stages), config.k_outermost ? ", K outermost" : "",
             config.uses_fixed_point ? ", fixed-point A" : "", config.uses_tma ? ", TMA" : ""),
         .maps = std::move(maps)},
        /*padding_bytes=*/shared_bytes - used);
  }

 private:
  bool is_int4() const { return shape_.format == graph::Packing::Nibbles; }

  /// Whether one step's fragments of A take half the registers that each of 512 threads can have.
  bool is_short_of_registers() const { return is_int4() && shape_.max_m > 8; }

  /// `FixedPointA` takes blocks of 256 elements, 8 from each lane, with at most two groups in each.
  bool allows_fixed_point() const {
    return is_int4() && is_half(shape_.dtype) && shape_.max_m <= 2 && shape_.k % 256 == 0 &&
           shape_.group_size % 128 == 0 &&
           (!problem_.has_prologue() || prologue_width(problem_) == 8);
  }

  /// The order comes from measurements on an H100. `fit` fills in the other fields.
  std::vector<SkinnyConfig> preferred() const {
    const bool tma = problem_.job.target.chip().has.tma && kTmaB.fits(problem_);
    std::vector<SkinnyConfig> configs = {{.threads = 512, .stages = 4, .uses_tma = tma},
                                         {.threads = 512, .stages = 3, .uses_tma = tma},
                                         {.threads = 512, .stages = 3},
                                         {.threads = 256, .stages = 6}};
    configs.insert(shape_.max_m > 4 ? configs.begin() : configs.end(),
                   {{.threads = 512, .stages = 4, .uses_tma = tma, .k_outermost = true},
                    {.threads = 256, .stages = 5, .uses_tma = tma, .k_outermost = true},
                    {.threads = 256, .stages = 3, .uses_tma = tma, .k_outermost = true}});
    if (is_short_of_registers())  // The two with 256 threads go first.
      std::rotate(configs.begin(), configs.begin() + 1, configs.begin() + 3);
    if (!allows_fixed_point()) return configs;
    return {{.threads = 512, .stages = 3, .uses_tma = tma, .uses_fixed_point = true},
            {.threads = 512, .stages = 4, .uses_tma = tma, .uses_fixed_point = true},
            {.threads = 512, .stages = 2, .uses_tma = tma, .uses_fixed_point = true},
            {.threads = 256, .stages = 4, .uses_tma = tma, .uses_fixed_point = true},
            configs[0]};
  }

  /// Aims at one block for each SM, and takes more waves until a block's tiles fit.
  bool fit(SkinnyConfig& config) const {
    SkinnyConfig trial;
    for (int64_t waves = 1; trial.tiles != 1; ++waves) {
      trial = config;
      trial.tiles =
          ceil_div(std::max<int64_t>(all_tiles_.hint(), 1), problem_.job.target.processors * waves);
      if (!choose_split_k(trial) || !fit_shared_memory(trial)) continue;
      config = trial;
      return true;
    }
    return false;
  }

  static int64_t tiles_per_warp(const SkinnyConfig& config) {
    return ceil_div(config.tiles, config.warps() / config.split_k);
  }

  int64_t steps_per_warp(const SkinnyConfig& config) const {
    const int64_t b_chunks = shape_.k * bytes_of(shape_.dtype) / kVectorBytes / shape_.expansion();
    return tiles_per_warp(config) * ceil_div(b_chunks, kStepChunks * config.split_k);
  }

  bool accumulators_fit(const SkinnyConfig& config) const {
    const int64_t partial_c = skinny_layout(shape_, config).partial_c;
    if (!config.k_outermost) return partial_c <= kMaxPartialCBytes;
    // For every 8 rows, a thread holds 4 accumulators of each tile, and a step's fragments of A.
    const int64_t registers =
        ceil_div(shape_.max_m, 8) * (tiles_per_warp(config) * 4 + shape_.expansion() * 8);
    // Of the 255 or 128 that a thread can have. The rest are for B and for addresses.
    const int64_t max_registers = config.threads <= 256 ? 176 : is_short_of_registers() ? 88 : 64;
    return config.tiles % (config.warps() / config.split_k) == 0 && registers <= max_registers &&
           tiles_per_warp(config) <= 16 && partial_c <= room_;
  }

  /// The one that leaves each warp the fewest steps.
  bool choose_split_k(SkinnyConfig& config) const {
    // With K outermost a tie goes to the larger, whose warps read different parts of A.
    const int64_t tie = config.k_outermost ? 1 : 0;
    SkinnyConfig trial = config;
    for (trial.split_k = 1; trial.split_k <= config.warps(); trial.split_k *= 2) {
      if (accumulators_fit(trial) &&
          (config.split_k == 0 || steps_per_warp(trial) < steps_per_warp(config) + tie))
        config = trial;
    }
    if (config.k_outermost) return config.split_k > 0;
    // A block with too many tiles to split K at all is better divided.
    trial.split_k = 2;
    return accumulators_fit(trial);
  }

  /// Keeps all of A in shared memory where it must or can, and gives what is left to the stages.
  bool fit_shared_memory(SkinnyConfig& config) const {
    config.a_is_resident = true;
    const SkinnyLayout resident = skinny_layout(shape_, config);
    if (config.tiles > 1 &&
        resident.quant_params > max_quant_param_bytes(problem_.job.target.shared_bytes))
      return false;
    config.a_is_resident =
        config.uses_fixed_point || problem_.has_prologue() ||
        (resident.a <= kMaxResidentABytes && resident.beside_stages + resident.stage <= room_);
    const SkinnyLayout layout = skinny_layout(shape_, config);
    config.stages = std::min(
        {config.stages, steps_per_warp(config), (room_ - layout.beside_stages) / layout.stage});
    return config.stages > 0 && (config.a_is_resident || config.k_outermost);
  }

  /// Usually few, since the loads of A queue behind them. But many rows without a prologue come
  /// from a short kernel, during which DRAM would be idle.
  int64_t early_stages(const SkinnyConfig& config) const {
    if (!problem_.has_prologue() && shape_.max_m > 2) return config.stages;
    return config.threads > 256 || config.stages == 1 ? 1 : 2;
  }

  void write_next_weights(Hooks& hooks) const {
    const auto& [buffers, every] = problem_.job.kernel.reads_ahead;
    hooks.out.open("static FLY_INLINE void prefetch_next_weights(const Params& p, u32 warp)");
    for (const BufferId buffer : buffers) {
      const loops::Buffer& held = problem_.job.module.buffers[buffer];
      hooks.out.line("prefetch_slices<{}>({}, {}, warp);", every, hooks.out.buffer(buffer),
                     held.elements.hint() * bytes_of(held.dtype));
    }
    hooks.out.close();
  }

  Problem problem_;
  SkinnyShape shape_;
  Expr all_tiles_;
  int64_t room_;  ///< For dynamic shared memory.
};

}  // namespace

std::vector<Candidate> skinny_gemm_candidates(const Job& job) {
  const auto family = std::make_shared<SkinnyGemm>(job);
  // All read the same bytes, so the model cannot tell them apart. This only keeps their order.
  constexpr double kTieBreak = 1.001;
  const Rates rates(job.target);
  double seconds =
      rates.launch_seconds +
      static_cast<double>(bytes_moved(job.module, job.kernel).hint()) / rates.memory_bytes;
  return mapped(family->configs(), [&](const SkinnyConfig& config) {
    return Candidate{seconds *= kTieBreak, [=] { return family->generate(config); }};
  });
}

}  // namespace flyback::codegen::cuda

#include "select/families/skinny_gemm.h"

#include "base/util.h"
#include "select/families/gpu_model.h"

namespace flyback::select {
namespace {

using Codes = graph::OperandFormat::Codes;

// Limits that leave most of shared memory to B's stages.
constexpr int64_t kMaxResidentABytes = 68 << 10, kMaxPartialCBytes = 30 << 10;
constexpr int64_t max_quant_param_bytes(int64_t shared_bytes) { return shared_bytes * 2 / 7; }
/// Static shared memory, and the driver's own.
constexpr int64_t kReservedBytes = 3 << 10;

/// For a whole block, in bytes. It mirrors the template's.
struct Layout {
  int64_t stage;         ///< One stage of every warp's pipeline for B.
  int64_t partial_c;     ///< One C for each split of K. With K outermost, it replaces the rest.
  int64_t quant_params;  ///< Of all groups of the block's columns.
  int64_t a;
  int64_t beside_stages;  ///< All that the main loop needs but the stages.
  int64_t total;
};

class SkinnyGemm {
 public:
  SkinnyGemm(const GemmProblem& problem, const Target& target)
      : problem_(problem),
        target_(target),
        k_(problem.k->value),
        batches_(std::max<int64_t>(problem.batches.hint(), 1)),
        all_tiles_(ceil_div(problem.n, kSkinnyTileN)),
        room_(target.shared_bytes - kReservedBytes) {}

  /// Those that fit, in the order in which they usually win.
  std::vector<SkinnyConfig> configs() const {
    const bool has_little_memory = target_.shared_bytes < 128 << 10;
    std::vector<SkinnyConfig> found;
    for (SkinnyConfig config : preferred()) {
      if ((!has_little_memory || config.threads <= 256) && fit(config)) push_unique(found, config);
    }
    SkinnyConfig smallest{.threads = 128, .stages = 8, .k_outermost = true};
    if ((has_little_memory || found.empty()) && fit(smallest)) found.push_back(smallest);
    return found;
  }

  Layout layout_of(const SkinnyConfig& config) const {
    constexpr int64_t kAccBytes = 4;
    const int64_t block_n = config.tiles * kSkinnyTileN;
    // `DequantizerTable` makes its pitch odd.
    const int64_t table_pitch =
        format().is_quantized() && !config.streams_scales ? (k_ / format().block.k) | 1 : 0;
    Layout layout{.stage = config.warps() * kSkinnyTileN * kSkinnyStepChunks * kVectorBytes,
                  .partial_c = config.split_k * problem_.most_m * (block_n + 4) * kAccBytes,
                  .quant_params = block_n * table_pitch *
                                  (problem_.has_offsets || format().has_wide_scales ? 8 : 4),
                  .a = config.uses_fixed_point ? fixed_point_a_bytes() : plain_a_bytes(config)};
    layout.beside_stages =
        (config.k_outermost ? 0 : layout.partial_c) + layout.quant_params + layout.a;
    layout.total = std::max(config.stages * layout.stage + layout.beside_stages, layout.partial_c);
    return layout;
  }

  /// All configurations read the same bytes.
  double seconds() const {
    const int64_t a_bytes = k_ * bytes_of(problem_.a_dtype);
    const int64_t bytes = problem_.n.hint() * a_bytes / expansion() + problem_.most_m * a_bytes;
    return target_.chip().launch_seconds() +
           real(batches_ * bytes) / target_.chip().memory_bytes_per_second;
  }

 private:
  const graph::OperandFormat& format() const { return problem_.how.b_format; }

  /// How many chunks of A span the same K as one of B.
  int64_t expansion() const {
    return has_nibbles() ? 2 * bytes_of(problem_.a_dtype) : format().is_quantized() ? 2 : 1;
  }

  /// `FixedPointA`: per row, three padded planes of limbs, and four floats for every 128 elements.
  int64_t fixed_point_a_bytes() const { return problem_.most_m * (3 * (k_ + 16) + k_ / 128 * 16); }

  /// `SharedA`: padded rows, either whole, or for each warp as much as one step needs.
  int64_t plain_a_bytes(const SkinnyConfig& config) const {
    const int64_t row_bytes = config.a_is_resident ? k_ * bytes_of(problem_.a_dtype)
                                                   : kSkinnyStepChunks * expansion() * kVectorBytes;
    return (config.a_is_resident ? 1 : config.warps()) * problem_.most_m *
           (round_up(row_bytes, 128) + 32);
  }

  bool has_nibbles() const { return format().codes_per_element() > 1; }

  /// Whether one step's fragments of A take half the registers that each of 512 threads can have.
  bool is_short_of_registers() const { return has_nibbles() && problem_.most_m > 8; }

  /// `StreamedDequantizers` needs a group for each chunk. It pays for experts, whose table could
  /// not start to load before the PDL wait.
  bool streams_scales() const {
    return problem_.batches != 1 && has_nibbles() && format().block.k == 2 * kVectorBytes;
  }

  /// `FixedPointA` takes blocks of 256 elements, 8 from each lane, with at most two groups in each.
  bool allows_fixed_point() const {
    return format().codes == Codes::Int4 && is_half(problem_.a_dtype) && problem_.most_m <= 2 &&
           k_ % 256 == 0 && format().block.k % 128 == 0 &&
           (!problem_.has_prologue() || problem_.prologue_width == 8);
  }

  /// The order comes from measurements on an H100. `fit` fills in the other fields.
  std::vector<SkinnyConfig> preferred() const {
    const bool tma = target_.chip().has.tma && problem_.b_fits_tma;
    std::vector<SkinnyConfig> configs = {{.threads = 512, .stages = 4, .uses_tma = tma},
                                         {.threads = 512, .stages = 3, .uses_tma = tma},
                                         {.threads = 512, .stages = 3},
                                         {.threads = 256, .stages = 6}};
    if (problem_.batches != 1) std::swap(configs[0], configs[1]);
    configs.insert(problem_.most_m > 4 ? configs.begin() : configs.end(),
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
      const int64_t blocks_of_batch = target_.processors * waves / batches_;
      if (blocks_of_batch == 0) continue;
      trial = config;
      trial.streams_scales = streams_scales();
      trial.tiles = ceil_div(std::max<int64_t>(all_tiles_.hint(), 1), blocks_of_batch);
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
    const int64_t b_chunks = k_ * bytes_of(problem_.a_dtype) / kVectorBytes / expansion();
    return tiles_per_warp(config) * ceil_div(b_chunks, kSkinnyStepChunks * config.split_k);
  }

  bool accumulators_fit(const SkinnyConfig& config) const {
    const int64_t partial_c = layout_of(config).partial_c;
    if (!config.k_outermost) return partial_c <= kMaxPartialCBytes;
    // For every 8 rows, a thread holds 4 accumulators of each tile, and a step's fragments of A.
    const int64_t registers =
        ceil_div(problem_.most_m, 8) * (tiles_per_warp(config) * 4 + expansion() * 8);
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
    const Layout resident = layout_of(config);
    if (config.tiles > 1 && resident.quant_params > max_quant_param_bytes(target_.shared_bytes))
      return false;
    config.a_is_resident =
        config.uses_fixed_point ||
        (resident.a <= kMaxResidentABytes && resident.beside_stages + resident.stage <= room_);
    const Layout layout = layout_of(config);
    config.stages = std::min(
        {config.stages, steps_per_warp(config), (room_ - layout.beside_stages) / layout.stage});
    return config.stages > 0 &&
           (config.a_is_resident || (config.k_outermost && !problem_.has_prologue()));
  }

  const GemmProblem& problem_;
  const Target& target_;
  int64_t k_, batches_;
  Expr all_tiles_;
  int64_t room_;  ///< For dynamic shared memory.
};

Refusal refusal_of(const GemmProblem& problem) {
  const graph::OperandFormat& format = problem.how.b_format;
  if (problem.most_m > kSkinnyRows) return "it has more than 16 rows";
  if (!problem.uses_tensor_cores() || problem.how.tf32)
    return "it is not in half precision, int8 or float8";
  if (!problem.k.is_constant() || problem.k->value % 32 != 0)
    return "its K is not a fixed multiple of 32";
  if (!format.is_quantized() && problem.b_path == OperandPath::TransposedCopy)
    return "its weights are not K-major";
  if (format.is_quantized() && format.block.k % 32 != 0) return "its groups are not of 32n";
  const bool is_w4a8 = format.is_quantized() && problem.a_dtype == DType::I8;
  return is_w4a8 && format.block.k % 128 != 0 ? "W4A8 needs groups of 128n" : "";
}

}  // namespace

Support<SkinnyConfig> skinny_gemm(const GemmProblem& problem, const Target& target) {
  if (const Refusal why = refusal_of(problem); !why.empty()) return {why};
  const SkinnyGemm family(problem, target);
  // The model cannot tell the configurations apart. This only keeps their order.
  constexpr double kTieBreak = 1.001;
  double seconds = family.seconds();
  const auto offers = mapped(family.configs(), [&](const SkinnyConfig& config) {
    return Offer<SkinnyConfig>{config, family.layout_of(config).total, seconds *= kTieBreak};
  });
  return {offers.empty() ? "its scales do not fit in shared memory" : "", offers};
}

}  // namespace flyback::select

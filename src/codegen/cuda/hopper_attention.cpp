// Chooses configurations of `kernels/cuda/hopper_attention.h`, and instantiates it.
#include <cmath>

#include "base/util.h"
#include "codegen/cuda/attention.h"
#include "codegen/cuda/hopper.h"

namespace flyback::codegen::cuda {
namespace {

constexpr int64_t kMaxStages = 3;

// The cost model, fitted on an H100. Times are in cycles of one SM.

/// A consumer's softmax for each key, without and with a bias for each score, and its fixed part.
constexpr double kSoftmaxCycles = 7, kBiasedSoftmaxCycles = 10, kSoftmaxFixedCycles = 100;
/// The part of the shorter of GEMMs and softmax that the longer fails to hide, with deep overlap
/// and with ping-pong alone.
constexpr double kUnhiddenShare = 0.1, kUnhiddenShareInPingPong = 0.2;
/// The part of its GEMMs that an overlapping consumer still waits for, and its waits in a step.
constexpr double kAwaitedShare = 0.6, kStepLatency = 300;
/// For TMA to load a line. It is slower if lines do not start a 32-byte sector.
constexpr double kLineCycles = 3, kMisalignedLineCycles = 4.5;
/// Starting and ending a tile.
constexpr double kTileCycles = 4000, kResidentTileCycles = 2500;
/// Starting a cluster, for each of its blocks.
constexpr double kClusterCycles = 2000;
/// However few causal tiles there are, the longest takes this many times the average.
constexpr double kMinCausalWaves = 1.5;

/// See `HopperAttentionProblem`.
struct Config {
  int64_t consumers, tile_n, cluster;
  int64_t stages = 0, shared_bytes = 0;
  bool overlaps_softmax = false, q_in_registers = false, kv_is_resident = false;

  int64_t tile_m() const { return 64 * consumers; }
};

class HopperAttention {
 public:
  explicit HopperAttention(const Job& job) : problem_(job) {}

  bool applies() const {
    return problem_.keys()->low != 0 && source_of(kQ) && source_of(kK) && source_of(kV);
  }

  bool fit(Config& config) const {
    // Causal tiles differ in their keys, so the blocks of a cluster could not share them.
    if (config.cluster > 1 && (is_causal() || config.consumers == 1)) return false;
    const int64_t dim_qk = round_up(problem_.head_dim(), box_width()),
                  dim_v = problem_.head_dim_v();
    // A thread's share of S and O in floats, and of P in pairs, and a guess at everything else.
    const int64_t registers =
        (config.tile_n * 3 / 2 + dim_v) / 2 + (problem_.has_bias_per_score() ? 44 : 30);
    const int64_t spare_registers = (config.consumers == 3 ? 160 : 232) - registers;
    // As in `HopperAttention::kSharedBytes`: Q and O, and per stage K, V and the biases.
    const int64_t fixed_bytes = config.tile_m() * (dim_qk * 2 + round_up(dim_v, 16) * 2 + 16),
                  stage_bytes = config.tile_n * (dim_qk * 2 + round_up(dim_v, box_width()) * 2 + 4);
    const int64_t fitting_stages =
        (problem_.job.target.shared_bytes - kStaticSharedBytes - fixed_bytes) / stage_bytes;
    const Expr steps = ceil_div(problem_.keys(), config.tile_n);
    config.kv_is_resident = !is_causal() && config.cluster == 1 && steps.is_constant() &&
                            steps->value <= fitting_stages;
    config.q_in_registers = spare_registers >= round_up(problem_.head_dim(), 16) / 4;
    config.stages = config.kv_is_resident ? steps->value : std::min(fitting_stages, kMaxStages);
    // That releases K a step later, so it needs a third stage.
    config.overlaps_softmax = config.kv_is_resident || config.stages >= 3;
    config.shared_bytes = fixed_bytes + config.stages * stage_bytes;
    return (config.kv_is_resident || config.stages >= 2) && spare_registers >= 0;
  }

  double estimate(const Config& config) const {
    const Rates rates(problem_.job.target);
    const int64_t keys = problem_.keys().hint(), dim_qk = problem_.head_dim(),
                  dim_v = problem_.head_dim_v();
    // A causal tile sees half of the keys on average, and the tiles on the diagonal.
    const double steps =
        is_causal()
            ? real(std::min(keys, problem_.queries().hint()) + config.tile_m() + config.tile_n) /
                  2 / real(config.tile_n)
            : real(ceil_div(keys, config.tile_n));
    // Cycles of one step of one consumer, at 32 multiply-adds a cycle for each of its 64 rows.
    const double gemms = real(config.tile_n * (round_up(dim_qk, 16) + dim_v)) / 32;
    const double softmax =
        real(config.tile_n) *
            (problem_.has_bias_per_score() ? kBiasedSoftmaxCycles : kSoftmaxCycles) +
        real(dim_v) + kSoftmaxFixedCycles;
    const bool overlaps_deeply = config.consumers == 3 || config.overlaps_softmax;
    const double busy =
        std::max(gemms, softmax) +
        (overlaps_deeply ? kUnhiddenShare : kUnhiddenShareInPingPong) * std::min(gemms, softmax);
    const double latency =
        gemms * (config.overlaps_softmax ? kAwaitedShare : 1) + softmax + kStepLatency;
    const double lines =
        real(config.tile_n * (ceil_div(dim_qk, box_width()) + ceil_div(dim_v, box_width())) /
             config.cluster);
    const double tma = config.kv_is_resident
                           ? 0
                           : lines * (dim_qk % 16 == 0 ? kLineCycles : kMisalignedLineCycles);
    const double step = std::max({real(config.consumers) * busy, latency, tma});

    const double tiles_per_sm = real(tiles(config).hint()) / problem_.job.target.processors;
    const double waves =
        is_causal() ? std::max(tiles_per_sm, kMinCausalWaves) : std::ceil(tiles_per_sm);
    const double tile = steps * step + (config.kv_is_resident ? kResidentTileCycles : kTileCycles);
    return rates.launch_seconds +
           (waves * tile + kClusterCycles * real(config.cluster)) / rates.clock;
  }

  Generated generate(const Config& config) const {
    Hooks hooks(problem_);
    Printer& out = hooks.out;
    std::vector<MappedBuffer> maps;
    hooks.constant("kTileM", config.tile_m());
    hooks.constant("kTileN", config.tile_n);
    hooks.constant("kStages", config.stages);
    hooks.constant("kCluster", config.cluster);
    hooks.constant("kBoxWidth", box_width());
    hooks.constant("kOverlapsSoftmax", config.overlaps_softmax);
    hooks.constant("kQInRegisters", config.q_in_registers);
    hooks.constant("kKvIsResident", config.kv_is_resident);
    for (const auto& [operand, name] : kAttentionOperands) {
      write_tma_operand(out, maps, name, source_of(operand).value(),
                        AttentionProblem::line_of(operand),
                        {.lines = operand == kQ ? config.tile_m() : config.tile_n / config.cluster,
                         .line_bytes = 2 * box_width()});
    }
    write_wgmma(
        out, "wgmma_qk",
        {.element = problem_.element, .n = config.tile_n, .a_in_registers = config.q_in_registers});
    write_wgmma(out, "wgmma_pv",
                {.element = problem_.element,
                 .n = problem_.head_dim_v(),
                 .a_in_registers = true,
                 .b_is_transposed = true});
    problem_.write_scores(hooks);
    write_epilogue(hooks);
    // Causal tiles differ in length, so each gets a block, and the hardware balances them.
    const int64_t max_blocks = problem_.job.target.processors / config.cluster * config.cluster;
    return hooks.finish(
        "cuda/hopper_attention.h", "HopperAttention",
        {.blocks = is_causal() ? tiles(config) : min(tiles(config), max_blocks),
         .threads = static_cast<int>(128 * (config.consumers + 1)),
         .shared_bytes = static_cast<int>(config.shared_bytes),
         .cluster = static_cast<int>(config.cluster),
         .tile = text("wgmma {} queries x {} keys, {}{}{}", config.tile_m(), config.tile_n,
                      stages_text(config.stages), config.cluster > 1 ? ", cluster of 2" : "",
                      config.kv_is_resident ? ", resident KV" : ""),
         .maps = std::move(maps)});
  }

 private:
  bool is_causal() const { return problem_.attention().causal; }

  std::optional<TmaSource> source_of(AttentionOperand operand) const {
    const Expr line = Expr::index(AttentionProblem::line_of(operand),
                                  operand == kQ ? problem_.queries() : problem_.keys());
    const std::optional<TmaSource> found =
        TmaSource::of(problem_.job.module, problem_.op->operands[operand], line,
                      problem_.inner_of(operand), /*box_lines=*/1);
    return found && found->coordinates[0] == line ? found : std::nullopt;
  }

  /// The wider one, unless it would pad a head dimension more.
  int64_t box_width() const {
    return round_up(problem_.head_dim(), 32) % 64 == 0 &&
                   round_up(problem_.head_dim_v(), 32) % 64 == 0
               ? 64
               : 32;
  }

  /// Rounded up to whole clusters.
  Expr tiles(const Config& config) const {
    return problem_.job.kernel.batches *
           ceil_div(problem_.queries(), config.tile_m() * config.cluster) * config.cluster;
  }

  AttentionProblem problem_;
};

}  // namespace

std::vector<Candidate> hopper_attention_candidates(const Job& job) {
  const auto family = std::make_shared<HopperAttention>(job);
  std::vector<Candidate> found;
  if (!family->applies()) return found;
  for (const int64_t tile_n : {64, 80, 96, 112, 128, 144, 160, 176, 208}) {
    for (const int64_t consumers : {1, 2, 3}) {
      for (const int64_t cluster : {1, 2}) {
        Config config{.consumers = consumers, .tile_n = tile_n, .cluster = cluster};
        if (family->fit(config))
          found.push_back({family->estimate(config), [=] { return family->generate(config); }});
      }
    }
  }
  return found;
}

}  // namespace flyback::codegen::cuda

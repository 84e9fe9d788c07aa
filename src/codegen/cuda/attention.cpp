// Chooses configurations of `kernels/cuda/attention.h`, and instantiates it.
#include "codegen/cuda/attention.h"

#include "base/util.h"

namespace flyback::codegen::cuda {
namespace {

/// Static shared memory, and the driver's own.
constexpr int64_t kReservedBytes = 2 << 10;
/// Above this estimate, a thread is likely to spill.
constexpr int64_t kMaxRegisters = 240;

// The cost model, fitted on an H100. Times are in cycles of one SM.

/// A warp's MMAs do this many multiply-adds in a cycle.
constexpr double kWarpMacsPerCycle = 256;
/// A warp's softmax for each score, and its fixed work in a step.
constexpr double kSoftmaxCycles = 0.45, kStepCycles = 150;
/// How much longer a warp takes if no other hides its stalls.
constexpr double kLoneWarpPenalty = 1.4;
constexpr double kLoadLatency = 800;
/// Starting and ending a block, and the exchange within a cluster.
constexpr double kBlockCycles = 1200, kSplitKvCycles = 1000;
/// Loading Q and combining the partial results, in elements of both.
constexpr double kElementsPerCycle = 40;

/// See `AttentionProblem` in the template.
struct Config {
  int64_t warps_m, warps_n;
  int64_t warp_m, warp_n;  ///< One warp's queries, and its keys in a step.
  int64_t split_kv;
  int64_t prefetch = 0, stages = 0, shared_bytes = 0;

  int64_t tile_m() const { return warps_m * warp_m; }
  int64_t tile_n() const { return warps_n * warp_n; }
  int64_t threads() const { return 32 * warps_m * warps_n; }
};

class Attention {
 public:
  explicit Attention(const Job& job) : problem_(job) {}

  /// Loads as far ahead as is useful and fits.
  bool fit(Config& config) const {
    const Target& target = problem_.job.target;
    const bool may_split =
        target.chip().has.clusters && blocks(config).hint() <= 2 * target.processors;
    if ((config.split_kv > 1 && !may_split) ||
        (registers(config) > kMaxRegisters && config.warp_n > 16))
      return false;
    const int64_t steps =
        std::max<int64_t>(ceil_div(problem_.keys(), config.split_kv * config.tile_n())->high, 1);
    // All blocks of a small problem should be resident at once, so they share an SM's memory.
    const int64_t sharing = std::max<int64_t>(blocks_on_sm(config), 1);
    for (config.prefetch = std::min<int64_t>(steps, sharing <= 3 ? 3 : 1); config.prefetch > 0;
         --config.prefetch) {
      config.stages = std::min(config.prefetch + 1, steps);
      config.shared_bytes = shared_bytes(config);
      if (config.shared_bytes + kReservedBytes <=
          target.shared_bytes / (config.prefetch > 1 ? sharing : 1))
        return true;
    }
    return false;
  }

  double estimate(const Config& config) const {
    const Rates rates(problem_.job.target);
    const double dims = real(problem_.head_dim() + problem_.head_dim_v()),
                 warps = real(config.threads() / 32);
    const double steps =
        real(ceil_div(ceil_div(problem_.keys().hint(), config.split_kv), config.tile_n()));
    // Cycles of one step of one block.
    const double per_warp =
        real(config.warp_m * config.warp_n) * (dims / kWarpMacsPerCycle + kSoftmaxCycles) +
        kStepCycles;
    // K and V are written once and read by each warp along M, at 64 elements a cycle.
    const double shared = real(config.tile_n()) * dims / 64 * real(config.warps_m + 1);
    const double l2 = real(config.tile_n()) * dims * 2 / rates.l2_bytes_per_cycle;
    const double on_sm = real(blocks_on_sm(config)),
                 resident = std::min(real(occupancy(config)), on_sm);
    const double step = std::max({per_warp * std::max(warps / 4, kLoneWarpPenalty / resident),
                                  shared, l2, kLoadLatency / real(config.prefetch) / resident});
    const double ends = kBlockCycles +
                        real(config.tile_m() * config.warps_n) * dims / kElementsPerCycle +
                        (config.split_kv > 1 ? kSplitKvCycles : 0);
    return rates.launch_seconds + on_sm * (steps * step + ends / resident) / rates.clock;
  }

  Generated generate(const Config& config) const {
    Hooks hooks(problem_);
    hooks.constant("kTileM", config.tile_m());
    hooks.constant("kTileN", config.tile_n());
    hooks.constant("kWarpsM", config.warps_m);
    hooks.constant("kWarpsN", config.warps_n);
    hooks.constant("kSplitKv", config.split_kv);
    hooks.constant("kPrefetch", config.prefetch);
    hooks.constant("kStages", config.stages);
    hooks.constant("kMaxM", max_m(config));
    for (const auto& [operand, name] : kAttentionOperands) {
      write_operand(hooks, name,
                    {.value = problem_.op->operands[operand],
                     .line = AttentionProblem::line_of(operand),
                     .inner = problem_.inner_of(operand)});
    }
    problem_.write_scores(hooks);
    // Short runs give more threads a share of a few queries.
    write_epilogue(hooks, {.max_width = problem_.queries()->high < 8 ? 2 : 8});
    return hooks.finish(
        "cuda/attention.h", "Attention",
        {.blocks = blocks(config),
         .threads = static_cast<int>(config.threads()),
         .shared_bytes = static_cast<int>(config.shared_bytes),
         .min_blocks_per_sm = static_cast<int>(std::min<int64_t>(occupancy(config), 2)),
         .cluster = static_cast<int>(config.split_kv),
         .tile = text("mma {} queries x {} keys, warps {}x{}, prefetch {}{}", config.tile_m(),
                      config.tile_n(), config.warps_m, config.warps_n, config.prefetch,
                      config.split_kv > 1 ? text(", split-KV {}", config.split_kv) : "")});
  }

 private:
  Expr blocks(const Config& config) const {
    return problem_.job.kernel.batches * ceil_div(problem_.queries(), config.tile_m()) *
           config.split_kv;
  }

  /// A cluster lies within one GPC, so large clusters leave about one SM in eight unused.
  int64_t blocks_on_sm(const Config& config) const {
    const int64_t usable = problem_.job.target.processors * (config.split_kv > 2 ? 7 : 8) / 8;
    return ceil_div(blocks(config).hint(), usable);
  }

  /// A thread's share of O and S in floats, and of P and Q in pairs, and 48 for everything else.
  int64_t registers(const Config& config) const {
    const int64_t per_row = problem_.head_dim_v() + config.warp_n * 3 / 2 + problem_.head_dim() / 2;
    return config.warp_m * per_row / 32 + 48;
  }

  int64_t occupancy(const Config& config) const {
    return blocks_per_sm(problem_.job.target, config.shared_bytes + kReservedBytes,
                         registers(config) * config.threads());
  }

  int64_t max_m(const Config& config) const {
    return std::clamp<int64_t>(problem_.queries()->high, 1, config.tile_m());
  }

  /// Mirrors `Attention::kSharedBytes`.
  int64_t shared_bytes(const Config& config) const {
    const int64_t pitch_qk = round_up(problem_.head_dim(), 16) * 2 + 16,
                  pitch_v = round_up(problem_.head_dim_v(), 16) * 2 + 16,
                  pitch_o = (problem_.head_dim_v() + 8) * 4;
    const int64_t main_loop = config.tile_m() * pitch_qk +
                              config.stages * config.tile_n() * (pitch_qk + pitch_v),
                  partials = config.warps_n * config.tile_m() * pitch_o,
                  inbox = (config.split_kv - 1) * max_m(config) * pitch_o;
    return std::max(main_loop, partials) + inbox;
  }

  AttentionProblem problem_;
};

}  // namespace

void AttentionProblem::write_scores(Hooks& hooks) const {
  Printer& out = hooks.out;
  hooks.constant("kHeadDim", head_dim());
  hooks.constant("kHeadDimV", head_dim_v());
  hooks.constant("kCausal", attention().causal);
  hooks.constant("kHasBias", bias() != nullptr);
  hooks.constant("kBiasIsPerKey", bias() != nullptr && !has_bias_per_score());
  out.line("static constexpr f32 kScale = {};", literal(attention().scale, DType::F32));
  hooks.size("keys", keys());
  out.open("static FLY_INLINE f32 bias(const Params& p, Index batch, Index row, Index key)");
  out.line("return {};", bias() != nullptr ? out.value(bias()) : "0");
  out.close();
}

std::vector<Candidate> attention_candidates(const Job& job) {
  const auto family = std::make_shared<Attention>(job);
  std::vector<Candidate> found;
  for (const auto& [warps_m, warps_n] :
       {std::pair(1, 2), {1, 4}, {1, 8}, {2, 2}, {2, 4}, {4, 1}, {4, 2}, {8, 1}}) {
    for (const auto& [warp_m, warp_n] :
         {std::pair(16, 16), {16, 32}, {16, 64}, {32, 32}, {32, 64}}) {
      for (const int split_kv : {1, 2, 3, 4, 6, 8}) {
        Config config{.warps_m = warps_m,
                      .warps_n = warps_n,
                      .warp_m = warp_m,
                      .warp_n = warp_n,
                      .split_kv = split_kv};
        if (family->fit(config))
          found.push_back({family->estimate(config), [=] { return family->generate(config); }});
      }
    }
  }
  return found;
}

}  // namespace flyback::codegen::cuda

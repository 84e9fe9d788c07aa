// Instantiates `kernels/cuda/hopper_attention.h`.
#include "select/families/hopper_attention.h"

#include "codegen/cuda/attention.h"
#include "codegen/cuda/hopper.h"

namespace flyback::codegen::cuda {
namespace {

using select::HopperAttentionConfig;

class HopperAttention {
 public:
  explicit HopperAttention(const Job& job) : problem_(job) {
    problem_.described.fits_tma = source_of(kQuery) && source_of(kKey) && source_of(kValue);
  }

  select::Support<HopperAttentionConfig> support() const {
    return select::hopper_attention(problem_.described, problem_.job.target);
  }

  Generated generate(const select::Offer<HopperAttentionConfig>& offer) const {
    const HopperAttentionConfig& config = offer.config;
    Hooks hooks(problem_);
    Printer& out = hooks.out;
    std::vector<MappedBuffer> maps;
    hooks.constant("kTileM", config.tile_m());
    hooks.constant("kTileN", config.tile_n);
    hooks.constant("kStages", config.stages);
    hooks.constant("kCluster", config.cluster);
    hooks.constant("kBoxWidth", config.box_width);
    hooks.constant("kOverlapsSoftmax", config.overlaps_softmax);
    hooks.constant("kQInRegisters", config.q_in_registers);
    hooks.constant("kKvIsResident", config.kv_is_resident);
    for (const auto& [operand, name] : kAttentionOperands) {
      write_tma_operand(
          out, maps, name, source_of(operand).value(), AttentionProblem::line_of(operand),
          {.lines = operand == kQuery ? config.tile_m() : config.tile_n / config.cluster,
           .line_bytes = 2 * config.box_width});
    }
    write_wgmma(
        out, "wgmma_qk",
        {.element = problem_.element, .n = config.tile_n, .a_in_registers = config.q_in_registers});
    write_wgmma(out, "wgmma_pv",
                {.element = problem_.element,
                 .n = problem_.n->value,
                 .a_in_registers = true,
                 .b_is_transposed = true});
    problem_.write_scores(hooks);
    write_epilogue(hooks);
    return hooks.finish(
        "cuda/hopper_attention.h", "HopperAttention",
        {.blocks = config.blocks,
         .threads = static_cast<int>(128 * (config.consumers + 1)),
         .shared_bytes = static_cast<int>(offer.shared_bytes),
         .cluster = static_cast<int>(config.cluster),
         .tile = text("wgmma {} queries x {} keys, {}{}{}", config.tile_m(), config.tile_n,
                      stages_text(config.stages), config.cluster > 1 ? ", cluster of 2" : "",
                      config.kv_is_resident ? ", resident KV" : ""),
         .maps = std::move(maps)});
  }

 private:
  std::optional<TmaSource> source_of(AttentionOperand operand) const {
    const Expr line = Expr::index(AttentionProblem::line_of(operand),
                                  operand == kQuery ? problem_.m : problem_.op->keys());
    const std::optional<TmaSource> found =
        TmaSource::of(problem_.job.module, problem_.op->operands[operand], line,
                      problem_.inner_of(operand), /*box_lines=*/1);
    return found && found->coordinates[0] == line ? found : std::nullopt;
  }

  AttentionProblem problem_;
};

}  // namespace

Refusal add_hopper_attention_candidates(const Job& job, std::vector<Candidate>& found) {
  const auto emitter = std::make_shared<HopperAttention>(job);
  const select::Support<HopperAttentionConfig> support = emitter->support();
  std::ranges::move(candidates_of(support, emitter), std::back_inserter(found));
  return support.refusal;
}

}  // namespace flyback::codegen::cuda

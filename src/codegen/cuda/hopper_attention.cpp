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
    for (const Scalar hook : {problem_.in.score_mod, problem_.in.bias}) {
      if (hook != nullptr && score_input_ == nullptr) find_score_input(hook);
    }
  }

  const AttentionProblem& problem() const { return problem_; }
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
    hooks.constant("kSpeculates", config.speculates);
    hooks.constant("kIsPersistent", config.is_persistent);
    hooks.constant("kHeadsTogether", config.heads_together);
    hooks.constant("kHasScoreInput", config.loads_score_input);
    hooks.constant("kScoreInputIsOptional", problem_.described.score_input_is_optional);
    hooks.constant("kHoldsScoreInput", config.holds_score_input);
    hooks.constant("kQInRegisters", config.q_in_registers);
    hooks.constant("kKvIsResident", config.kv_is_resident);
    for (const auto& [operand, name] : kAttentionOperands) {
      write_tma_operand(
          out, maps, name, source_of(operand).value(), AttentionProblem::line_of(operand),
          {.lines = operand == kQuery ? config.tile_m() : config.tile_n / config.cluster,
           .line_bytes = 2 * config.box_width});
    }
    if (config.loads_score_input) {
      write_tma_operand(out, maps, "ScoreInputTile", source_of_scores(score_input_).value(),
                        loops::kRow, {.lines = config.tile_m(), .line_bytes = 128});
    }
    write_wgmma(
        out, "wgmma_qk",
        {.element = problem_.element, .n = config.tile_n, .a_in_registers = config.q_in_registers});
    write_wgmma(out, "wgmma_pv",
                {.element = problem_.element,
                 .n = problem_.n->value,
                 .a_in_registers = true,
                 .b_is_transposed = true});
    const bool has_input = config.loads_score_input || config.holds_score_input;
    problem_.write_scores(hooks, config.tile_n, has_input ? score_input_ : nullptr);
    if (config.holds_score_input) {
      out.open(
          "static FLY_INLINE f32 held_input(const Params& p, Index batch, Index row, Index key)");
      out.line("return {};", out.value(score_input_));
      out.close();
    }
    write_epilogue(hooks);
    return hooks.finish(
        "cuda/hopper_attention.h", "HopperAttention",
        {.blocks = config.blocks,
         .threads = static_cast<int>(128 * (config.consumers + 1)),
         .shared_bytes = static_cast<int>(offer.shared_bytes),
         .cluster = static_cast<int>(config.cluster),
         .tile = text("wgmma {} queries x {} keys, {}{}{}{}{}{}", config.tile_m(), config.tile_n,
                      stages_text(config.stages), config.cluster > 1 ? ", cluster of 2" : "",
                      config.kv_is_resident ? ", resident KV" : "",
                      config.loads_score_input   ? ", bias by TMA"
                      : config.holds_score_input ? ", bias in registers"
                                                 : "",
                      config.speculates ? "" : ", running max",
                      config.is_persistent ? "" : ", a block for each tile"),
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

  std::optional<TmaSource> source_of_scores(Scalar load) const {
    const Expr row = Expr::index(loops::kRow, problem_.m);
    const std::optional<TmaSource> found =
        TmaSource::of(problem_.job.module, load, row, Expr::index(loops::kKey, problem_.op->keys()),
                      /*box_lines=*/1);
    return found && found->coordinates[0] == row ? found : std::nullopt;
  }

  /// After how many keys a load repeats, as that of a bias along an image's columns does. Or 0.
  int64_t period_of(Scalar load) const {
    const Expr key = Expr::index(loops::kKey, problem_.op->keys());
    int64_t period = 0;
    walk(load->index, [&](Expr part) {
      if (part->kind != symbolic::Kind::Mod && part->kind != symbolic::Kind::Div) return;
      if (part->operands[0] != key || !part->operands[1].is_constant()) return;
      if (replaced(load->index, key, key % part->operands[1]) == load->index)
        period = part->operands[1]->value;
    });
    return load->guard == 1 && load->inputs.empty() && is_half(load->dtype) ? period : 0;
  }

  /// Looks for a load that has an element for each score, and that repeats or that TMA can make.
  void find_score_input(Scalar hook) {
    for (const Scalar load : loops::all_of_kind({&hook, 1}, loops::Kind::Load)) {
      if (const int64_t period = period_of(load); period > 0 && load->uses(loops::kRow)) {
        score_input_ = load;
        problem_.described.score_input_period = period;
        return;
      }
      if (bytes_of(load->dtype) > 4 || !source_of_scores(load)) continue;
      score_input_ = load;
      problem_.described.score_input_bytes = bytes_of(load->dtype);
      problem_.described.score_input_is_optional =
          hook == problem_.in.bias && problem_.in.needs_bias != nullptr;
      return;
    }
  }

  AttentionProblem problem_;
  Scalar score_input_ = nullptr;
};

}  // namespace

Refusal add_hopper_attention_candidates(const Job& job, std::vector<Candidate>& found) {
  const auto emitter = std::make_shared<HopperAttention>(job);
  const select::Support<HopperAttentionConfig> support = emitter->support();
  std::ranges::move(emitter->problem().marked(candidates_of(support, emitter)),
                    std::back_inserter(found));
  return support.refusal;
}

}  // namespace flyback::codegen::cuda

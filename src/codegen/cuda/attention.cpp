// Instantiates `kernels/cuda/attention.h`.
#include "codegen/cuda/attention.h"

#include <cmath>

#include "select/families/attention.h"

namespace flyback::codegen::cuda {
namespace {

using select::AttentionConfig;

/// How many keys the middle query sees, at the hints. A bound that depends on data is guessed.
int64_t typical_keys(Scalar begin, Scalar end, Expr queries, Expr keys) {
  const std::function<std::optional<int64_t>(Scalar)> at_middle =
      [&](Scalar bound) -> std::optional<int64_t> {
    if (bound == nullptr) return std::nullopt;
    if (bound->is(Op::Min) || bound->is(Op::Max)) return at_middle(bound->operands[0]);
    if (bound->kind != loops::Kind::Formula) return std::nullopt;
    const Expr middle = replaced(bound->index, Expr::index(loops::kRow, queries), queries / 2);
    return std::clamp<int64_t>(middle.hint(), 0, keys.hint());
  };
  const int64_t usual_end = end != nullptr ? keys.hint() / 2 : keys.hint();
  return std::max<int64_t>(at_middle(end).value_or(usual_end) - at_middle(begin).value_or(0), 1);
}

bool is_loaded(Scalar value) {
  return value != nullptr && !loops::all_of_kind({&value, 1}, loops::Kind::Load).empty();
}

/// Whether it is `where(condition, 0, -inf)`.
bool is_boolean(Scalar bias) {
  const auto is = [&](size_t operand, double number) {
    const Scalar own = bias->operands[operand];
    return own->kind == loops::Kind::Constant && as_real(own->number()) == number;
  };
  return bias->is(Op::Select) && is(1, 0) && is(2, -INFINITY);
}

class Attention {
 public:
  explicit Attention(const Job& job) : problem_(job) {}

  const AttentionProblem& problem() const { return problem_; }
  select::Support<AttentionConfig> support() const {
    return select::mma_attention(problem_.described, problem_.job.target);
  }

  Generated generate(const select::Offer<AttentionConfig>& offer) const {
    const AttentionConfig& config = offer.config;
    Hooks hooks(problem_);
    hooks.out.line("using KvElement = {};", stored_type(problem_.in.k->dtype));
    hooks.constant("kAllowsTf32", problem_.op->attention().tf32);
    hooks.constant("kTileM", config.tile_m());
    hooks.constant("kTileN", config.tile_n());
    hooks.constant("kWarpsM", config.warps_m);
    hooks.constant("kWarpsN", config.warps_n);
    hooks.constant("kWarpsV", config.warps_v);
    hooks.constant("kQInRegisters", config.q_in_registers);
    hooks.constant("kVIsInK", problem_.described.v_is_in_k);
    hooks.constant("kSplitKv", config.split_kv);
    hooks.constant("kPrefetch", config.prefetch);
    hooks.constant("kStages", config.stages);
    hooks.constant("kMaxM", config.max_m(problem_.described));
    hooks.constant("kPrefetchesToL2", !problem_.looks_up_keys());
    for (const auto& [operand, name] : kAttentionOperands) {
      write_operand(hooks, name,
                    {.value = problem_.op->operands[operand],
                     .line = AttentionProblem::line_of(operand),
                     .inner = problem_.inner_of(operand)});
    }
    problem_.write_scores(hooks, config.tile_n());
    // Short runs give more threads a share of a few queries.
    write_epilogue(hooks, {.max_width = problem_.m->high < 8 ? 2 : 8});
    return hooks.finish(
        "cuda/attention.h", "Attention",
        {.blocks = config.blocks(problem_.described),
         .threads = static_cast<int>(config.threads()),
         .shared_bytes = static_cast<int>(offer.shared_bytes),
         .min_blocks_per_sm = static_cast<int>(std::min<int64_t>(config.blocks_per_sm, 2)),
         .cluster = static_cast<int>(config.split_kv),
         .tile = text("mma {} queries x {} keys, warps {}x{}, prefetch {}{}", config.tile_m(),
                      config.tile_n(), config.warps_m, config.warps_n, config.prefetch,
                      config.split_kv > 1 ? text(", split-KV {}", config.split_kv) : "")});
  }

 private:
  AttentionProblem problem_;
};

}  // namespace

AttentionProblem::AttentionProblem(const Job& job) : Problem(job), in(op->attention_operands()) {
  described = {.dtype = element,
               .kv_dtype = in.k->dtype,
               .batches = job.kernel.batches,
               .queries = m,
               .keys = op->keys(),
               .head_dim = k,
               .head_dim_v = n,
               .has_key_ranges = in.key_begin != nullptr || in.key_end != nullptr,
               .ranges_are_loaded = is_loaded(in.key_begin) || is_loaded(in.key_end),
               .typical_keys = typical_keys(in.key_begin, in.key_end, m, op->keys())};
  const auto is_plain_load = [](Scalar x) { return x->kind == loops::Kind::Load && x->guard == 1; };
  described.v_is_in_k = is_plain_load(in.k) && is_plain_load(in.v) &&
                        in.k->buffer() == in.v->buffer() && n->value <= k->value &&
                        replaced(in.v->index, inner_of(kValue), inner_of(kKey)) == in.k->index;
  const bool is_per_query = in.bias != nullptr && in.bias->uses(loops::kRow);
  described.lengths_may_differ =
      described.ranges_are_loaded || (in.bias != nullptr && in.bias->uses(loops::kBatch));
  std::vector<Scalar> work;
  if (in.score_mod != nullptr) work.push_back(in.score_mod);
  if (is_per_query && in.needs_bias == nullptr) work.push_back(in.bias);
  const auto follows_keys = [](Scalar value) { return value->uses(loops::kKey); };
  described.has_work_per_score = !work.empty();
  described.work_follows_keys = std::ranges::any_of(work, follows_keys);
  described.loads_per_score =
      std::ranges::count_if(loops::all_of_kind(work, loops::Kind::Load), follows_keys);
}

void AttentionProblem::write_scores(Hooks& hooks, int64_t tile_n, Scalar score_input) const {
  Printer& out = hooks.out;
  const bool has_bias = in.bias != nullptr, is_optional = in.needs_bias != nullptr;
  const bool is_per_key = has_bias && !is_optional && !in.bias->uses(loops::kRow);
  // Where hooks load for each score, steps that start at multiples of their length save clamping
  // the keys. A TMA box must start at a multiple of 16 bytes.
  const bool steps_can_be_whole = divides(tile_n, op->keys());
  const bool wants_whole_steps = is_loaded(in.score_mod) || (is_loaded(in.bias) && !is_optional);
  const int64_t alignment = in.key_begin == nullptr || (steps_can_be_whole && wants_whole_steps)
                                ? tile_n
                            : score_input != nullptr ? kVectorBytes
                                                     : 1;
  out.line("using ScoreInput = {};",
           stored_type(score_input != nullptr ? score_input->dtype : DType::F32));
  hooks.constant("kHeadDim", k->value);
  hooks.constant("kHeadDimV", n->value);
  hooks.constant("kKeyAlignment", alignment);
  hooks.constant("kStepsAreWhole", steps_can_be_whole && alignment == tile_n);
  hooks.constant("kEmptyGivesNan", op->attention().empty_gives_nan);
  hooks.constant("kHasKeyBegin", in.key_begin != nullptr);
  hooks.constant("kHasKeyEnd", in.key_end != nullptr);
  hooks.constant("kHasScoreMod", in.score_mod != nullptr);
  hooks.constant("kHasBias", has_bias);
  hooks.constant("kBiasIsPerKey", is_per_key);
  hooks.constant("kBiasIsBoolean", has_bias && is_boolean(in.bias));
  hooks.constant("kBiasReplaces", op->attention().bias_replaces);
  hooks.constant("kBiasIsOptional", is_optional);
  out.line("static constexpr f32 kScale = {};", literal(op->attention().scale, DType::F32));
  hooks.size("keys", op->keys());
  const auto write = [&](std::string_view head, Scalar value, std::string_view otherwise) {
    out.open("static FLY_INLINE {}", head);
    if (score_input != nullptr && head.starts_with("f32")) out.bind(score_input, "input");
    if (value == in.score_mod && value != nullptr) {
      out.line("constexpr ScoreTanh<Element> tanh{{}};");
      for (const Scalar score : loops::all_of_kind({&value, 1}, loops::Kind::Score))
        out.bind(score, "score");
    }
    out.line("return {};", value != nullptr ? out.value(value) : otherwise);
    out.close();
  };
  const std::string_view of_row = "const Params& p, Index batch, Index row";
  const std::string of_score = text("{}, Index key, Wide<ScoreInput> input", of_row);
  write(text("i64 key_begin({})", of_row), in.key_begin, "0");
  write(text("i64 key_end({})", of_row), in.key_end, "keys(p)");
  write(text("bool needs_bias({})", of_row), in.needs_bias, "true");
  write(text("f32 score_mod({}, f32 score)", of_score), in.score_mod, "score");
  write(text("f32 bias({})", of_score), in.bias, "0");
}

bool AttentionProblem::looks_up_keys() const {
  return !in.k->inputs.empty() || !in.v->inputs.empty() || described.ranges_are_loaded;
}

std::vector<Candidate> AttentionProblem::marked(std::vector<Candidate> candidates) const {
  for (Candidate& candidate : candidates) candidate.can_be_timed = !looks_up_keys();
  return candidates;
}

std::vector<Candidate> attention_candidates(const Job& job) {
  const auto emitter = std::make_shared<Attention>(job);
  return emitter->problem().marked(candidates_of(emitter->support(), emitter));
}

}  // namespace flyback::codegen::cuda

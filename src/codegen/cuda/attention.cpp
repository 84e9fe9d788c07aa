// Instantiates `kernels/cuda/attention.h`.
#include "codegen/cuda/attention.h"

#include "select/families/attention.h"

namespace flyback::codegen::cuda {
namespace {

using select::AttentionConfig;

/// How many keys the middle query sees, at the hints. Half of them, if its range depends on data.
int64_t typical_keys(const graph::AttentionOperands<Scalar>& in, Expr queries, Expr keys) {
  const auto bound = [&](Scalar given, int64_t absent) {
    if (given == nullptr) return absent;
    if (given->kind != loops::Kind::Formula) return keys.hint() / 2;
    const Expr middle = replaced(given->index, Expr::index(loops::kRow, queries), queries / 2);
    return std::clamp<int64_t>(middle.hint(), 0, keys.hint());
  };
  return std::max<int64_t>(bound(in.key_end, keys.hint()) - bound(in.key_begin, 0), 1);
}

class Attention {
 public:
  explicit Attention(const Job& job) : problem_(job) {}

  select::Support<AttentionConfig> support() const {
    return select::mma_attention(problem_.described, problem_.job.target);
  }

  Generated generate(const select::Offer<AttentionConfig>& offer) const {
    const AttentionConfig& config = offer.config;
    Hooks hooks(problem_);
    hooks.constant("kTileM", config.tile_m());
    hooks.constant("kTileN", config.tile_n());
    hooks.constant("kWarpsM", config.warps_m);
    hooks.constant("kWarpsN", config.warps_n);
    hooks.constant("kSplitKv", config.split_kv);
    hooks.constant("kPrefetch", config.prefetch);
    hooks.constant("kStages", config.stages);
    hooks.constant("kMaxM", config.max_m(problem_.described));
    hooks.constant("kPrefetchesToL2", !looks_up_keys());
    for (const auto& [operand, name] : kAttentionOperands) {
      write_operand(hooks, name,
                    {.value = problem_.op->operands[operand],
                     .line = AttentionProblem::line_of(operand),
                     .inner = problem_.inner_of(operand)});
    }
    problem_.write_scores(hooks);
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
  /// Whether memory says where the keys are, which is then unknown before the PDL wait.
  bool looks_up_keys() const {
    const auto is_loaded = [](Scalar bound) {
      return bound != nullptr && !loops::all_of_kind({&bound, 1}, loops::Kind::Load).empty();
    };
    const graph::AttentionOperands<Scalar>& in = problem_.in;
    return !in.k->inputs.empty() || !in.v->inputs.empty() || is_loaded(in.key_begin) ||
           is_loaded(in.key_end);
  }

  AttentionProblem problem_;
};

}  // namespace

AttentionProblem::AttentionProblem(const Job& job) : Problem(job), in(op->attention_operands()) {
  described = {.dtype = element,
               .batches = job.kernel.batches,
               .queries = m,
               .keys = op->keys(),
               .head_dim = k,
               .head_dim_v = n,
               .has_key_ranges = in.key_begin != nullptr || in.key_end != nullptr,
               .typical_keys = typical_keys(in, m, op->keys()),
               .has_work_per_score =
                   in.score_mod != nullptr || (in.bias != nullptr && in.bias->uses(loops::kRow))};
}

void AttentionProblem::write_scores(Hooks& hooks) const {
  Printer& out = hooks.out;
  hooks.constant("kHeadDim", k->value);
  hooks.constant("kHeadDimV", n->value);
  hooks.constant("kHasKeyBegin", in.key_begin != nullptr);
  hooks.constant("kHasKeyEnd", in.key_end != nullptr);
  hooks.constant("kHasScoreMod", in.score_mod != nullptr);
  hooks.constant("kHasBias", in.bias != nullptr);
  hooks.constant("kBiasIsPerKey", in.bias != nullptr && !in.bias->uses(loops::kRow));
  out.line("static constexpr f32 kScale = {};", literal(op->attention().scale, DType::F32));
  hooks.size("keys", op->keys());
  const auto write = [&](std::string_view head, Scalar value, std::string_view otherwise) {
    out.open("static FLY_INLINE {}", head);
    if (value == in.score_mod && value != nullptr) {
      for (const Scalar score : loops::all_of_kind({&value, 1}, loops::Kind::Score))
        out.bind(score, "score");
    }
    out.line("return {};", value != nullptr ? out.value(value) : otherwise);
    out.close();
  };
  write("i64 key_begin(const Params& p, Index batch, Index row)", in.key_begin, "0");
  write("i64 key_end(const Params& p, Index batch, Index row)", in.key_end, "keys(p)");
  write("f32 score_mod(const Params& p, Index batch, Index row, Index key, f32 score)",
        in.score_mod, "score");
  write("f32 bias(const Params& p, Index batch, Index row, Index key)", in.bias, "0");
}

std::vector<Candidate> attention_candidates(const Job& job) {
  const auto emitter = std::make_shared<Attention>(job);
  return candidates_of(emitter->support(), emitter);
}

}  // namespace flyback::codegen::cuda

// Instantiates `kernels/cuda/hopper_gemm.h`.
#include "select/families/hopper_gemm.h"

#include "base/util.h"
#include "codegen/cuda/hopper.h"
#include "codegen/cuda/im2col.h"

namespace flyback::codegen::cuda {
namespace {

using loops::kColumn;
using loops::kRow;
using select::HopperConfig;

/// How many consecutive lines of a tile's B share their scales: all 128, half a box, or 1.
int64_t lines_per_scale(const Problem& problem) {
  const bool has_whole_tiles = std::ranges::all_of(problem.spans, [](const Problem::Span& span) {
    return span.ops.size() == 1 && symbolic::divides(128, span.begin);
  });
  return has_whole_tiles && problem.columns_share_scales(128) ? 128
         : problem.columns_share_scales(32)                   ? 32
                                                              : 1;
}

class HopperGemm {
 public:
  explicit HopperGemm(const Job& job) : problem_(job) {
    if (!source_of_a()) im2col_ = Im2colSource::of(problem_);
    const Scalar b = problem_.op->operands[kB];
    converts_b_ = b->is(Op::Cast) && b->operands[0]->dtype == DType::I8;
    b_ = {.lines = select::kHopperBoxN,
          .line_bytes = converts_b_ ? 64 : 128,
          .before_cast = converts_b_};
    b_.is_transposed = is_half(problem_.element) && !converts_b_ && !b_.fits(problem_);
    if (problem_.has_one_gemm() && !b_.is_transposed && problem_.n.is_constant())
      b_.lines = std::min(b_.lines, problem_.n->value);
    std::vector<DType> rounded;
    for (const Problem::Span& span : problem_.spans) {
      for (const Scalar gemm : span.ops) {
        const Scalar first = first_rounding(job.module.pool, span.part->stores, gemm).rounded;
        push_unique(rounded, (first != nullptr ? first : gemm)->dtype);
      }
    }
    c_dtype_ = rounded.size() == 1 && !problem_.has_a_scales() ? rounded[0] : problem_.op->dtype;
  }

  select::Support<HopperConfig> support() const {
    if (problem_.has_a_scales() && lines_per_scale(problem_) == 1)
      return {"fewer than 32 columns of its weights share their scales"};
    select::GemmProblem described = problem_.described(/*may_be_transposed=*/true);
    const std::optional<TmaSource> a = source_of_a();
    described.a_fits_tma = im2col_ || a;
    if (im2col_) described.k = im2col_->padded_k();
    described.b_fits_tma = b_.fits(problem_);
    const bool is_misaligned =
        im2col_ &&
        !symbolic::divides(32, problem_.gemm().window->strides.back() * bytes_of(problem_.element));
    const bool has_gaps = a && a->coordinates[0] != Expr::index(kRow, problem_.m);
    return select::hopper_gemm(described, {converts_b_, c_dtype_, is_misaligned, has_gaps},
                               problem_.job.target);
  }

  Generated generate(const select::Offer<HopperConfig>& offer) const {
    const HopperConfig& config = offer.config;
    Hooks hooks(problem_);
    Printer& out = hooks.out;
    std::vector<MappedBuffer> maps;
    out.line("using ElementC = {};", stored_type(c_dtype_));
    hooks.constant("kTileM", config.tile_m);
    hooks.constant("kTileN", config.tile_n);
    hooks.constant("kBoxN", b_.lines);
    hooks.constant("kSharesEpilogue", config.shares_epilogue);
    hooks.constant("kStages", config.stages);
    hooks.constant("kCluster", config.cluster);
    hooks.constant("kHasOddTileN", config.has_odd_tile_n);
    hooks.constant("kPersistent", config.is_persistent);
    hooks.constant("kLeadSteps", config.lead_steps);
    hooks.constant("kEpiloguePrefetch", epilogue_prefetch(config));
    hooks.constant("kConvertsB", converts_b_);
    hooks.constant("kPromotes", config.promotes);
    hooks.constant("kSplits", config.splits);
    write_a_scales(hooks);
    if (problem_.has_a_scales()) {
      hooks.constant("kLinesPerScale", lines_per_scale(problem_));
      write_quantization(hooks);
    }
    write_a(hooks, maps, config.tile_m / config.cluster);
    b_.write(hooks, maps);
    // `wgmma` would truncate, which biases every product.
    for (MappedBuffer& mapped : maps) mapped.map.rounds_to_tf32 = problem_.gemm().tf32;
    // The kernel computes C^T, so B is the instruction's a.
    write_wgmma(out, "wgmma",
                {.element = problem_.element,
                 .n = config.consumer_m(),
                 .a_in_registers = converts_b_ || config.splits,
                 .a_is_transposed = b_.is_transposed});
    write_bias(hooks);
    write_epilogue(hooks, {.takes_rounded = is_half(c_dtype_)});
    return hooks.finish(
        "cuda/hopper_gemm.h", "HopperGemm",
        {.blocks = config.blocks,
         .threads = config.threads(),
         .shared_bytes = static_cast<int>(offer.shared_bytes),
         .cluster = static_cast<int>(config.cluster),
         .tile = text("wgmma {}x{}, {}{}{}{}{}{}", config.tile_m, config.tile_n,
                      stages_text(config.stages), config.is_persistent ? ", persistent" : "",
                      config.shares_epilogue ? ", shared epilogue" : "",
                      config.cluster > 1 ? ", cluster of 2" : "", im2col_ ? ", im2col" : "",
                      config.splits ? ", 3xTF32" : ""),
         .maps = std::move(maps)});
  }

 private:
  std::optional<TmaSource> source_of_a() const {
    return TmaSource::of(problem_.job.module, problem_.op->operands[kA],
                         Expr::index(kRow, problem_.m), k_variable(problem_.op, kA),
                         select::kHopperMaxTileM);
  }

  /// With the K that the main loop runs over.
  void write_a(Hooks& hooks, std::vector<MappedBuffer>& maps, int64_t box_rows) const {
    Printer& out = hooks.out;
    const Expr k = Expr::index(loops::kK, im2col_ ? im2col_->padded_k() : problem_.k);
    out.line("static FLY_INLINE Index k_of_b(const Params& p, Index k) {{ return {}; }}",
             im2col_ ? out.index(im2col_->unpadded(k)) : "k");
    if (im2col_) {
      out.line(
          "static FLY_INLINE KRange k_range(const Params& p, Index, Index) {{ return {{0, {}}}; }}",
          out.index(im2col_->padded_k()));
      im2col_->write(out, maps, box_rows);
    } else {
      write_k_range(hooks);
      write_tma_operand(out, maps, "A", source_of_a().value(), kRow,
                        {.lines = box_rows, .line_bytes = 128});
    }
  }

  void write_bias(Hooks& hooks) const {
    Printer& out = hooks.out;
    out.open("static FLY_INLINE f32 bias(const Params& p, Index batch, Index column)");
    hooks.for_each_span("column", [&](const Problem::Span& span) {
      const auto biases = mapped(span.ops, [&](Scalar gemm) -> std::string {
        const Scalar bias =
            is_half(c_dtype_) ? first_rounding(out.pool(), span.part->stores, gemm).bias : nullptr;
        return bias != nullptr ? out.value(bias) : "-0.0F";  // x + -0 is always x.
      });
      out.line("return column % 2 == 0 ? {} : {};", biases.front(), biases.back());
    });
    out.close();
  }

  /// As many runs as keep their inputs within about 24 registers, or 48 in a block of 384 threads.
  int64_t epilogue_prefetch(const HopperConfig& config) const {
    int64_t bytes = 0;
    for (const Problem::Span& span : problem_.spans) {
      int64_t own = 0;
      for (const Scalar load : loops::in_order(problem_.job.module.pool.roots_of(span.part->stores),
                                               [](Scalar scalar) { return scalar->is_heavy(); })) {
        if (load->kind == loops::Kind::Load && load->uses(kRow))
          own += bytes_of(load->dtype) * (load->uses(kColumn) ? 8 / std::ssize(span.ops) : 2);
      }
      bytes = std::max(bytes, own);
    }
    if (config.splits) return bytes <= 32 ? 2 : 1;
    return (bytes <= 16 ? 4 : bytes <= 48 ? 2 : 1) * (config.threads() == 384 ? 2 : 1);
  }

  Problem problem_;
  bool converts_b_ = false;
  std::optional<Im2colSource> im2col_;
  TmaB b_;
  DType c_dtype_;  ///< Of the C tile in shared memory.
};

}  // namespace

Refusal add_hopper_gemm_candidates(const Job& job, std::vector<Candidate>& found) {
  const auto emitter = std::make_shared<HopperGemm>(job);
  const select::Support<HopperConfig> support = emitter->support();
  std::ranges::move(candidates_of(support, emitter), std::back_inserter(found));
  return support.refusal;
}

}  // namespace flyback::codegen::cuda

#include "codegen/cuda/hopper.h"

#include "base/util.h"
#include "symbolic/terms.h"

namespace flyback::codegen::cuda {
namespace {

/// Every tensor map has this rank, so that one instruction serves them all.
constexpr size_t kMapRank = 4;
constexpr uint64_t kPerBatch =
    symbolic::index_bit(loops::kBatch) | symbolic::index_bit(loops::kFirstChecked);
constexpr int64_t kMaxExtent = (int64_t{1} << 31) - 1;

std::string_view ptx_type(DType dtype) {
  return dtype == DType::I8 ? "s8" : dtype == DType::F32 ? "tf32" : traits(dtype).brief;
}

void open_tma_load(Printer& out) {
  out.open(
      "static FLY_INLINE void tma_load(const Params& p, TmaDestination to, Index batch, "
      "Index line, Index element)");
}

/// Writes the statement that loads one box, from the element `inner` of each line on.
void load_box(Printer& out, std::vector<MappedBuffer>& maps, const TmaSource& source, TmaBox box,
              std::string_view destination, std::string_view inner) {
  program::TensorMap& map = maps.emplace_back(source.mapped).map;
  map.box = {static_cast<int>(box.line_bytes / map.element_bytes), static_cast<int>(box.lines), 1,
             1};
  map.swizzle_bytes = static_cast<int>(box.line_bytes);
  out.line(
      "tma_load_4d(p.maps[{}], {}, {}, {});", maps.size() - 1, destination, inner,
      join(mapped(source.coordinates, [&](Expr coordinate) { return out.index(coordinate); })));
}

}  // namespace

std::optional<TmaSource> TmaSource::of(const loops::Module& module, Scalar load, Expr line,
                                       Expr inner, int64_t box_lines) {
  const auto is_per_batch = [](Scalar looked_up) { return (looked_up->indices & ~kPerBatch) == 0; };
  if (load->kind != loops::Kind::Load || load->guard != 1 ||
      !std::ranges::all_of(load->inputs, is_per_batch) || line.is_constant() ||
      inner.is_constant() || is_by_value(module, load->buffer()))
    return std::nullopt;
  // Sorts the address's terms into a constant offset, those that follow the line, and batch axes.
  Expr offset = 0, by_line = 0;
  std::vector<std::pair<Expr, Expr>> axes = {{}};  // Coordinates and their strides.
  for (const symbolic::Term& term : terms_of(load->index - inner)) {
    if (term.product->indices == 0) {
      offset = offset + term.expr();
    } else if (term.product->indices == line->indices) {
      by_line = by_line + term.expr();
    } else if ((term.product->indices & ~kPerBatch) == 0) {
      Expr coordinate = 1, stride = term.weight;
      for (const Expr factor : factors_of(term.product)) {
        Expr& part = factor->indices != 0 ? coordinate : stride;
        part = part * factor;
      }
      auto axis = std::ranges::find(axes, coordinate, &std::pair<Expr, Expr>::first);
      if (axis == axes.end()) axis = axes.insert(axis, {coordinate, 0});
      axis->second = axis->second + stride;
    } else {
      return std::nullopt;
    }
  }
  const Expr pitch = replaced(by_line, line, 1) - replaced(by_line, line, 0);
  const Expr stored_line = pitch == 0 ? 0 : exact_quotient(by_line, pitch).value_or(0);
  if (axes.size() >= kMapRank ||
      (stored_line != line && !Runs(line, box_lines).is_vector(stored_line)))
    return std::nullopt;
  axes[0] = {stored_line, pitch};

  const int bytes = bytes_of(load->dtype);
  axes.resize(kMapRank - 1, {0, kVectorBytes / bytes});
  TmaSource found{.mapped = {.buffer = load->buffer(),
                             .map = {.offset = offset * bytes,
                                     .element_bytes = bytes,
                                     .sizes = {inner->operands[0]}}}};
  for (const auto& [coordinate, stride] : axes) {
    if (coordinate->low < 0 || stride.hint() <= 0 || stride->low < 0 ||
        !divides(kVectorBytes, stride * bytes))
      return std::nullopt;
    found.coordinates.push_back(coordinate);
    found.mapped.map.strides.push_back(stride * bytes);
    // A box can pass the end only where the coordinate is the line itself, so only that needs its
    // exact extent.
    found.mapped.map.sizes.push_back(
        coordinate == line ? line->operands[0] : std::min(coordinate->high, kMaxExtent - 1) + 1);
  }
  return divides(kVectorBytes, offset * bytes) ? std::optional(found) : std::nullopt;
}

void write_tma_operand(Printer& out, std::vector<MappedBuffer>& maps, std::string_view name,
                       const TmaSource& source, int line, TmaBox box) {
  out.open("struct {}", name);
  open_tma_load(out);
  out.name_variable(line, "line");
  load_box(out, maps, source, box, "to", "element");
  out.close();
  out.close(";");
}

std::optional<TmaSource> TmaB::source(const Problem& problem, const Problem::Span& span,
                                      Scalar gemm) const {
  const Scalar value = gemm->operands[kB], load = before_cast ? value->operands[0] : value;
  const Expr n = Expr::index(loops::kColumn, span.part->columns), k = k_variable(gemm, kB);
  if (!is_transposed)
    return TmaSource::of(problem.job.module, load, n, k, lines / std::ssize(span.ops));
  return span.ops.size() == 1 ? TmaSource::of(problem.job.module, load, k, n, lines) : std::nullopt;
}

bool TmaB::fits(const Problem& problem) const {
  return std::ranges::all_of(problem.spans, [&](const Problem::Span& span) {
    return symbolic::divides(lines, span.begin) && std::ranges::all_of(span.ops, [&](Scalar gemm) {
             return source(problem, span, gemm).has_value();
           });
  });
}

void TmaB::write(Hooks& hooks, std::vector<MappedBuffer>& maps) const {
  Printer& out = hooks.out;
  out.open("struct B");
  hooks.constant("kTransposed", is_transposed);
  hooks.constant("kConstant", hooks.problem.b_is_constant());
  open_tma_load(out);
  out.name_variable(loops::kK, "element");
  hooks.for_each_span("line", [&](const Problem::Span& span) {
    const TmaBox box{.lines = lines / std::ssize(span.ops), .line_bytes = line_bytes};
    for (const int i : sequence(span.ops.size())) {
      load_box(out, maps, source(hooks.problem, span, span.ops[i]).value(), box,
               text("to.after({})", i * box.lines * line_bytes), is_transposed ? "own" : "element");
    }
  });
  out.close();
  out.open("static FLY_INLINE int column_of(const Params& p, Index n0, int line)");
  hooks.for_each_span("n0", [&](const Problem::Span& span) {
    out.line("return {};",
             span.ops.size() == 1 ? "line" : text("line % {0} * 2 + line / {0}", lines / 2));
  });
  out.close();
  out.close(";");
}

void write_wgmma(Printer& out, std::string_view name, const Wgmma& wgmma) {
  const bool is_real = is_float(wgmma.element);
  // The asm statement's operands are the accumulators, a, b and `accumulates`.
  const auto accumulators = static_cast<int>(wgmma.n / 2);
  const int b = accumulators + (wgmma.a_in_registers ? 4 : 1);
  const auto operands = [](int first, int end) {
    return join(mapped(sequence(end - first), [&](int i) { return text("%{}", first + i); }), ",");
  };
  // The immediates: the signs of a and b, and for 16-bit types whether each is transposed.
  std::string immediates = is_real ? ", 1, 1" : "";
  if (is_half(wgmma.element) && !wgmma.a_in_registers)
    immediates += text(", {:d}", wgmma.a_is_transposed);
  if (is_half(wgmma.element)) immediates += text(", {:d}", wgmma.b_is_transposed);
  out.open("static FLY_INLINE void {}(Acc (&d)[{}][4], {}, u64 b, int accumulates)", name,
           wgmma.n / 8, wgmma.a_in_registers ? "const u32 (&a)[4]" : "u64 a");
  out.line(R"(asm volatile("{{.reg .pred scale_d; setp.ne.b32 scale_d, %{}, 0; ")", b + 1);
  out.line(
      R"(  "wgmma.mma_async.sync.aligned.m64n{0}k{1}.{2}.{3}.{3} {{{4}}}, {5}, %{6}, scale_d{7};}}")",
      wgmma.n, 32 / bytes_of(wgmma.element), is_real ? "f32" : "s32", ptx_type(wgmma.element),
      operands(0, accumulators),
      wgmma.a_in_registers ? "{" + operands(accumulators, b) + "}" : operands(accumulators, b), b,
      immediates);
  out.line("  : {}", join(mapped(sequence(accumulators), [&](int i) {
             return text(R"("+{}"(d[{}][{}]))", is_real ? 'f' : 'r', i / 4, i % 4);
           })));
  out.line(R"(  : {}, "l"(b), "r"(accumulates));)",
           wgmma.a_in_registers ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))");
  out.close();
}

}  // namespace flyback::codegen::cuda

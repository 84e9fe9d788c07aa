#include "codegen/cuda/hopper.h"

#include "base/util.h"
#include "symbolic/terms.h"

namespace flyback::codegen::cuda {
namespace {

constexpr size_t kAxes = 4;
constexpr int64_t kLargestExtent = (int64_t{1} << 31) - 1;

std::string_view ptx_type(DType dtype) { return dtype == DType::I8 ? "s8" : traits(dtype).brief; }

}  // namespace

std::optional<Strided> Strided::of(const loops::Module& module, Scalar load, Expr outer, Expr inner,
                                   int64_t lines) {
  if (load->kind != loops::Kind::Load || load->guard != 1 || !load->inputs.empty() ||
      outer.is_constant() || inner.is_constant() || is_by_value(module, load->buffer()))
    return std::nullopt;
  Expr offset = 0, along = 0;
  std::vector<std::pair<Expr, Expr>> axes = {{}};  // Coordinates and their strides.
  for (const symbolic::Term& term : terms_of(load->index - inner)) {
    if (term.product->indices == 0) {
      offset = offset + term.expr();
    } else if (term.product->indices == outer->indices) {
      along = along + term.expr();
    } else if (term.product->indices == symbolic::index_bit(loops::kBatch)) {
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
  const Expr pitch = replaced(along, outer, 1) - replaced(along, outer, 0);
  const Expr line = pitch == 0 ? 0 : exact_quotient(along, pitch).value_or(0);
  if (axes.size() >= kAxes || (line != outer && !Runs(outer, lines).is_vector(line)))
    return std::nullopt;
  axes[0] = {line, pitch};

  const int bytes = bytes_of(load->dtype);
  axes.resize(kAxes - 1, {0, kVectorBytes / bytes});
  Strided found{
      {load->buffer(),
       {.offset = offset * bytes, .element_bytes = bytes, .sizes = {inner->operands[0]}}}};
  for (const auto& [coordinate, stride] : axes) {
    if (coordinate->low < 0 || stride.hint() <= 0 || stride->low < 0 ||
        !divides(kVectorBytes, stride * bytes))
      return std::nullopt;
    found.coordinates.push_back(coordinate);
    found.mapped.map.strides.push_back(stride * bytes);
    // Only a plain run of lines ever hangs over its end.
    found.mapped.map.sizes.push_back(coordinate == outer
                                         ? outer->operands[0]
                                         : std::min(coordinate->high, kLargestExtent - 1) + 1);
  }
  return divides(kVectorBytes, offset * bytes) ? std::optional(found) : std::nullopt;
}

void copy_box(Printer& out, std::vector<MappedBuffer>& maps, const Strided& source, int64_t lines,
              int64_t bytes, std::string_view transfer, std::string_view start) {
  program::TensorMap& map = maps.emplace_back(source.mapped).map;
  map.box = {static_cast<int>(bytes / map.element_bytes), static_cast<int>(lines), 1, 1};
  map.swizzle_bytes = static_cast<int>(bytes);
  out.line(
      "copy_box(p.maps[{}], {}, {}, {});", maps.size() - 1, transfer, start,
      join(mapped(source.coordinates, [&](Expr coordinate) { return out.index(coordinate); })));
}

void open_copy(Printer& out) {
  out.open(
      "static FLY_INLINE void copy(const Params& p, Transfer transfer, Index batch, Index outer, "
      "Index start)");
}

std::optional<Strided> WeightBoxes::source(const Heavy& heavy, const Heavy::Span& span,
                                           Scalar product) const {
  const Scalar value = product->operands[1], load = before_cast ? value->operands[0] : value;
  const Expr column = Expr::index(loops::kColumn, span.part->columns),
             depth = depth_variable(product, 1);
  if (!transposed)
    return Strided::of(heavy.job.module, load, column, depth, lines / std::ssize(span.products));
  return span.products.size() == 1 ? Strided::of(heavy.job.module, load, depth, column, lines)
                                   : std::nullopt;
}

bool WeightBoxes::fit(const Heavy& heavy) const {
  return std::ranges::all_of(heavy.spans, [&](const Heavy::Span& span) {
    return symbolic::divides(lines, span.first) &&
           std::ranges::all_of(span.products, [&](Scalar product) {
             return source(heavy, span, product).has_value();
           });
  });
}

void WeightBoxes::describe(const Heavy& heavy, Hooks& hooks,
                           std::vector<MappedBuffer>& maps) const {
  Printer& out = hooks.out;
  out.open("struct Right");
  hooks.constant("kTransposed", transposed);
  hooks.constant("kConstant", heavy.is_constant_from(1));
  open_copy(out);
  out.name_variable(loops::kDepth, "start");
  hooks.for_each_span("outer", [&](const Heavy::Span& span) {
    const int64_t own = lines / std::ssize(span.products);
    for (const int i : sequence(span.products.size())) {
      copy_box(out, maps, source(heavy, span, span.products[i]).value(), own, line_bytes,
               text("transfer.after({})", i * own * line_bytes), transposed ? "own" : "start");
    }
  });
  out.close();
  out.open("static FLY_INLINE int column_of(const Params& p, Index first, int line)");
  hooks.for_each_span("first", [&](const Heavy::Span& span) {
    out.line("return {};",
             span.products.size() == 1 ? "line" : text("line % {0} * 2 + line / {0}", lines / 2));
  });
  out.close();
  out.close(";");
}

void define_product(Printer& out, std::string_view name, const GroupProduct& product) {
  const bool is_real = is_float(product.element);
  const auto count = static_cast<int>(product.columns / 2);
  const int right = count + (product.left_in_registers ? 4 : 1);
  const auto places = [](int first, int end) {
    return join(mapped(sequence(end - first), [&](int i) { return text("%{}", first + i); }), ",");
  };
  std::string flags = is_real ? ", 1, 1" : "";
  if (is_half(product.element) && !product.left_in_registers)
    flags += text(", {:d}", product.left_transposed);
  if (is_half(product.element)) flags += text(", {:d}", product.right_transposed);
  out.open("static FLY_INLINE void {}(Sum (&d)[{}][4], {}, u64 b, int adds)", name,
           product.columns / 8, product.left_in_registers ? "const u32 (&a)[4]" : "u64 a");
  out.line(R"(asm volatile("{{.reg .pred adds; setp.ne.b32 adds, %{}, 0; ")", right + 1);
  out.line(
      R"(  "wgmma.mma_async.sync.aligned.m64n{0}k{1}.{2}.{3}.{3} {{{4}}}, {5}, %{6}, adds{7};}}")",
      product.columns, 32 / bytes_of(product.element), is_real ? "f32" : "s32",
      ptx_type(product.element), places(0, count),
      product.left_in_registers ? "{" + places(count, right) + "}" : places(count, right), right,
      flags);
  out.line("  : {}", join(mapped(sequence(count), [&](int i) {
             return text(R"("+{}"(d[{}][{}]))", is_real ? 'f' : 'r', i / 4, i % 4);
           })));
  out.line(R"(  : {}, "l"(b), "r"(adds));)", product.left_in_registers
                                                 ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))"
                                                 : R"("l"(a))");
  out.close();
}

}  // namespace flyback::codegen::cuda

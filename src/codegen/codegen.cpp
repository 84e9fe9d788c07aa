#include "codegen/codegen.h"

#include <cctype>

#include "base/util.h"
#include "codegen/cpu/cpu.h"
#include "codegen/cuda/cuda.h"

namespace flyback::codegen {
namespace {

constexpr size_t kMostNamedOps = 4;

/// `aten._int_mm.default` gives `int_mm`. Only letters and digits of a model's names get through.
std::string short_name(const Origin& origin) {
  std::string name;
  for (const unsigned char letter : origin.bare_op().substr(0, 14)) {
    if (letter < 128 && std::isalnum(letter) != 0) {
      name += static_cast<char>(letter);
    } else if (!name.empty() && name.back() != '_') {
      name += '_';
    }
  }
  return name.ends_with('_') ? name.substr(0, name.size() - 1) : name;
}

/// The extent of `kKey`.
Expr keys_of(Scalar heavy) {
  return heavy->kind == loops::Kind::Gemm ? heavy->k() / heavy->gemm().b_format.block.k
                                          : heavy->keys();
}

}  // namespace

std::string Job::name() const {
  static constexpr std::array<std::string_view, 7> dull = {
      "to_copy", "to", "clone", "copy", "convert_element_type", "contiguous", ""};
  std::vector<std::string> words;
  for (const OriginRef& origin : kernel.origins) {
    if (!contains(dull, short_name(*origin))) push_unique(words, short_name(*origin));
  }
  if (words.size() > kMostNamedOps) words.erase(words.begin() + kMostNamedOps - 2, words.end() - 2);
  Shape shape = {kernel.batches, kernel.rows, 0};
  for (const schedule::Part& part : kernel.parts) {
    shape[2] =
        shape[2] + part.columns * std::max<int64_t>(std::ssize(heavy_scalars(module, part)), 1);
  }
  if (kernel.kind == schedule::Kind::Contraction) shape.push_back(first_heavy(module, kernel)->k());
  if (shape[0] == 1) shape.erase(shape.begin());
  const auto sizes = mapped(shape, [](Expr size) { return size.is_constant() ? size.str() : "N"; });
  return text("fly_{}_{}", words.empty() ? "copy" : join(words, "_"), join(sizes, "x"));
}

Expr bytes_moved(const loops::Module& module, const schedule::Kernel& kernel) {
  // An access reaches at most one element for each value of the coordinates that it depends on.
  std::map<BufferId, Expr> reached;
  const auto count = [&](const schedule::Part& part) {
    const std::vector<Scalar> heavy = heavy_scalars(module, part),
                              roots = module.pool.roots_of(part.stores),
                              transforms = loops::all_of_kind(roots, loops::Kind::Fourier);
    for (const Scalar load : loops::all_of_kind(roots, loops::Kind::Load)) {
      const auto along = [&](int coordinate, Expr extent) {
        return load->uses(coordinate) ? extent : 1;
      };
      const bool is_grouped =
          kernel.kind == schedule::Kind::Contraction && !heavy.empty() && heavy[0]->groups() != 0;
      Expr elements =
          along(loops::kBatch, is_grouped ? min(heavy[0]->groups(), kernel.rows) : kernel.batches) *
          along(loops::kRow, kernel.rows) * along(loops::kColumn, part.columns);
      if (!heavy.empty())
        elements =
            elements * along(loops::kK, heavy[0]->k()) * along(loops::kKey, keys_of(heavy[0]));
      if (!transforms.empty()) elements = elements * along(loops::kK, transforms[0]->extent());
      reached[load->buffer()] = reached[load->buffer()] + elements;
    }
    for (const Store& store : part.stores)
      reached[store.buffer] = reached[store.buffer] + kernel.batches * kernel.rows * part.columns;
  };
  std::ranges::for_each(kernel.parts, count);
  if (!kernel.prologue.empty()) count({first_heavy(module, kernel)->k(), kernel.prologue});
  Expr total = 0;
  for (const auto& [buffer, elements] : reached) {
    const loops::Buffer& held = module.buffers[buffer];
    if (held.place == loops::Buffer::Place::Nowhere) continue;
    const bool is_partial = elements.hint() < held.elements.hint();
    total = total + (is_partial ? elements : held.elements) * bytes_of(held.dtype);
  }
  return total;
}

Expr flops(const loops::Module& module, const schedule::Kernel& kernel) {
  Expr per_row = 0;
  for (const schedule::Part& part : kernel.parts) {
    for (const Scalar heavy : heavy_scalars(module, part)) {
      per_row = per_row + (heavy->kind == loops::Kind::Gemm
                               ? part.columns * heavy->k()
                               : heavy->keys() * (heavy->k() + part.columns));
    }
  }
  return per_row * kernel.batches * kernel.rows * 2;
}

std::vector<Scalar> quant_params(loops::Pool& pool, Scalar gemm) {
  const graph::GemmOperands<Scalar> in = gemm->gemm_operands();
  const auto given_or = [&](Scalar given, int64_t otherwise) {
    return given != nullptr ? given : pool.constant(otherwise, gemm->gemm().b_format.dtype);
  };
  return {given_or(in.zero_points, 0), given_or(in.scales, 1), given_or(in.offsets, 0)};
}

std::vector<Candidate> candidates(loops::Module& module, const schedule::Kernel& kernel,
                                  const Target& target) {
  const Job job{module, kernel, target};
  if (!target.is_cuda()) return {{0, [job] { return cpu::generate(job); }}};
  std::vector<Candidate> found = cuda::candidates(job);
  std::ranges::stable_sort(found, {}, &Candidate::seconds);
  return found;
}

Generated assemble(const Job& job, const Printer& printer, std::string_view header,
                   const std::string& entry, int tensor_maps) {
  const auto with_starts = [&](Expr formula) {
    for (const auto& start : job.kernel.starts)
      formula =
          substitute(formula, [&](Expr leaf) { return leaf == start.first ? start.second : leaf; });
    return formula;
  };
  const std::vector<Expr> magnitudes = mapped(printer.magnitudes(), with_starts);
  const std::vector<Expr> given = magnitudes.empty() ? magnitudes : job.module.signature.sizes();
  // A call chooses its variant from the arguments alone.
  const auto may_fit = [&](Expr magnitude) {
    return magnitude.hint() <= kLargestNarrowIndex &&
           std::ranges::all_of(sizes_in(magnitude),
                               [&](Expr size) { return contains(given, size); });
  };
  const bool is_wide = !job.target.is_cuda() || !std::ranges::all_of(magnitudes, may_fit);
  const std::string maps = tensor_maps == 0 ? "" : text("  TensorMap maps[{}];\n", tensor_maps);
  const auto source_with = [&](std::string_view index) {
    return text(
        "using Index = {};\n#include \"{}\"\n\nnamespace fly {{\n\nstruct Params "
        "{{\n{}{}}};\n\n{}\n}}  // namespace fly\n\n{}",
        index, header, maps, printer.argument_members(), printer.code(), entry);
  };
  Generated generated{.name = job.name(),
                      .source = source_with(is_wide ? "long long" : "int"),
                      .arguments = printer.arguments()};
  for (Argument& argument : generated.arguments) {
    if (auto* formula = std::get_if<Expr>(&argument)) *formula = with_starts(*formula);
  }
  if (!is_wide && !magnitudes.empty()) {
    generated.magnitudes = magnitudes;
    generated.wide_source = source_with("long long");
  }
  return generated;
}

}  // namespace flyback::codegen

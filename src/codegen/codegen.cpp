#include "codegen/codegen.h"

#include <cctype>

#include "base/util.h"
#include "codegen/cpu/cpu.h"
#include "codegen/cuda/cuda.h"

namespace flyback::codegen {
namespace {

constexpr size_t kMostNamedOps = 4;

/// `aten._int_mm.default` gives `int_mm`. Only letters and digits of a model's names get through.
std::string short_name(std::string_view op) {
  op.remove_prefix(op.find('.') + 1);
  std::string name;
  for (const unsigned char letter : op.substr(0, std::min<size_t>(op.find('.'), 14))) {
    if (letter < 128 && std::isalnum(letter) != 0) {
      name += static_cast<char>(letter);
    } else if (!name.empty() && name.back() != '_') {
      name += '_';
    }
  }
  return name.ends_with('_') ? name.substr(0, name.size() - 1) : name;
}

}  // namespace

std::string Job::name() const {
  static constexpr std::array<std::string_view, 7> dull = {
      "to_copy", "to", "clone", "copy", "convert_element_type", "contiguous", ""};
  std::vector<std::string> words;
  for (const OriginRef& origin : kernel.origins) {
    if (!contains(dull, short_name(origin->op))) push_unique(words, short_name(origin->op));
  }
  if (words.size() > kMostNamedOps) words.erase(words.begin() + kMostNamedOps - 2, words.end() - 2);
  Shape shape = {kernel.batches, kernel.rows, 0};
  for (const schedule::Part& part : kernel.parts) {
    shape[2] =
        shape[2] + part.columns * std::max<int64_t>(std::ssize(heavy_scalars(module, part)), 1);
  }
  if (kernel.kind == schedule::Kind::Contraction)
    shape.push_back(heavy_scalars(module, kernel.parts[0])[0]->index);
  if (shape[0] == 1) shape.erase(shape.begin());
  const auto sizes = mapped(shape, [](Expr size) { return size.is_constant() ? size.str() : "N"; });
  return text("fly_{}_{}", words.empty() ? "copy" : join(words, "_"), join(sizes, "x"));
}

Expr bytes_moved(const loops::Module& module, const schedule::Kernel& kernel) {
  const std::vector<Store> stores = kernel.all_stores();
  std::vector<BufferId> touched = module.buffers_read(stores);
  for (const Store& store : stores) push_unique(touched, store.buffer);
  // A light kernel touches at most one element of a buffer for each position and access.
  const bool is_light = kernel.kind < schedule::Kind::Contraction;
  const Expr positions = kernel.batches * kernel.rows * kernel.parts[0].columns;
  const std::vector<Scalar> loads =
      loops::all_of_kind(module.pool.roots_of(stores), loops::Kind::Load);
  Expr total = 0;
  for (const BufferId buffer : touched) {
    const loops::Buffer& held = module.buffers[buffer];
    if (held.place == loops::Buffer::Place::Nowhere) continue;
    const int64_t reads = std::ranges::count(loads, buffer, &loops::ScalarNode::buffer);
    const Expr accessed = positions * (reads + std::ranges::count(stores, buffer, &Store::buffer));
    const bool is_gathered = std::ranges::any_of(
        loads, [&](Scalar load) { return load->buffer() == buffer && !load->inputs.empty(); });
    const bool is_partial =
        (is_light || reads == 0 || is_gathered) && accessed.hint() < held.elements.hint();
    total = total + (is_partial ? accessed : held.elements) * bytes_of(held.dtype);
  }
  return total;
}

Expr flops(const loops::Module& module, const schedule::Kernel& kernel) {
  Expr per_row = 0;
  for (const schedule::Part& part : kernel.parts) {
    for (const Scalar heavy : heavy_scalars(module, part)) {
      per_row = per_row + (heavy->kind == loops::Kind::Product
                               ? part.columns * heavy->index
                               : heavy->guard * (heavy->index + part.columns));
    }
  }
  return per_row * kernel.batches * kernel.rows * 2;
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
  const std::vector<Expr>& magnitudes = printer.magnitudes();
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
  if (!is_wide && !magnitudes.empty()) {
    generated.magnitudes = magnitudes;
    generated.wide_source = source_with("long long");
  }
  return generated;
}

}  // namespace flyback::codegen

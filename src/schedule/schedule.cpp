#include "schedule/schedule.h"

#include <array>

#include "base/text.h"
#include "base/util.h"
#include "rewrite/passes.h"

namespace flyback::schedule {

std::vector<Store> Kernel::all_stores() const {
  std::vector<Store> stores = prologue;
  for (const Part& part : parts)
    stores.insert(stores.end(), part.stores.begin(), part.stores.end());
  return stores;
}

std::vector<Scalar> heavy_scalars(const loops::Module& module, const Part& part) {
  std::vector<Scalar> found = loops::in_order(module.pool.roots_of(part.stores));
  std::erase_if(found, [](Scalar scalar) { return !scalar->is_heavy(); });
  return found;
}

Expr stored_depth(Scalar product) {
  return product->index / codes_per_element(std::get<graph::Contraction>(product->what).packing);
}

bool is_skinny(const loops::Module& module, const Kernel& kernel) {
  if (kernel.kind != Kind::Contraction || kernel.batches != 1 ||
      kernel.rows->high > rewrite::kSkinnyRows)
    return false;
  const Scalar product = heavy_scalars(module, kernel.parts[0])[0];
  const DType dtype = product->operands[0]->dtype;
  const bool fills_vectors =
      product->index.is_constant() && product->index->value % graph::kCodeRun == 0;
  const auto& how = std::get<graph::Contraction>(product->what);
  if (!fills_vectors || !is_narrow(dtype) || how.is_banded) return false;
  const Scalar weights = product->operands[1];
  const bool is_transposed =
      weights->kind == loops::Kind::Load &&
      !Runs(Expr::index(loops::kDepth, product->index), 2).is_vector(weights->index);
  return how.packing != graph::Packing::None || !is_transposed;
}

bool can_share_kernel(const loops::Module& module, const Kernel& a, const Kernel& b) {
  if (a.kind != Kind::Contraction || b.kind != a.kind || a.condition != b.condition) return false;
  if (a.batches != b.batches || a.rows != b.rows) return false;
  const Scalar x = heavy_scalars(module, a.parts[0])[0], y = heavy_scalars(module, b.parts[0])[0];
  const auto has_plain_rows = [&](const Kernel& kernel, Scalar product) {
    Scalar weights = product->operands[1];
    if (weights->kind == loops::Kind::Apply && weights->op() == Op::Cast)
      weights = weights->operands[0];
    const Runs runs(Expr::index(loops::kDepth, stored_depth(product)),
                    kVectorBytes / bytes_of(weights->dtype));
    const Expr columns = kernel.parts[0].columns;
    return weights->kind == loops::Kind::Load && weights->guard == 1 && weights->inputs.empty() &&
           runs.is_vector(weights->index) && columns.is_constant() && columns->value % 8 == 0;
  };
  if (x->operands[0] != y->operands[0] || x->what != y->what || x->index != y->index) return false;
  // The same steps, but for where they load from.
  const auto alike = [](Scalar p, Scalar q) {
    if (p->kind == loops::Kind::Load)
      return q->kind == p->kind && p->dtype == q->dtype && p->guard == 1 && q->guard == 1;
    return p == q || (p->kind == loops::Kind::Apply && p->what == q->what && p->dtype == q->dtype);
  };
  const auto steps = [](Scalar product) {
    return loops::in_order(std::span(product->operands).subspan(1));
  };
  return has_plain_rows(a, x) && has_plain_rows(b, y) &&
         std::ranges::equal(steps(x), steps(y), alike);
}

bool depend(const loops::Module& module, const Kernel& a, const Kernel& b) {
  const auto writes_into = [&](const Kernel& writer, const Kernel& other) {
    std::vector<BufferId> touched = module.buffers_read(other.all_stores());
    for (const Store& store : other.all_stores()) touched.push_back(store.buffer);
    return std::ranges::any_of(writer.all_stores(),
                               [&](const Store& store) { return contains(touched, store.buffer); });
  };
  return a.kind == Kind::Host || b.kind == Kind::Host || writes_into(a, b) || writes_into(b, a);
}

std::string_view name_of(Kind kind) {
  static constexpr std::array names = {"rows",        "scan",      "scatter", "rank",
                                       "contraction", "attention", "host"};
  return names[static_cast<size_t>(kind)];
}

std::string Schedule::str() const {
  std::string printed;
  for (const Kernel& kernel : kernels) {
    const auto columns = mapped(kernel.parts, [](const Part& part) { return part.columns; });
    printed += text("{} {}{} x {}\n", kernel.kind,
                    kernel.batches == 1 ? "" : text("{} x ", kernel.batches), kernel.rows,
                    join(columns, " | "));
    if (!kernel.prologue.empty()) printed += module.str(kernel.prologue) + " then\n";
    for (const Part& part : kernel.parts)
      printed += kernel.kind == Kind::Host ? "" : module.str(part.stores);
  }
  return printed + text("arena of {} bytes\n", memory.arena_bytes);
}

Schedule schedule(loops::Module module, const Options& options) {
  gather_reads(module);
  elide_copies(module);
  std::vector<Kernel> kernels = fuse(module, options);
  if (options.target.is_cuda()) merge_contractions(module, kernels);
  fuse_prologues(module, kernels, options.target);
  if (options.target.is_cuda()) join_checks(module, kernels);
  if (options.target.chip().has.tma) read_ahead(module, kernels, options.target);
  Memory memory = plan_memory(module, kernels, options.reuse_memory);
  return {std::move(module), std::move(kernels), std::move(memory)};
}

}  // namespace flyback::schedule

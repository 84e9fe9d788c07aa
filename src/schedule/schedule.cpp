#include "schedule/schedule.h"

#include <array>

#include "base/text.h"
#include "base/util.h"

namespace flyback::schedule {

std::vector<Store> Kernel::all_stores() const {
  std::vector<Store> stores = prologue;
  for (const Part& part : parts)
    stores.insert(stores.end(), part.stores.begin(), part.stores.end());
  return stores;
}

void Kernel::inherit(const Kernel& other) {
  for (const OriginRef& origin : other.origins) push_unique(origins, origin);
  boundaries.absorb(other.boundaries);
}

size_t scalar_count(const loops::Module& module, const Part& part) {
  return loops::in_order(module.pool.roots_of(part.stores)).size();
}

std::vector<Scalar> heavy_scalars(const loops::Module& module, const Part& part) {
  std::vector<Scalar> found = loops::in_order(module.pool.roots_of(part.stores));
  std::erase_if(found, [](Scalar scalar) { return !scalar->is_heavy(); });
  return found;
}

Scalar first_heavy(const loops::Module& module, const Kernel& kernel) {
  return heavy_scalars(module, kernel.parts[0]).at(0);
}

Expr stored_k(Scalar gemm) { return gemm->k() / gemm->gemm().b_format.codes_per_element(); }

bool is_skinny(const loops::Module& module, const Kernel& kernel) {
  return kernel.kind == Kind::Contraction &&
         first_heavy(module, kernel)->gemm().family == graph::GemmFamily::Skinny;
}

select::GemmProblem gemm_problem(const loops::Module& module, const Kernel& kernel) {
  const Scalar gemm = first_heavy(module, kernel);
  const graph::GemmOperands<Scalar> in = gemm->gemm_operands();
  select::GemmProblem problem{.how = gemm->gemm(),
                              .a_dtype = in.a->dtype,
                              .batches = kernel.batches,
                              .m = kernel.rows,
                              .k = gemm->k()};
  for (const Part& part : kernel.parts)
    problem.n = problem.n + part.columns * std::ssize(heavy_scalars(module, part));
  problem.has_offsets = in.offsets != nullptr;
  problem.has_a_scales = in.a_scales != nullptr;
  problem.groups = gemm->groups();
  const bool has_few_rows = is_skinny(module, kernel) && kernel.rows->high > select::kSkinnyRows;
  problem.most_m = has_few_rows ? select::kSkinnyRows : kernel.rows->high;
  return problem;
}

Refusal sharing_refusal(const loops::Module& module, const Kernel& a, const Kernel& b) {
  if (a.condition != b.condition) return kOtherBranch;
  constexpr Refusal kOtherA = "the two GEMMs have different inputs";
  if (a.batches != b.batches || a.rows != b.rows) return kOtherA;
  const Scalar x = first_heavy(module, a), y = first_heavy(module, b);
  const graph::GemmOperands<Scalar> of_x = x->gemm_operands(), of_y = y->gemm_operands();
  if (of_x.a != of_y.a || x->sizes != y->sizes || of_x.a_scales != of_y.a_scales ||
      of_x.group_ends != of_y.group_ends)
    return kOtherA;
  if (x->gemm().b_format.codes == graph::OperandFormat::Codes::Table && of_x.table != of_y.table)
    return "the two GEMMs have different tables for their codes";
  const auto has_plain_rows = [&](const Kernel& kernel, Scalar gemm) {
    Scalar weights = gemm->gemm_operands().b;
    if (weights->is(Op::Cast)) weights = weights->operands[0];
    const Runs runs(Expr::index(loops::kK, stored_k(gemm)),
                    kVectorBytes / bytes_of(weights->dtype));
    const Expr columns = kernel.parts[0].columns;
    return weights->kind == loops::Kind::Load && weights->guard == 1 && weights->inputs.empty() &&
           runs.is_vector(weights->index) && columns.is_constant() && columns->value % 8 == 0;
  };
  // The same steps, but for where they load from.
  const auto alike = [](Scalar p, Scalar q) {
    if (p->kind == loops::Kind::Load)
      return q->kind == p->kind && p->dtype == q->dtype && p->guard == 1 && q->guard == 1;
    return p == q || (p->kind == loops::Kind::Apply && p->what == q->what && p->dtype == q->dtype);
  };
  const auto steps = [](Scalar gemm) {
    return loops::in_order(std::span(gemm->operands).subspan(1));
  };
  const bool are_alike = x->what == y->what && has_plain_rows(a, x) && has_plain_rows(b, y) &&
                         std::ranges::equal(steps(x), steps(y), alike);
  return are_alike ? "" : "the two GEMMs read their weights in different ways";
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
  static constexpr std::array names = {"rows",        "scan",      "scatter",  "rank",
                                       "sort",        "search",    "segments", "fft",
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
  for (const auto step : {merge_gemms, fuse_prologues, join_small_kernels, read_ahead, lift_starts})
    step(module, kernels, options.target);
  Memory memory = plan_memory(module, kernels, options.reuse_memory);
  return {std::move(module), std::move(kernels), std::move(memory)};
}

}  // namespace flyback::schedule

// Why two neighbouring kernels are two. Each reason names the rule in `schedule/` that it reads.
#include "base/util.h"
#include "compiler/provenance.h"

namespace flyback::compiler {
namespace {

using loops::BufferId;
using loops::Scalar;
using loops::Store;
using schedule::Kernel;
using schedule::Kind;

bool is_heavy(const Kernel& kernel) {
  return kernel.kind == Kind::Contraction || kernel.kind == Kind::Attention;
}

class Neighbours {
 public:
  Neighbours(const loops::Module& module, const Kernel& before, const Kernel& after)
      : module_(module),
        before_(before),
        after_(after),
        made_(before.all_stores()),
        roots_(module.pool.roots_of(after.all_stores())),
        handed_(handed_to(roots_)) {}

  std::string_view reason(const Target& target) const {
    if (before_.kind == Kind::Host) return "the host reads or checks a value between them";
    if (before_.condition != after_.condition) return "they run on different branches";
    for (const Kind kind : {after_.kind, before_.kind}) {
      if (kind == Kind::Scan) return "a scan always has a kernel of its own";
      if (kind == Kind::Scatter) return "a scatter whose updates may meet has a kernel of its own";
      if (kind == Kind::Rank) return "a selection by rank always has a kernel of its own";
    }
    if (after_.kind == Kind::Rows) return why_not_joined();
    if (handed_.empty()) return why_not_merged(target);
    if (is_heavy(before_))
      return "its operand must be complete, and that one makes it tile by tile";
    if (after_.kind == Kind::Attention) return "attention copies its operands from memory";
    return why_no_prologue(target);
  }

 private:
  /// The loads under `roots` of what the first kernel stores.
  std::vector<Scalar> handed_to(std::span<const Scalar> roots) const {
    std::vector<Scalar> loads = loops::all_of_kind(roots, loops::Kind::Load);
    std::erase_if(loads, [&](Scalar load) { return !makes(load->buffer()); });
    return loads;
  }

  bool makes(BufferId buffer) const {
    return std::ranges::count(made_, buffer, &Store::buffer) > 0;
  }

  bool overwrites() const {
    const std::vector<BufferId> read = module_.buffers_read(made_);
    return std::ranges::any_of(after_.all_stores(), [&](const Store& store) {
      return makes(store.buffer) || contains(read, store.buffer);
    });
  }

  static Expr positions(const Kernel& kernel) {
    return kernel.batches * kernel.rows * kernel.parts[0].columns;
  }

  /// `Group::join`, and the candidates that `fuse` offers it.
  std::string_view why_not_joined() const {
    if (overwrites()) return "it writes memory that that one reads or writes";
    if (handed_.empty()) {
      if (is_heavy(before_)) return "it uses nothing of that product, so it is not its epilogue";
      return positions(before_) == positions(after_)
                 ? "they are independent, and were not worth grouping"
                 : "they are independent, and their sizes differ";
    }
    if (std::ranges::any_of(handed_, [](Scalar load) { return !load->inputs.empty(); }))
      return "it looks up that one's result at indices that depend on data";
    for (const Scalar reduction : loops::all_of_kind(roots_, loops::Kind::Reduce)) {
      if (handed_to({&reduction, 1}).empty()) continue;
      if (is_heavy(before_)) return "it reduces whole rows, which that one makes tile by tile";
      if (after_.rows != before_.rows) return "it reduces across the rows of that one";
    }
    const auto is_scattered = [&](const Store& store) {
      return std::ranges::count(handed_, store.buffer, &loops::ScalarNode::buffer) > 0 &&
             (store.guard != 1 || !module_.pool.checks_in(store.offset).empty());
    };
    if (std::ranges::any_of(made_, is_scattered))
      return "that one writes only part of what it reads";
    const auto is_in_place = [&](Scalar load) {
      return std::ranges::any_of(made_, [&](const Store& store) {
        return store.buffer == load->buffer() && store.offset == load->index;
      });
    };
    if (positions(before_) == positions(after_) && std::ranges::all_of(handed_, is_in_place))
      return "that one is full, or had to run before this one's other inputs were ready";
    return "it reads values that other threads of that one compute";
  }

  /// `merge_contractions`.
  std::string_view why_not_merged(const Target& target) const {
    if (before_.kind != Kind::Contraction || after_.kind != Kind::Contraction)
      return "they are independent, and only products can run side by side";
    if (left_of(before_) != left_of(after_)) return "the two products have different inputs";
    if (!can_share_kernel(module_, before_, after_))
      return "the two products read their weights in different ways";
    if (!target.is_cuda()) return "a CPU gains nothing by running products side by side";
    return overwrites() ? "it writes memory that that one reads or writes"
                        : "that one holds as many products as a kernel may";
  }

  /// `fuse_prologues`.
  std::string_view why_no_prologue(const Target& target) const {
    const Scalar left = left_of(after_);
    if (handed_to({&left, 1}).empty()) return "that one makes its weights or its epilogue's input";
    if (!target.is_cuda()) return "on a CPU, a product takes its input from the cache instead";
    if (!after_.prologue.empty()) return "a product has only one prologue";
    if (after_.batches != 1) return "a batched product has no prologue";
    const Expr depth = heavy_scalars(module_, after_.parts[0])[0]->index;
    if (before_.rows != after_.rows || before_.parts[0].columns != depth ||
        left->kind != loops::Kind::Load || left->guard != 1)
      return "that one does not work in the product's rows, so it cannot be its prologue";
    if (!depth.is_constant() || depth->value % graph::kCodeRun != 0)
      return "a prologue needs a depth that is a fixed multiple of 32";
    if (!is_half(left->dtype) && left->dtype != DType::I8)
      return "a prologue can only make half-precision or int8 operands";
    if (overwrites()) return "it writes memory that that one reads or writes";
    const auto is_elsewhere = [&](Scalar load) {
      return load != left && load->uses(loops::kColumn);
    };
    if (std::ranges::any_of(handed_, is_elsewhere))
      return "its epilogue needs more of that one's result than a prologue keeps";
    return "repeating that one in every block would cost more than a launch";
  }

  Scalar left_of(const Kernel& product) const {
    return heavy_scalars(module_, product.parts[0])[0]->operands[0];
  }

  const loops::Module& module_;
  const Kernel &before_, &after_;
  std::vector<Store> made_;
  std::vector<Scalar> roots_, handed_;
};

}  // namespace

std::string_view boundary_before(const schedule::Schedule& plan, size_t index,
                                 const Target& target) {
  if (index == 0) return "";
  return Neighbours(plan.module, plan.kernels[index - 1], plan.kernels[index]).reason(target);
}

}  // namespace flyback::compiler

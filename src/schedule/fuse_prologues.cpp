#include "base/util.h"
#include "schedule/schedule.h"

namespace flyback::schedule {
namespace {

using loops::kColumn;
using Place = loops::Buffer::Place;

/// The fewest rows that a block of a tiled contraction has.
constexpr int64_t kLeastTileRows = 16;
/// About how many operations one multiprocessor does in the time that a launch of its own takes.
constexpr int64_t kOperationsPerLaunch = 400'000;
/// Short tiles read the weights again for each. This many bytes take about as long as a launch.
constexpr int64_t kBytesPerLaunch = 10 << 20;
constexpr int64_t kMostResidentBytes = 64 << 10;
constexpr size_t kReach = 4;

/// Every block repeats the prologue for its own rows.
bool is_worth_it(const loops::Module& module, const Kernel& rows, const Kernel& product,
                 DType element) {
  int64_t cost = 0, columns = 0;
  for (const Scalar scalar : loops::in_order(module.pool.roots_of(rows.parts[0].stores))) {
    if (scalar->uses(kColumn))
      cost += scalar->kind == loops::Kind::Apply ? traits(scalar->op()).cost : 1;
  }
  for (const Part& part : product.parts)
    columns += part.columns.hint() * std::ssize(heavy_scalars(module, part));
  const bool skinny = is_skinny(module, product);
  const int64_t depth = rows.parts[0].columns->value,
                held = (skinny ? product.rows->high : kLeastTileRows) * depth;
  if (held * bytes_of(element) > kMostResidentBytes) return false;
  // A block that streams weights has them in flight meanwhile. With more than two rows it has no
  // time to spare to catch up afterwards.
  if (skinny) return held * cost < kOperationsPerLaunch * (product.rows->high <= 2 ? 9 : 4) / 8;
  const int64_t reread =
      ceil_div(product.rows.hint(), kLeastTileRows) * columns * depth * bytes_of(element);
  return product.rows.is_constant() && held * cost < kOperationsPerLaunch &&
         reread < kBytesPerLaunch;
}

/// The stores of `rows` with the left operand first, if they can be the prologue of `product`.
std::vector<Store> as_prologue(loops::Module& module, const Kernel& rows, const Kernel& product) {
  if (rows.kind != Kind::Rows || rows.rows != product.rows || rows.condition != product.condition)
    return {};
  const Scalar first = heavy_scalars(module, product.parts[0])[0], left = first->operands[0];
  const Expr depth = first->index;
  if (rows.parts[0].columns != depth || !depth.is_constant() || depth->value % graph::kCodeRun != 0)
    return {};
  if (left->kind != loops::Kind::Load || left->guard != 1 || !is_narrow(left->dtype)) return {};

  std::vector<Store> stores = rows.parts[0].stores;
  const Expr offset =
      replaced(left->index, Expr::index(loops::kDepth, depth), Expr::index(kColumn, depth));
  const auto operand = std::ranges::find(stores, left->buffer(), &Store::buffer);
  if (operand == stores.end() || operand->offset != offset || operand->guard != 1) return {};
  std::iter_swap(stores.begin(), operand);

  // Blocks run at different times, so none may write what another's prologue reads.
  const std::vector<BufferId> read = module.buffers_read(stores);
  std::vector<Store> all = product.all_stores();
  const std::vector<Scalar> loads =
      loops::all_of_kind(module.pool.roots_of(all), loops::Kind::Load);
  const auto written_twice = [&](const Store& s) {
    return std::ranges::count(stores, s.buffer, &Store::buffer) > 0;
  };
  if (std::ranges::any_of(all, written_twice)) return {};
  all.insert(all.end(), stores.begin(), stores.end());
  if (std::ranges::any_of(all, [&](const Store& store) { return contains(read, store.buffer); }))
    return {};

  // The epilogue may use values of its own row, but nothing else.
  std::vector<Scalar> in_operands;
  for (const Part& part : product.parts) {
    for (const Scalar heavy : heavy_scalars(module, part)) {
      for (const Scalar load :
           loops::all_of_kind(std::span(heavy->operands).subspan(1), loops::Kind::Load))
        in_operands.push_back(load);
    }
  }
  for (const Scalar load : loads) {
    const auto store = std::ranges::find(stores, load->buffer(), &Store::buffer);
    if (store == stores.end() || (load == left && !contains(in_operands, load))) continue;
    const bool is_own_row = store->offset == load->index && !load->uses(kColumn) &&
                            load->guard == 1 && store->guard == 1;
    if (!is_own_row || store->value->uses(kColumn) || !load->inputs.empty() ||
        contains(in_operands, load))
      return {};
  }
  return is_worth_it(module, rows, product, left->dtype) ? stores : std::vector<Store>();
}

}  // namespace

void fuse_prologues(loops::Module& module, std::vector<Kernel>& kernels, const Target& target) {
  if (!target.is_cuda()) return;  // A CPU's launch is cheap, and its cache holds the operand.
  std::vector<int> readers(module.buffers.size());
  for (const Kernel& kernel : kernels) {
    for (const BufferId buffer : module.buffers_read(kernel.all_stores())) ++readers[buffer];
  }
  std::vector<Kernel> fused;
  for (Kernel& kernel : kernels) {
    const bool is_product = kernel.kind == Kind::Contraction && kernel.batches == 1;
    for (size_t back = 1; is_product && back <= std::min(kReach, fused.size()); ++back) {
      const auto rows = fused.end() - static_cast<ptrdiff_t>(back);
      const std::vector<Store> prologue = as_prologue(module, *rows, kernel);
      if (prologue.empty()) continue;
      if (std::any_of(rows + 1, fused.end(),
                      [&](const Kernel& between) { return depend(module, *rows, between); }))
        break;
      const std::vector<BufferId> read = module.buffers_read(kernel.all_stores());
      for (const Store& store : prologue) {
        Place& place = module.buffers[store.buffer].place;
        if (place == Place::Temporary && readers[store.buffer] == 1 && contains(read, store.buffer))
          place = Place::Nowhere;
      }
      kernel.prologue = prologue;
      kernel.origins.insert(kernel.origins.begin(), rows->origins.begin(), rows->origins.end());
      fused.erase(rows);
      break;
    }
    fused.push_back(std::move(kernel));
  }
  kernels = std::move(fused);
}

}  // namespace flyback::schedule

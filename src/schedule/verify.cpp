#include "schedule/verify.h"

#include <unordered_set>

#include "base/util.h"
#include "loops/verify.h"

namespace flyback::schedule {
namespace {

using symbolic::index_bit;

/// Whether a kernel of this kind computes such a scalar.
bool computes(Kind kind, loops::Kind scalar) {
  switch (scalar) {
    case loops::Kind::Reduce: return kind == Kind::Rows;
    case loops::Kind::Scan: return kind == Kind::Scan;
    case loops::Kind::Rank: return kind == Kind::Rank;
    case loops::Kind::Order: return kind == Kind::Order;
    case loops::Kind::Search: return kind == Kind::Search;
    case loops::Kind::Segment: return kind == Kind::Segments;
    case loops::Kind::Fourier: return kind == Kind::Fourier;
    case loops::Kind::Gemm: return kind == Kind::Contraction;
    case loops::Kind::Score:
    case loops::Kind::LogSumExp:
    case loops::Kind::Attention: return kind == Kind::Attention;
    default: return true;
  }
}

void verify_shape(const loops::Module& module, const Kernel& kernel) {
  const auto require = [&](bool holds, std::string_view problem) {
    if (!holds) ensure(false, "{}, in\n{}", problem, module.str(kernel.all_stores()));
  };
  const auto require_computed = [&](const std::vector<Store>& stores, Kind kind) {
    for (const Scalar scalar : loops::in_order(module.pool.roots_of(stores)))
      require(computes(kind, scalar->kind), "a kernel has a scalar that it cannot compute");
  };
  const bool is_gemm = kernel.kind == Kind::Contraction;
  require(is_gemm || (kernel.parts.size() == 1 && kernel.prologue.empty()),
          "only a GEMM has several parts or a prologue");
  require_computed(kernel.prologue, Kind::Rows);
  for (const Part& part : kernel.parts) {
    require_computed(part.stores, kernel.kind);
    if (!is_gemm && kernel.kind != Kind::Attention) continue;
    const std::vector<Scalar> heavy = heavy_scalars(module, part);
    require(heavy.size() == 1 || (is_gemm && heavy.size() == 2),
            "a part has too many or too few GEMMs");
    const Scalar first = first_heavy(module, kernel);
    for (const Scalar each : heavy) {
      require(each->operands[0] == first->operands[0] && each->what == first->what,
              "GEMMs that differ in A or in their descriptors share a kernel");
    }
  }
}

/// A temporary must still hold its place in the arena when it is next used.
class ArenaVerifier {
 public:
  explicit ArenaVerifier(const Schedule& schedule) : schedule_(schedule) {}

  void check(const std::vector<Store>& stores) {
    std::vector<BufferId> touched = schedule_.module.buffers_read(stores);
    for (const Store& store : stores) touched.push_back(store.buffer);
    for (BufferId& buffer : touched)
      buffer = buffer < 0 ? buffer : schedule_.module.owner_of(buffer);
    std::erase_if(touched, [&](BufferId buffer) {
      return !schedule_.memory.offsets.contains(buffer) ||
             schedule_.module.buffers[buffer].elements == 0;
    });
    for (const BufferId buffer : touched) {
      if (seen_.insert(buffer).second) holders_[schedule_.memory.offsets.at(buffer)] = buffer;
    }
    for (const BufferId buffer : touched) {
      if (const BufferId holder = holders_[schedule_.memory.offsets.at(buffer)]; holder != buffer)
        ensure(false, "t{} is used after t{} has taken its place", buffer, holder);
    }
  }

 private:
  const Schedule& schedule_;
  std::unordered_set<BufferId> seen_;
  std::unordered_map<Expr, BufferId> holders_;  ///< By offset.
};

}  // namespace

void verify(const Schedule& schedule) {
  std::vector<Store> all;
  for (const Kernel& kernel : schedule.kernels)
    std::ranges::copy(kernel.all_stores(), back_inserter(all));
  loops::StoreVerifier stores(schedule.module, all);
  ArenaVerifier arena(schedule);
  for (const Kernel& kernel : schedule.kernels) {
    verify_shape(schedule.module, kernel);
    stores.check(kernel.all_stores(),
                 index_bit(loops::kBatch) | index_bit(loops::kRow) | index_bit(loops::kColumn));
    arena.check(kernel.all_stores());
  }
}

}  // namespace flyback::schedule

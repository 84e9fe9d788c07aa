#include "loops/verify.h"

#include "base/error.h"
#include "base/util.h"

namespace flyback::loops {

using symbolic::index_bit;

StoreVerifier::StoreVerifier(const Module& module, std::span<const Store> all)
    : module_(module), awaits_its_write_(module.buffers.size()) {
  for (const Store& store : all) {
    if (store.buffer >= 0 && module.buffers.at(store.buffer).place != Buffer::Place::Parameter)
      awaits_its_write_[store.buffer] = true;
  }
}

void StoreVerifier::check(std::span<const Store> stores, uint64_t variables) {
  const auto require = [&](bool holds, std::string_view problem) {
    if (!holds) ensure(false, "{}, in\n{}", problem, module_.str(stores));
  };
  const uint64_t unbound = ~(variables | index_bit(kFirstChecked) | index_bit(Runs::kLane));
  for (const Store& store : stores) {
    if (store.buffer < 0) continue;
    require(store.value->dtype == module_.buffers[store.buffer].dtype,
            "a store has the wrong dtype");
    require(!module_.is_read_only(store.buffer), "a read-only parameter is written");
    require(((store.offset->indices | store.guard->indices) & unbound) == 0,
            "an address uses a variable of no loop");
    awaits_its_write_[store.buffer] = false;  // A scatter may read what it writes.
  }
  const std::vector<Scalar> roots = module_.pool.roots_of(stores);
  for (const Scalar root : roots)
    require((root->indices & unbound) == 0, "a value uses a variable of no loop");
  for (const Scalar load : all_of_kind(roots, Kind::Load)) {
    require(load->dtype == module_.buffers.at(load->buffer()).dtype, "a load has the wrong dtype");
    require(!awaits_its_write_[load->buffer()], "a buffer is read before it is written");
  }
}

void verify(const Module& module) {
  StoreVerifier verifier(module, mapped(module.nests, [](const Nest& nest) { return nest.store; }));
  for (const Nest& nest : module.nests) {
    const Scalar value = nest.store.value;
    const bool has_columns = nest.columns != 1 || value->is_heavy() || value->kind == Kind::Scan ||
                             value->kind == Kind::Order || value->kind == Kind::Fourier;
    verifier.check({&nest.store, 1}, (index_bit(std::ssize(nest.shape)) - 1) |
                                         (has_columns ? index_bit(kColumn) : 0));
    // Only fusion nests what a kernel's template computes.
    const auto is_inner = [](Scalar scalar) {
      return scalar->kind >= Kind::Reduce && scalar->kind != Kind::Score;
    };
    if (std::ranges::any_of(in_order(value->inputs), is_inner))
      ensure(false, "a nest holds more than one loop, in\n{}", module.str({&nest.store, 1}));
  }
}

}  // namespace flyback::loops

#include "base/util.h"
#include "loops/loop_spans.h"
#include "schedule/schedule.h"

namespace flyback::schedule {
namespace {

using loops::Nest;

bool is_read(const Nest& nest) { return std::holds_alternative<graph::Read>(nest.host); }

std::vector<Expr> formulas_of(const loops::Module& module, const Nest& nest) {
  std::vector<Expr> formulas = nest.shape;
  formulas.insert(formulas.end(),
                  {nest.columns, nest.condition, nest.store.offset, nest.store.guard});
  if (const auto* require = std::get_if<graph::Require>(&nest.host))
    formulas.push_back(require->condition);
  if (nest.store.buffer >= 0) formulas.push_back(module.buffers[nest.store.buffer].elements);
  for (const Scalar scalar : loops::in_order(module.pool.roots_of({&nest.store, 1}))) {
    formulas.insert(formulas.end(), {scalar->index, scalar->guard});
    formulas.insert(formulas.end(), scalar->sizes.begin(), scalar->sizes.end());
  }
  return formulas;
}

/// For each nest, how many waits must come before it.
std::vector<int> count_waits(const loops::Module& module) {
  std::vector<int> of_buffer(module.buffers.size());
  std::unordered_map<Expr, int> of_size;
  return mapped(module.nests, [&](const Nest& nest) {
    int waits = nest.store.buffer >= 0 ? of_buffer[nest.store.buffer] : 0;
    for (const BufferId buffer : module.buffers_read({&nest.store, 1}))
      waits = std::max(waits, of_buffer[buffer]);
    for (const Expr formula : formulas_of(module, nest)) {
      for (const Expr size : sizes_in(formula)) waits = std::max(waits, of_size[size]);
    }
    if (nest.store.buffer >= 0) of_buffer[nest.store.buffer] = waits;
    if (is_read(nest)) of_size[std::get<graph::Read>(nest.host).size] = waits + 1;
    return waits;
  });
}

/// A call with sizes that are refused then changes nothing, and no check interrupts the launches.
void check_arguments_first(loops::Module& module) {
  const std::vector<Expr> given = module.signature.sizes();
  const auto is_given = [&](Expr size) { return contains(given, size); };
  std::ranges::stable_partition(module.nests, [&](const Nest& nest) {
    const auto* require = std::get_if<graph::Require>(&nest.host);
    return require != nullptr && std::ranges::all_of(sizes_in(require->condition), is_given) &&
           std::ranges::all_of(sizes_in(nest.condition), is_given);
  });
}

}  // namespace

void gather_reads(loops::Module& module) {
  check_arguments_first(module);
  if (std::ranges::count_if(module.nests, is_read) < 2 || !loops::LoopSpans(module.nests).empty())
    return;
  const std::vector<int> waits = count_waits(module);
  // Before each wait come the host's checks, then the work that it needs. All else comes last.
  std::vector<std::pair<int, int>> turns(waits.size(), {std::numeric_limits<int>::max(), 0});
  std::vector<bool> is_needed(module.buffers.size());
  bool precedes_a_read = false;
  for (size_t i = turns.size(); i-- > 0;) {
    const Nest& nest = module.nests[i];
    const BufferId written = nest.store.buffer;
    precedes_a_read = precedes_a_read || is_read(nest);
    const bool only_checks =
        written < 0 || module.buffers[written].place == loops::Buffer::Place::Nowhere;
    if (only_checks ? !precedes_a_read : !is_needed[written]) continue;
    turns[i] = {waits[i], is_read(nest) ? 2 : written < 0 ? 0 : 1};
    for (const BufferId buffer : module.buffers_read({&nest.store, 1})) {
      // Parameters are written only after all else.
      is_needed[buffer] = module.buffers[buffer].place == loops::Buffer::Place::Temporary;
    }
  }
  for (size_t i = 1; i < turns.size(); ++i) {  // A log-sum-exp stays with its attention.
    if (module.nests[i].store.value->kind == loops::Kind::LogSumExp) turns[i] = turns[i - 1];
  }
  std::vector<int> order = sequence(turns.size());
  std::ranges::stable_sort(order, {}, [&](int nest) { return turns[nest]; });
  module.nests = mapped(order, [&](int nest) { return module.nests[nest]; });
}

}  // namespace flyback::schedule

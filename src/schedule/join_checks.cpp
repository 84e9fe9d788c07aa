#include "base/util.h"
#include "schedule/schedule.h"

namespace flyback::schedule {

void join_checks(loops::Module& module, std::vector<Kernel>& kernels, const Target& target) {
  if (!target.is_cuda()) return;
  const auto only_checks = [&](const Kernel& kernel) {
    return kernel.kind == Kind::Rows && kernel.rows == 1 && kernel.parts[0].columns == 1 &&
           std::ranges::all_of(kernel.parts[0].stores, [&](const Store& store) {
             return module.buffers[store.buffer].place == loops::Buffer::Place::Nowhere;
           });
  };
  std::vector<Kernel> joined;
  for (Kernel& kernel : kernels) {
    if (!joined.empty() && only_checks(joined.back()) && kernel.kind == Kind::Rows &&
        kernel.rows->low > 0 && kernel.condition == joined.back().condition &&
        !depend(module, joined.back(), kernel)) {
      std::ranges::copy(joined.back().parts[0].stores, std::back_inserter(kernel.parts[0].stores));
      kernel.inherit(joined.back());
      joined.pop_back();
    }
    joined.push_back(std::move(kernel));
  }
  kernels = std::move(joined);
}

}  // namespace flyback::schedule

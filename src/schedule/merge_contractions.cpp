#include "base/util.h"
#include "schedule/schedule.h"

namespace flyback::schedule {
namespace {

constexpr size_t kMostParts = 8;
/// How many kernels may lie between two that merge. Several layers often project one context.
constexpr size_t kReach = 48;

}  // namespace

void merge_contractions(const loops::Module& module, std::vector<Kernel>& kernels) {
  // The first of the two moves down to the second, past what does not depend on it, or the second
  // up.
  std::vector<Kernel> merged;
  for (Kernel& kernel : kernels) {
    const auto depends_on = [&](const Kernel& a) {
      return [&](const Kernel& b) { return depend(module, a, b); };
    };
    auto place = merged.end();
    for (size_t back = 1; back <= std::min(kReach, merged.size()); ++back) {
      const auto earlier = merged.end() - static_cast<ptrdiff_t>(back);
      if (!can_share_kernel(module, *earlier, kernel) || earlier->parts.size() == kMostParts)
        continue;
      if (depend(module, *earlier, kernel)) break;
      if (std::none_of(earlier + 1, merged.end(), depends_on(kernel))) {
        place = earlier;
      } else if (std::none_of(earlier + 1, merged.end(), depends_on(*earlier))) {
        place = std::rotate(earlier, earlier + 1, merged.end());
      }
      break;
    }
    if (place == merged.end()) {
      merged.push_back(std::move(kernel));
      continue;
    }
    place->parts.push_back(kernel.parts[0]);
    for (const OriginRef& origin : kernel.origins) push_unique(place->origins, origin);
  }
  kernels = std::move(merged);
}

}  // namespace flyback::schedule

#include "base/util.h"
#include "schedule/schedule.h"

namespace flyback::schedule {
namespace {

constexpr size_t kMostParts = 8;
/// How many kernels may lie between two that merge. Several layers often project one context.
constexpr size_t kMergeReach = 48;

}  // namespace

void merge_gemms(loops::Module& module, std::vector<Kernel>& kernels, const Target& target) {
  std::vector<Kernel> merged;
  const auto depends_on = [&](const Kernel& a) {
    return [&](const Kernel& b) { return depend(module, a, b); };
  };
  const auto refusal = [&](const Kernel& earlier, const Kernel& later) -> Refusal {
    if (!target.is_cuda()) return "a CPU gains nothing by running GEMMs side by side";
    if (earlier.parts.size() == kMostParts) return "that one holds as many GEMMs as a kernel may";
    return sharing_refusal(module, earlier, later);
  };
  // The second of the two moves up to the first, past what it does not depend on, or the first
  // down.
  const auto partner_of = [&](Kernel& kernel) {
    for (size_t back = 1; back <= std::min(kMergeReach, merged.size()); ++back) {
      const auto earlier = merged.end() - static_cast<ptrdiff_t>(back);
      if (earlier->kind != Kind::Contraction) continue;
      if (const Refusal why = refusal(*earlier, kernel); !why.empty()) {
        if (kernel.boundaries.against(earlier->boundaries).empty())
          kernel.boundaries.note(earlier->boundaries, why);
        continue;
      }
      if (depend(module, *earlier, kernel)) break;
      if (std::none_of(earlier + 1, merged.end(), depends_on(kernel))) return earlier;
      if (std::none_of(earlier + 1, merged.end(), depends_on(*earlier)))
        return std::rotate(earlier, earlier + 1, merged.end());
      break;
    }
    return merged.end();
  };
  for (Kernel& kernel : kernels) {
    const auto partner = kernel.kind == Kind::Contraction ? partner_of(kernel) : merged.end();
    if (partner == merged.end()) {
      merged.push_back(std::move(kernel));
    } else {
      partner->parts.push_back(kernel.parts[0]);
      partner->inherit(kernel);
    }
  }
  kernels = std::move(merged);
}

}  // namespace flyback::schedule

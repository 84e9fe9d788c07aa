#include "loops/inlining.h"

#include <map>

#include "base/util.h"

namespace flyback::loops {
namespace {

constexpr int kMostInlinedCost = 256;
constexpr size_t kMostLocatingSteps = 8;
/// The arithmetic that takes as long as a byte's way to memory and back.
constexpr int64_t kGpuStepsPerByte = 16, kCpuStepsPerByte = 2;
/// A smaller value stays in a cache, and storing it lets its readers share a kernel.
constexpr double kLeastExpandedBytes = 16 << 20;

struct Inlining {
  const Module& module;
  const Lowered& value;
  const graph::Type& type;
  const Demand& demand;
  bool on_gpu;

  std::vector<Scalar> loads() const { return all_of_kind({&value.body, 1}, Kind::Load); }
  int64_t elements() const { return element_count(type.shape).hint(); }
  bool is_small(Scalar load) const { return module.elements_under(load) * 16 <= elements(); }

  /// Whether views repeat its elements. A few copies side by side share their loads, so they count
  /// only if their steps take longer than writing and reading the element would.
  bool is_repeated() const {
    const int64_t steps = (demand.copies - 1) * (value.cost + value.loads);
    return demand.repeated ||
           steps > (on_gpu ? kGpuStepsPerByte : kCpuStepsPerByte) * bytes_of(type.dtype);
  }

  bool repeats_too_much() const {
    if (value.cost > kMostInlinedCost) return true;
    if ((value.loads == 0 && value.cost <= 24) || demand.is_mostly_skipped) return false;
    if (demand.readers > 1 && (value.loads > 1 || value.cost > kMostRepeatedCost)) return true;
    return is_repeated() && (value.loads > 2 || value.cost > 8);
  }

  /// One step on far smaller tensors. Stored, it would also force its layout on what follows.
  bool is_outer_product() const {
    return value.cost <= 1 && value.loads == 2 &&
           std::ranges::all_of(loads(), [&](Scalar load) { return is_small(load); });
  }

  /// It comes from tensors with a small part of its bytes, so each reader loads less by computing
  /// it. That takes a few steps for each byte, or the readers take different slices.
  bool only_expands() const {
    std::map<BufferId, double> bytes;
    for (const Scalar load : loads())
      bytes[load->buffer()] =
          static_cast<double>(module.elements_under(load)) * bytes_of(load->dtype);
    double loaded = 0;
    for (const auto& [_, own] : bytes) loaded += own;
    const double stored = static_cast<double>(elements()) * bytes_of(type.dtype);
    const int most_cost = demand.coverage < 1.25
                              ? kMostInlinedCost
                              : kMostRepeatedCost * std::max(bytes_of(type.dtype) / 2, 1);
    return value.cost <= most_cost && !is_repeated() && 4 * loaded <= stored &&
           stored >= kLeastExpandedBytes;
  }

  /// Whether it is a cast from half precision, and a few steps with far smaller tensors, as `x -
  /// mean` is. A reader that is not fused with it then does better to read the narrow value.
  bool only_widens() const {
    std::vector<Scalar> large = loads();
    std::erase_if(large, [&](Scalar load) { return is_small(load); });
    return value.cost <= kMostRepeatedCost && !is_repeated() && large.size() == 1 &&
           is_half(large[0]->dtype) && type.dtype == DType::F32;
  }

  /// An index, or a test of one, that a few steps make of one coordinate. A sampler's taps have
  /// many of them, which together are several times the coordinate's size. Only a GPU's kernels
  /// share those steps among channels.
  bool only_locates() const {
    if (!on_gpu || (type.dtype != DType::I64 && type.dtype != DType::Bool)) return false;
    const std::vector<Scalar> all = loads();
    return all.size() == 1 && all[0]->dtype == DType::F32 &&
           all_of_kind({&value.body, 1}, Kind::Apply).size() <= kMostLocatingSteps;
  }
};

}  // namespace

bool is_worth_storing(const Module& module, const Lowered& value, const graph::Type& type,
                      const Demand& demand, bool on_gpu) {
  const Inlining inlined{module, value, type, demand, on_gpu};
  return inlined.repeats_too_much() && !inlined.is_outer_product() && !inlined.only_expands() &&
         !inlined.only_widens() && !inlined.only_locates();
}

}  // namespace flyback::loops

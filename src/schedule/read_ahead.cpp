#include "base/util.h"
#include "schedule/schedule.h"

namespace flyback::schedule {
namespace {

/// A product of few rows has about this much in flight on each multiprocessor before it starts.
constexpr int64_t kRingBytes = 128 << 10;
/// Unless the next product is this many times as large, its own rings hold what would be fetched.
constexpr int64_t kLeastGrowth = 5;

struct Weights {
  std::vector<BufferId> buffers;
  int64_t bytes = 0;
};

/// None unless it is a product of few rows that streams whole parameters.
Weights weights_of(const loops::Module& module, const Kernel& kernel) {
  if (!is_skinny(module, kernel)) return {};
  std::vector<BufferId> buffers;
  Expr read = 0, held = 0;
  for (const Part& part : kernel.parts) {
    for (const Scalar product : heavy_scalars(module, part)) {
      const Scalar load = product->operands[1];
      if (load->kind != loops::Kind::Load) return {};
      const loops::Buffer& buffer = module.buffers[load->buffer()];
      if (buffer.place != loops::Buffer::Place::Parameter) return {};
      read = read + part.columns * stored_depth(product) * bytes_of(buffer.dtype);
      if (contains(buffers, load->buffer())) continue;
      buffers.push_back(load->buffer());
      held = held + buffer.elements * bytes_of(buffer.dtype);
    }
  }
  return read.is_constant() && read == held ? Weights{buffers, read->value} : Weights();
}

}  // namespace

void read_ahead(const loops::Module& module, std::vector<Kernel>& kernels, const Target& target) {
  Kernel* before = nullptr;
  int64_t bytes_before = 0;
  for (Kernel& kernel : kernels) {
    if (kernel.kind == Kind::Rows) continue;
    const auto [buffers, bytes] = weights_of(module, kernel);
    if (bytes_before > 0 && bytes_before <= kRingBytes * target.processors &&
        bytes >= kLeastGrowth * bytes_before)
      before->reads_ahead = {buffers, bytes / (bytes_before + bytes_before / 4)};
    before = &kernel, bytes_before = bytes;
  }
}

}  // namespace flyback::schedule

#include "base/util.h"
#include "schedule/schedule.h"

namespace flyback::schedule {
namespace {

/// Unless the next GEMM is this many times as large, its own pipeline holds what would be fetched.
constexpr int64_t kLeastGrowth = 5;

struct Weights {
  std::vector<BufferId> buffers;
  int64_t bytes = 0;
};

/// None unless it is a skinny GEMM that streams whole parameters.
Weights weights_of(const loops::Module& module, const Kernel& kernel) {
  if (!is_skinny(module, kernel)) return {};
  std::vector<BufferId> buffers;
  Expr read = 0, held = 0;
  for (const Part& part : kernel.parts) {
    for (const Scalar gemm : heavy_scalars(module, part)) {
      const Scalar load = gemm->gemm_operands().b;
      if (load->kind != loops::Kind::Load) return {};
      const loops::Buffer& buffer = module.buffers[load->buffer()];
      if (buffer.place != loops::Buffer::Place::Parameter) return {};
      read = read + part.columns * stored_k(gemm) * bytes_of(buffer.dtype);
      if (contains(buffers, load->buffer())) continue;
      buffers.push_back(load->buffer());
      held = held + buffer.elements * bytes_of(buffer.dtype);
    }
  }
  return read.is_constant() && read == held ? Weights{buffers, read->value} : Weights();
}

}  // namespace

void read_ahead(loops::Module& module, std::vector<Kernel>& kernels, const Target& target) {
  if (!target.chip().has.tma) return;
  Kernel* before = nullptr;
  int64_t bytes_before = 0;
  for (Kernel& kernel : kernels) {
    if (kernel.kind == Kind::Rows) continue;
    const auto [buffers, bytes] = weights_of(module, kernel);
    if (bytes_before > 0 && bytes_before <= select::kSkinnyBytesInFlight * target.processors &&
        bytes >= kLeastGrowth * bytes_before)
      before->reads_ahead = {buffers, bytes / (bytes_before + bytes_before / 4)};
    before = &kernel, bytes_before = bytes;
  }
}

}  // namespace flyback::schedule

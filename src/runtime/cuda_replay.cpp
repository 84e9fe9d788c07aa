#include "runtime/cuda_replay.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "runtime/cuda_capture.h"

namespace flyback::runtime::cuda {
namespace {

/// Fewer launches than this cost the host less than a graph whose arguments change.
constexpr size_t kFewestInGraph = 4;

Dimensions grid_of(const Dispatch& dispatch) {
  if (dispatch.blocks > std::numeric_limits<int32_t>::max())
    fail("a tensor is too large for one kernel");
  return {static_cast<unsigned>(dispatch.blocks)};
}

class CudaReplay : public Replay {
 public:
  CudaReplay(Handle context, const LaunchOptions& options) : context_(context), options_(options) {}
  CudaReplay(const CudaReplay&) = delete;
  CudaReplay& operator=(const CudaReplay&) = delete;

  ~CudaReplay() override {
    const Current current(context_);
    if (instance_ != nullptr) driver().instance_destroy(instance_);
    if (graph_ != nullptr) driver().graph_destroy(graph_);
  }

  void run(std::span<const Dispatch> dispatches, Stream stream) override {
    const Current current(context_);
    const bool has_empty =
        std::ranges::any_of(dispatches, [](const Dispatch& one) { return one.blocks <= 0; });
    if (!options_.graphs || dispatches.size() < kFewestInGraph || has_empty ||
        is_capturing(stream)) {
      return launch_each(dispatches, stream);
    }
    if (instance_ == nullptr) build(dispatches);
    // An update reaches only later launches of the graph, so calls that are queued keep their own.
    for (size_t i = 0; i < dispatches.size(); ++i) {
      if (dispatches[i] == held_[i]) continue;
      void* arguments = nullptr;
      const KernelNode node = describe(dispatches[i], arguments);
      check(driver().instance_set_kernel(instance_, nodes_[i], &node), "update a CUDA graph");
      held_[i] = dispatches[i];
    }
    check(driver().instance_launch(instance_, stream), "launch a CUDA graph");
  }

 private:
  static KernelNode describe(const Dispatch& dispatch, void*& arguments) {
    arguments = const_cast<uint64_t*>(dispatch.arguments.data());
    return {dispatch.kernel,
            grid_of(dispatch),
            {static_cast<unsigned>(dispatch.threads)},
            static_cast<unsigned>(dispatch.scratch_bytes),
            &arguments};
  }

  void launch_each(std::span<const Dispatch> dispatches, Stream stream) const {
    LaunchAttribute overlap{kProgrammaticSerialization, {1}};
    bool is_first = true;  // The first kernel waits for all that the caller has queued.
    for (const Dispatch& dispatch : dispatches) {
      if (dispatch.blocks <= 0) continue;
      void* arguments = nullptr;
      const KernelNode node = describe(dispatch, arguments);
      const LaunchConfig config{node.grid, node.block, node.shared_bytes,
                                stream,    &overlap,   options_.overlap && !is_first ? 1U : 0U};
      check(driver().launch(&config, node.function, node.parameters, nullptr), "launch a kernel");
      is_first = false;
    }
  }

  void build(std::span<const Dispatch> dispatches) {
    if (graph_ != nullptr) driver().graph_destroy(graph_);  // From an attempt that failed.
    check(driver().graph_create(&graph_, 0), "make a CUDA graph");
    nodes_.assign(dispatches.size(), nullptr);
    for (size_t i = 0; i < dispatches.size(); ++i) {
      void* arguments = nullptr;
      const KernelNode node = describe(dispatches[i], arguments);
      check(driver().graph_add_kernel(&nodes_[i], graph_, nullptr, 0, &node),
            "add a kernel to a CUDA graph");
      if (i == 0) continue;
      check(driver().graph_add_edges(graph_, &nodes_[i - 1], &nodes_[i],
                                     options_.overlap ? &kProgrammaticEdge : nullptr, 1),
            "order the kernels of a CUDA graph");
    }
    check(driver().graph_instantiate(&instance_, graph_, 0), "prepare a CUDA graph");
    held_.assign(dispatches.begin(), dispatches.end());
  }

  Handle context_;
  LaunchOptions options_;
  Handle graph_ = nullptr, instance_ = nullptr;
  std::vector<Handle> nodes_;
  std::vector<Dispatch> held_;  ///< What the instance now launches.
};

}  // namespace

std::unique_ptr<Replay> make_replay(Handle context, const LaunchOptions& options) {
  return std::make_unique<CudaReplay>(context, options);
}

}  // namespace flyback::runtime::cuda

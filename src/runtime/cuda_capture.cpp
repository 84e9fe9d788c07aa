#include "runtime/cuda_capture.h"

#include <atomic>
#include <utility>

#include "runtime/cuda_driver.h"

namespace flyback::runtime::cuda {
namespace {

struct Kept {
  std::shared_ptr<const void> held;
  Kept* next = nullptr;
};

/// The driver reports a graph's end on a thread of its own, which must not call CUDA. So what the
/// graph kept waits in this list for one of ours.
std::atomic<Kept*> unneeded = nullptr;

void on_graph_destroyed(void* object) {
  auto* kept = static_cast<Kept*>(object);
  kept->next = unneeded;
  while (!unneeded.compare_exchange_weak(kept->next, kept)) {
  }
}

}  // namespace

bool is_capturing(Stream stream) {
  int status = 0;
  return driver().stream_is_capturing(stream, &status) != 0 || status != 0;
}

void keep_for_graph(const std::shared_ptr<const void>& held, Stream stream) {
  constexpr const char* kDoing = "join the capture of a CUDA graph";
  int status = 0;
  Handle graph = nullptr, object = nullptr;
  check(driver().stream_capture_info(stream, &status, nullptr, &graph, nullptr, nullptr, nullptr),
        kDoing);
  if (status != kCaptureActive) fail("cannot {}: an earlier error has ended it", kDoing);
  check(driver().user_object_create(&object, new Kept{held}, on_graph_destroyed, 1,
                                    kNoDestructorSync),
        kDoing);
  check(driver().graph_retain_user_object(graph, object, 1, kMoveReference), kDoing);
}

void release_for_dead_graphs() {
  if (unneeded.load(std::memory_order_relaxed) == nullptr) return;
  for (Kept* kept = unneeded.exchange(nullptr); kept != nullptr;)
    delete std::exchange(kept, kept->next);
}

// The runtime has no compiler, but the driver has one for PTX.
const std::string_view kSeedWriter = R"(
.version 7.0
.target sm_80
.address_size 64
.visible .entry write_seed(.param .u64 to, .param .u64 seed, .param .u64 replays) {
  .reg .pred counts;
  .reg .u64 place, value, counter, count;
  ld.param.u64 place, [to];
  ld.param.u64 value, [seed];
  ld.param.u64 counter, [replays];
  setp.ne.u64 counts, counter, 0;
  @counts ld.volatile.u64 count, [counter];
  @counts add.u64 count, count, 0x5851f42d4c957f2d;
  @counts st.volatile.u64 [counter], count;
  @counts add.u64 value, value, count;
  st.u64 [place], value;
  ret;
}
)";

}  // namespace flyback::runtime::cuda

#include "runtime/cpu_replay.h"

#include <atomic>
#include <chrono>
#include <cstring>

#include "base/util.h"
#include "runtime/openmp.h"

namespace flyback::runtime {
namespace {

constexpr int64_t kPageBytes = 4096;
/// How long a thread without work stays awake.
constexpr std::chrono::microseconds kPatience{500};

/// One run of launches. Each thread starts on a share of its own of every launch, so that it walks
/// through memory in order, and then helps with the others' shares. A launch is over when its tasks
/// are, so a thread that is slow to wake, or has lost its core, holds up nobody unless it has a
/// task.
class Team {
 public:
  Team(std::span<const Dispatch> dispatches, int size) : dispatches_(dispatches), shares_(size) {}

  void work(int thread, char* scratch) {
    const int size = static_cast<int>(shares_.size());
    std::vector<int64_t> earlier(size);  // Each share's tasks in the launches so far.
    int64_t total = 0;
    for (const Dispatch& dispatch : dispatches_) {
      if (dispatch.blocks <= 0) continue;
      std::memset(scratch, 0, 8);
      int64_t done = 0;
      for (int i = 0; i < size; ++i) {
        const int owner = (thread + i) % size;
        const int64_t first = ceil_div(dispatch.blocks * owner, size),
                      count = ceil_div(dispatch.blocks * (owner + 1), size) - first;
        std::atomic<int64_t>& taken = shares_[owner].taken;
        for (int64_t next = taken; next < earlier[owner] + count;) {
          if (!taken.compare_exchange_weak(next, next + 1)) continue;
          reinterpret_cast<CpuKernel*>(dispatch.kernel)(dispatch.arguments.data(),
                                                        first + next++ - earlier[owner], scratch);
          ++done;
        }
        earlier[owner] += count;
      }
      total += dispatch.blocks;
      const auto launch = static_cast<int32_t>(&dispatch - dispatches_.data());
      if (done > 0 && (done_ += done) == total) {
        over_ = launch;
        over_.notify_all();
      }
      wait_for(launch);
    }
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> taken = 0;
  };

  void wait_for(int32_t launch) const {
    if (over_ >= launch) return;
    const auto bedtime = std::chrono::steady_clock::now() + kPatience;
    for (int32_t over = over_; over < launch; over = over_) {
      if (std::chrono::steady_clock::now() > bedtime) over_.wait(over);
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  }

  std::span<const Dispatch> dispatches_;
  std::vector<Share> shares_;
  alignas(64) std::atomic<int64_t> done_ = 0;
  alignas(64) std::atomic<int32_t> over_ = -1;  ///< The last launch that is.
};

class CpuReplay : public Replay {
 public:
  explicit CpuReplay(Device& cpu) : cpu_(cpu) {}

  void run(std::span<const Dispatch> dispatches, Stream) override {
    int64_t most_tasks = 0, stride = kPageBytes;
    for (const Dispatch& dispatch : dispatches) {
      most_tasks = std::max(most_tasks, dispatch.blocks);
      stride = std::max(stride, round_up(dispatch.scratch_bytes, kPageBytes));
    }
    const int threads = static_cast<int>(std::clamp<int64_t>(most_tasks, 1, openmp::max_threads()));
    if (threads * stride > scratch_bytes_) {
      scratch_ = cpu_.allocate(threads * stride);
      scratch_bytes_ = threads * stride;
    }
    char* scratch = static_cast<char*>(scratch_.get());
    Team team(dispatches, threads);
    if (threads == 1) return team.work(0, scratch);
    // OpenMP's own team keeps one size, since it would otherwise end and start threads.
    openmp::on_each_thread([&](int thread) {
      if (thread < threads) team.work(thread, scratch + thread * stride);
    });
  }

 private:
  Device& cpu_;
  Memory scratch_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Replay> make_cpu_replay(Device& cpu) { return std::make_unique<CpuReplay>(cpu); }

}  // namespace flyback::runtime

#include "base/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "base/interrupt.h"

namespace flyback {

size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

void parallel_for(size_t count, const std::function<void(size_t)>& work) {
  std::atomic<size_t> next = 0;
  const auto take_turns = [&, whole = Interruptible::current()] {
    Interruptible::current() = whole;
    try {
      for (size_t index = next++; index < count; index = next++) {
        check_interrupt();
        work(index);
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> others;
  while (others.size() + 1 < std::min(usable_cores(), count))
    others.push_back(std::async(std::launch::async, take_turns));
  take_turns();
  for (std::future<void>& other : others) {
    while (other.wait_for(kInterruptPoll) == std::future_status::timeout) check_interrupt();
    other.get();
  }
}

}  // namespace flyback

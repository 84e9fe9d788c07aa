#include "base/interrupt.h"

#include <utility>

namespace flyback {

Interruptible::Interruptible(std::function<bool()> wants_to_stop)
    : wants_to_stop_(std::move(wants_to_stop)), outer_(std::exchange(current(), this)) {}

Interruptible::~Interruptible() { current() = outer_; }

Interruptible*& Interruptible::current() {
  thread_local Interruptible* work = nullptr;
  return work;
}

bool Interruptible::has_stopped() {
  const auto now = std::chrono::steady_clock::now();
  if (!has_stopped_ && std::this_thread::get_id() == owner_ && now >= next_poll_) {
    next_poll_ = now + kInterruptPoll;
    has_stopped_ = wants_to_stop_();
  }
  return has_stopped_;
}

bool is_interrupted() {
  Interruptible* work = Interruptible::current();
  return work != nullptr && work->has_stopped();
}

}  // namespace flyback

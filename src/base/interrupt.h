// Lets Ctrl-C end a compilation: its threads unwind, and clean up on the way.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <thread>

namespace flyback {

/// How long a wait may last between two checks.
inline constexpr std::chrono::milliseconds kInterruptPoll{20};

/// Not an `Error`, so that no handler of those swallows it.
struct Interrupted : std::exception {
  const char* what() const noexcept override { return "the compilation was interrupted"; }
};

/// Work that ends once `wants_to_stop` has said yes. Only the thread that made it asks, since
/// Python tells only its main thread of a signal.
class Interruptible {
 public:
  explicit Interruptible(std::function<bool()> wants_to_stop);
  ~Interruptible();
  Interruptible(Interruptible&&) = delete;

  /// The work that this thread takes part in, or null. `parallel_for` passes it to its threads.
  static Interruptible*& current();
  bool has_stopped();

 private:
  std::function<bool()> wants_to_stop_;
  Interruptible* outer_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point next_poll_;
  std::atomic<bool> has_stopped_ = false;
};

bool is_interrupted();
inline void check_interrupt() {
  if (is_interrupted()) throw Interrupted();
}

}  // namespace flyback

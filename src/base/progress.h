// Tells a person at a terminal what a long wait is for.
#pragma once

#include <atomic>
#include <chrono>
#include <string_view>
#include <thread>

namespace flyback {

/// One piece of work, from construction to destruction. If it lasts, a line on stderr shows it and
/// is then erased. Nothing is written to a pipe or a file, unless `FLYBACK_TIMES` asks for each
/// piece's duration.
class Progress {
 public:
  /// Programs call this once. Inside someone else's, Flyback stays silent.
  static void enable();

  /// `doing` is a literal, such as "packing weights". `total` is in any unit, or 0 if unknown.
  explicit Progress(std::string_view doing, size_t total = 0);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  /// From any thread.
  void advance(size_t amount = 1) { done_ += amount; }

 private:
  double seconds() const;
  void draw_until(const std::stop_token& stop) const;

  std::string_view doing_;
  size_t total_;
  std::atomic<size_t> done_ = 0;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::jthread painter_;
};

}  // namespace flyback

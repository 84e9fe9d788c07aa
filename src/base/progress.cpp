#include "base/progress.h"

#include <unistd.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "base/interrupt.h"
#include "base/text.h"

namespace flyback {
namespace {

constexpr std::chrono::milliseconds kFrame{250};
constexpr const char* kEraseLine = "\r\033[K";

std::atomic<bool> is_enabled = false;

/// Work nests and overlaps, and the one line shows the piece that began last.
struct Terminal {
  std::mutex mutex;
  std::vector<const Progress*> running;
  bool has_line = false;
};

Terminal& terminal() {
  static auto& only = *new Terminal;  // Outlives every thread.
  return only;
}

}  // namespace

void Progress::enable() { is_enabled = true; }

Progress::Progress(std::string_view doing, size_t total) : doing_(doing), total_(total) {
  check_interrupt();
  if (!is_enabled || isatty(STDERR_FILENO) == 0) return;
  painter_ = std::jthread([this](const std::stop_token& stop) { draw_until(stop); });
}

Progress::~Progress() {
  painter_ = {};
  if (is_enabled && std::getenv("FLYBACK_TIMES") != nullptr && seconds() >= 1e-3)
    std::fputs(text("flyback: {} took {:.3f} s\n", doing_, seconds()).c_str(), stderr);
}

double Progress::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

void Progress::draw_until(const std::stop_token& stop) const {
  auto& [mutex, running, has_line] = terminal();
  std::unique_lock lock(mutex);
  running.push_back(this);
  std::condition_variable_any never;
  while (!never.wait_for(lock, stop, kFrame, [&] { return stop.stop_requested(); })) {
    if (running.back() != this) continue;
    const std::string share = total_ == 0 ? "" : text(", {}%", done_ * 100 / total_);
    std::fputs(text("{}flyback: {}{}, {:.0f} s", kEraseLine, doing_, share, seconds()).c_str(),
               stderr);
    has_line = true;
  }
  std::erase(running, this);
  if (has_line) std::fputs(kEraseLine, stderr);
  has_line = false;
}

}  // namespace flyback

// What a call does, kernel by kernel, with every formula worked out. docs/reports.md shows it.
#pragma once

#include <optional>

#include "program/program.h"

namespace flyback::report {

struct Buffer {
  std::string name;
  DType dtype;
  int64_t bytes;
  bool written;
  bool is_constant = false, is_temporary = false;
};

/// One launch.
struct Kernel {
  std::string name;
  size_t code = 0;  ///< In `Report::codes`.
  program::Provenance about;
  std::vector<Buffer> buffers = {};
  int64_t bytes = 0, flops = 0, blocks = 0;
  int threads = 1, scratch_bytes = 0;
  /// From `bench`: its time, and the least that its bytes and its FLOPs need on the device.
  double seconds = 0, memory_seconds = 0, compute_seconds = 0;

  /// Those of its GEMMs or attention, or all of them if it has none.
  std::vector<std::string> main_modules() const;
  /// Where its GEMM or attention comes from, or else most of its operators.
  program::Site main_site() const;
  /// Without their namespaces and overloads.
  std::vector<std::string> brief_ops() const;
  /// As in `i8,bf16 -> bf16`, the types of the largest buffers first.
  std::string types() const;
  double roofline_share() const { return std::max(memory_seconds, compute_seconds) / seconds; }
};

/// A stretch of the arena, from the first to the last kernel that uses it.
struct Temporary {
  int64_t offset, bytes;
  size_t first, last;
};

/// Something that costs speed.
struct Cost {
  std::string message;
  std::vector<std::string> modules = {};
};

struct Timing {
  std::vector<double> latencies;  ///< Of calls that are each waited for, sorted.
  double back_to_back = 0;        ///< For each call of a burst, where calls can queue.
  double bytes_per_second = 0;
  std::map<std::string, double> flops_per_second = {};  ///< For each arithmetic in use.

  double latency(double quantile) const;
};

struct Report {
  std::string title;
  Target target;
  std::vector<std::string> notes;  ///< What the figures assume.
  int64_t weight_bytes = 0, state_bytes = 0, arena_bytes = 0;
  std::vector<program::Code> codes;  ///< Without binaries.
  std::vector<Kernel> kernels;
  std::vector<Temporary> arena;
  std::vector<Cost> costs;
  std::optional<Timing> timing;

  int64_t total(int64_t Kernel::* field) const;
  void add_cost(const std::string& message, const std::vector<std::string>& modules = {});
};

/// Gathers launches, of one program or of several, into a report.
class Gatherer {
 public:
  using ValueOf = std::function<int64_t(Expr)>;
  void add_program(const program::Program& program, const ValueOf& value_of);
  /// Adds its program too, if that is new.
  void add(const program::Program& program, const program::Launch& launch, const ValueOf& value_of);
  size_t program_count() const { return first_code_.size(); }

  Report report;

 private:
  void add_waits(const std::vector<program::Step>& steps);

  std::map<const program::Program*, size_t> first_code_;
  std::map<std::pair<const program::Program*, int>, size_t> temporaries_;
};

/// Every launch on every branch, with each size at its hint.
Report explain(const program::Program& program);
/// An entry point of a file. An empty name means the first.
Report explain(const std::string& path, std::string_view entry);

/// A packed weight has the names of those that it was made from.
std::string name_in_model(const program::Program& program, int parameter);
/// As in `x: bf16[s0, 64]`.
std::string describe(const Parameter& input);
/// The kernels that repeat one another, as those of equal layers do, in the order of their first.
using Group = std::vector<const Kernel*>;
std::vector<Group> fold(const Report& report);
/// Their main modules, folded.
std::vector<std::string> modules_of(const Group& group);

/// The explanation, or the times if it has them. Without `folded`, every launch and in full.
std::string to_text(const Report& report, bool folded = true);
std::string to_json(const Report& report);
/// A page that needs nothing else.
std::string to_html(const Report& report);
/// A file for each kernel, and the templates that those include.
void write_code(const Report& report, const std::string& folder);

}  // namespace flyback::report

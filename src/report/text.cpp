// Reports for a terminal, and kernels as source files.
#include <cctype>
#include <filesystem>

#include "base/error.h"
#include "base/util.h"
#include "codegen/kernel_sources.h"
#include "report/report.h"
#include "report/words.h"

namespace flyback::report {
namespace {

std::string kind_and_shape(const Kernel& kernel) {
  const std::string& kind = kernel.about.kind;
  return text("{} {}", kind == "contraction" ? "GEMM" : kind, kernel.about.shape);
}

using Rows = std::vector<std::vector<std::string>>;

constexpr size_t kModulesWidth = 44, kDetailsWidth = 110;

std::string line(std::string_view content) { return printable(content) + "\n"; }
std::string amount(int64_t value, std::string_view unit) {
  return quantity(static_cast<double>(value), unit);
}

std::string heading(const Report& report) {
  const bool is_tuned =
      std::ranges::any_of(report.kernels, [](const Kernel& kernel) { return kernel.about.tuned; });
  std::string printed = line(text("{}: {} of {} for {} {}, {}", report.title,
                                  counted(report.kernels.size(), "launch", "launches"),
                                  counted(report.codes.size(), "kernel"), report.target.device,
                                  report.target.arch(), is_tuned ? "tuned (*)" : "not tuned"));
  printed +=
      text("Weights {}, state {}, arena {}. A call moves {} and its GEMMs and attention take {}.\n",
           amount(report.weight_bytes, "B"), amount(report.state_bytes, "B"),
           amount(report.arena_bytes, "B"), amount(report.total(&Kernel::bytes), "B"),
           amount(report.total(&Kernel::flops), "FLOP"));
  for (const std::string& note : report.notes) printed += line(note);
  return printed;
}

std::string costs(const Report& report, size_t width) {
  std::string printed = report.costs.empty() ? "" : "What costs speed:\n";
  for (const auto& [message, modules] : report.costs) {
    const std::string where = modules.empty() ? "" : within(fold_paths(modules), width) + ": ";
    printed += line("  ! " + where + message);
  }
  return printed;
}

std::string tile_of(const Kernel& kernel) {
  return kernel.about.tile + (kernel.about.tuned ? " *" : "");
}

/// Two lines for each group, and the reasons for their boundaries as footnotes.
std::string explanation(const std::vector<Group>& groups, bool folded) {
  Rows rows = {{"runs", "module", "source", "kind and shape", "dtypes", "bytes", "FLOPs", "apart"}};
  std::vector<std::string> reasons;
  for (const Group& group : groups) {
    std::vector<size_t> marks;
    for (const Kernel* kernel : group) {
      if (kernel->about.boundary.empty()) continue;
      push_unique(reasons, kernel->about.boundary);
      push_unique<size_t>(marks,
                          std::ranges::find(reasons, kernel->about.boundary) - reasons.begin() + 1);
    }
    const Kernel& kernel = *group[0];
    const size_t room = kDetailsWidth - std::min(tile_of(kernel).size(), kDetailsWidth);
    const std::vector<std::string> ops = kernel.brief_ops();
    rows.push_back(
        {std::to_string(group.size()), within(modules_of(group), folded ? kModulesWidth : SIZE_MAX),
         kernel.main_site().line, kind_and_shape(kernel), kernel.types(), amount(kernel.bytes, "B"),
         amount(kernel.flops, ""), marks.empty() ? "" : text("[{}]", join(marks, ","))});
    rows.push_back(
        {"", text("  {} | {}", ops.empty() ? "copy" : within(ops, folded ? room : SIZE_MAX),
                  tile_of(kernel))});
  }
  std::string printed = table(rows, "rllllrrl");
  if (!reasons.empty()) printed += "\nWhy a kernel is not fused with the one before it:\n";
  for (size_t i = 0; i < reasons.size(); ++i) printed += line(text("  [{}] {}", i + 1, reasons[i]));
  return printed;
}

double seconds_of(const Group& group) {
  double sum = 0;
  for (const Kernel* kernel : group) sum += kernel->seconds;
  return sum;
}

std::string times(const Timing& timing, std::vector<Group> groups, bool folded) {
  double total = 0, least = 0;
  for (const Group& group : groups) {
    total += seconds_of(group);
    least +=
        seconds_of({group[0]}) * group[0]->roofline_share() * static_cast<double>(group.size());
  }
  std::string printed = text("Latency of {}: median {}, p90 {}, p99 {}, least {}.",
                             counted(timing.latencies.size(), "call"),
                             duration(timing.latency(0.5)), duration(timing.latency(0.9)),
                             duration(timing.latency(0.99)), duration(timing.latency(0)));
  if (timing.back_to_back > 0) printed += text(" Back to back: {}.", duration(timing.back_to_back));
  if (groups.empty()) return printed + "\n";
  printed += text("\nIn order and without overlap the kernels take {}, and their rooflines {}.\n",
                  duration(total), duration(least));
  printed += "This device reads " + quantity(timing.bytes_per_second, "B/s");
  for (const auto& [arithmetic, rate] : timing.flops_per_second)
    printed += text(", and does {} in {}", quantity(rate, "FLOP/s"), arithmetic);

  if (folded) std::ranges::stable_sort(groups, std::greater(), seconds_of);
  Rows rows = {{"share", "runs", "each", "roofline", "at", "kernel", "module"}};
  for (const Group& group : groups) {
    Kernel mean = *group[0];
    mean.seconds = seconds_of(group) / static_cast<double>(group.size());
    const bool computes = mean.compute_seconds > mean.memory_seconds;
    rows.push_back({text("{:.1f}%", 100 * seconds_of(group) / total), std::to_string(group.size()),
                    duration(mean.seconds), text("{:.0f}%", 100 * mean.roofline_share()),
                    quantity(static_cast<double>(computes ? mean.flops : mean.bytes) / mean.seconds,
                             computes ? "FLOP/s" : "B/s"),
                    mean.name, within(modules_of(group), folded ? kModulesWidth : SIZE_MAX)});
  }
  return printed + ".\n\n" + table(rows, "rrrrrll");
}

/// What heads a kernel's file.
std::string comment_on(const Group& launches) {
  const Kernel& kernel = *launches[0];
  std::vector<std::string> lines = {
      text("{}, {}; {}", kind_and_shape(kernel), kernel.types(), tile_of(kernel)),
      text("{} for {}. The first fuses:", counted(launches.size(), "launch", "launches"),
           join(modules_of(launches)))};
  for (const program::Site& site : kernel.about.sites)
    lines.push_back(text("  {}  {}  ({})", site.line, site.statement, join(site.ops)));
  std::string comment;
  for (const std::string& content : lines) comment += line("// " + content);
  return comment + "\n";
}

void make_folder(const std::string& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail("cannot make the folder {}: {}", folder, error.message());
}

/// Adds the templates that `source` includes, and those that they include.
void add_included(std::string_view source, std::map<std::string, std::string>& files) {
  for (const auto& [name, content] : codegen::kernel_sources()) {
    const bool is_included = source.find(text("#include \"{}\"", name)) != std::string_view::npos;
    if (is_included && files.try_emplace(std::string(name), content).second)
      add_included(content, files);
  }
}

}  // namespace

std::string to_text(const Report& report, bool folded) {
  const std::vector<Group> groups =
      folded ? fold(report) : mapped(report.kernels, [](const Kernel& one) { return Group{&one}; });
  const std::string body = report.timing    ? times(*report.timing, groups, folded)
                           : groups.empty() ? ""
                                            : "\n" + explanation(groups, folded);
  return heading(report) + body + costs(report, folded ? 2 * kModulesWidth : SIZE_MAX);
}

void write_code(const Report& report, const std::string& folder) {
  make_folder(folder);
  std::map<size_t, Group> launches;
  for (const Kernel& kernel : report.kernels) launches[kernel.code].push_back(&kernel);
  std::map<std::string, std::string> files;
  for (const auto& [index, group] : launches) {
    const program::Code& code = report.codes[index];
    std::string name = text("{:03}_{:.200}", index, code.name);
    std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
    files[name + (report.target.is_cuda() ? ".cu" : ".cpp")] = comment_on(group) + code.source;
    add_included(code.source, files);
  }
  for (const auto& [name, content] : files) {
    const std::filesystem::path path = std::filesystem::path(folder) / name;
    make_folder(path.parent_path());
    write_file(path, content);
  }
}

}  // namespace flyback::report

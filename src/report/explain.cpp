#include <cmath>

#include "base/error.h"
#include "base/util.h"
#include "report/report.h"
#include "report/words.h"

namespace flyback::report {
namespace {

using program::Operand;
using program::Site;

/// Work on weights alone is pointed out from this many bytes on.
constexpr int64_t kNotableBytes = 64 << 10;
constexpr int64_t kMostExpansion = 64;
/// A kernel that moves at least this many bytes, and this many times the example's, is pointed out.
constexpr int64_t kLeastOutgrownBytes = 1 << 20, kOutgrownFactor = 64;

Buffer buffer_of(const program::Program& program, const program::Access& access, int64_t bytes) {
  const int index = access.place.index;
  if (access.place.kind == Operand::Kind::Output)
    return {text("output_{}", index), access.dtype, bytes, access.written};
  if (access.place.kind != Operand::Kind::Parameter)
    return {text("t{}", index), access.dtype, bytes, access.written, false, true};
  return {name_in_model(program, index), access.dtype, bytes, access.written,
          program.signature.parameters.at(index).role == Role::Constant};
}

bool expands_weights(const Kernel& kernel) {
  const auto is_plain = [](const Buffer& b) { return b.is_constant || b.written; };
  // A table that grows from a few numbers, as RoPE's does, is no weight.
  const auto is_weight = [&](const Buffer& b) {
    return b.is_constant && b.bytes * kMostExpansion >= kernel.bytes;
  };
  return kernel.bytes >= kNotableBytes && std::ranges::all_of(kernel.buffers, is_plain) &&
         std::ranges::any_of(kernel.buffers, is_weight);
}

/// Sizes with a declared range have variants for all of it.
bool outgrows_example(const Kernel& kernel) {
  const auto has_no_range = [](Expr size) { return size->high > kLargestDeclared; };
  return kernel.bytes >= kLeastOutgrownBytes &&
         kernel.bytes / kOutgrownFactor > kernel.about.bytes.hint() &&
         std::ranges::any_of(sizes_in(kernel.about.bytes), has_no_range);
}

std::vector<std::string> notes_on(const Signature& signature) {
  std::vector<std::string> inputs, sizes;
  for (const Parameter& parameter : signature.parameters) {
    if (!parameter.is_argument()) continue;
    inputs.push_back(describe(parameter));
    Shape formulas = parameter.spec.shape;
    formulas.push_back(parameter.value);
    for (const Expr formula : formulas) {
      for (const Expr size : sizes_in(formula))
        push_unique(sizes, text("{} = {}", size, size.hint()));
    }
  }
  std::string note = "It takes " + (inputs.empty() ? "no input" : within(inputs, 100)) + ".";
  if (!sizes.empty()) note += text(" The figures are for {}.", join(sizes));
  return {note};
}

}  // namespace

std::string name_in_model(const program::Program& program, int parameter) {
  const std::vector<std::string>& names = program.outline.parameters;
  return names.empty() ? program.signature.parameters.at(parameter).name : names.at(parameter);
}

std::string describe(const Parameter& input) {
  if (input.role == Role::Integer) return input.name + ": int";
  return text("{}: {}[{}]", input.name, traits(input.spec.dtype).brief, join(input.spec.shape));
}

std::vector<std::string> Kernel::main_modules() const {
  const bool has_heavy = std::ranges::any_of(about.sites, &Site::is_heavy);
  std::vector<std::string> modules;
  for (const Site& site : about.sites) {
    if (site.is_heavy == has_heavy) push_unique(modules, site.module);
  }
  return modules;
}

Site Kernel::main_site() const {
  const auto found = std::ranges::max_element(
      about.sites, {}, [](const Site& site) { return site.is_heavy ? SIZE_MAX : site.ops.size(); });
  return found == about.sites.end() ? Site() : *found;
}

std::vector<std::string> Kernel::brief_ops() const {
  std::vector<std::string> ops;
  for (const Site& site : about.sites) {
    for (const std::string& op : site.ops) {
      const size_t start = op.find('.') + 1;
      push_unique(ops, op.substr(start, op.find('.', start) - start));
    }
  }
  return ops;
}

std::string Kernel::types() const {
  std::vector<Buffer> by_size = buffers;
  std::ranges::stable_sort(by_size, std::greater(), &Buffer::bytes);
  std::vector<std::string_view> read, written;
  for (const Buffer& buffer : by_size)
    push_unique(buffer.written ? written : read, traits(buffer.dtype).brief);
  return text("{}{}-> {}", join(read, ","), read.empty() ? "" : " ", join(written, ","));
}

double Timing::latency(double quantile) const {
  const auto rank =
      static_cast<size_t>(std::ceil(quantile * static_cast<double>(latencies.size())));
  return latencies.at(std::max<size_t>(rank, 1) - 1);
}

int64_t Report::total(int64_t Kernel::* field) const {
  int64_t sum = 0;
  for (const Kernel& kernel : kernels) sum += kernel.*field;
  return sum;
}

void Report::add_cost(const std::string& message, const std::vector<std::string>& modules) {
  auto cost = std::ranges::find(costs, message, &Cost::message);
  if (cost == costs.end()) cost = costs.insert(cost, {message});
  for (const std::string& module : modules) push_unique(cost->modules, module);
}

void Gatherer::add_waits(const std::vector<program::Step>& steps) {
  for (const program::Step& step : steps) {
    if (const auto* branch = std::get_if<program::Branch>(&step)) {
      add_waits(branch->then);
      add_waits(branch->otherwise);
    }
    if (const auto* loop = std::get_if<program::Loop>(&step)) add_waits(loop->steps);
    const auto* read = std::get_if<program::Read>(&step);
    if (read == nullptr) continue;
    // The origin is `OP in module PATH at LINE`. Without its module, it folds over the layers.
    constexpr std::string_view kModule = " in module ";
    std::string origin = read->origin;
    std::vector<std::string> modules;
    if (const size_t start = origin.find(kModule); start != std::string::npos) {
      const size_t length = std::min(origin.find(" at ", start), origin.size()) - start;
      modules = {origin.substr(start + kModule.size(), length - kModule.size())};
      origin.erase(start, length);
    }
    report.add_cost("a synchronisation: the host waits for the value of " + origin, modules);
  }
}

void Gatherer::add_program(const program::Program& program, const ValueOf& value_of) {
  if (!first_code_.try_emplace(&program, report.codes.size()).second) return;
  if (!report.target.is_cuda()) report.target = program.target;
  for (const program::Code& code : program.codes) report.codes.push_back({code.name, code.source});
  for (const Parameter& parameter : program.signature.parameters) {
    if (parameter.role == Role::Constant) report.weight_bytes += parameter.spec.bytes().hint();
    if (parameter.role == Role::State) report.state_bytes += parameter.spec.bytes().hint();
  }
  report.arena_bytes += value_of(program.arena_bytes);
  add_waits(typical_steps(program.steps));
}

void Gatherer::add(const program::Program& program, const program::Launch& launch,
                   const ValueOf& value_of) {
  add_program(program, value_of);
  const size_t position = report.kernels.size();
  Kernel kernel{.name = program.codes.at(launch.code).name,
                .code = first_code_[&program] + launch.code,
                .about = launch.provenance,
                .bytes = value_of(launch.provenance.bytes),
                .flops = value_of(launch.provenance.flops),
                .blocks = value_of(launch.blocks),
                .threads = launch.threads,
                .scratch_bytes = launch.scratch_bytes};
  for (const program::Access& access : kernel.about.accesses) {
    const int64_t bytes = value_of(access.elements) * bytes_of(access.dtype);
    kernel.buffers.push_back(buffer_of(program, access, bytes));
    if (access.place.kind != Operand::Kind::Arena) continue;
    const auto [entry, is_new] =
        temporaries_.try_emplace({&program, access.place.index}, report.arena.size());
    if (is_new) report.arena.push_back({value_of(access.place.value), bytes, position, position});
    report.arena[entry->second].last = position;
  }
  if (position > 0 && kernel.about.boundary.empty())
    kernel.about.boundary = "it starts another graph";
  if (expands_weights(kernel))
    kernel.about.costs.emplace_back("weights are expanded in memory on every call");
  if (outgrows_example(kernel))
    kernel.about.costs.emplace_back("the call is far larger than the example that was compiled");
  for (const std::string& cost : kernel.about.costs) report.add_cost(cost, kernel.main_modules());
  report.kernels.push_back(std::move(kernel));
}

Report explain(const program::Program& program) {
  Gatherer gatherer;
  gatherer.add_program(program, &Expr::hint);
  for (const program::Launch* launch : launches_of(typical_steps(program.steps)))
    gatherer.add(program, *launch, &Expr::hint);
  gatherer.report.notes = notes_on(program.signature);
  const auto is_branch = [](const program::Step& step) {
    return std::holds_alternative<program::Branch>(step);
  };
  if (std::ranges::any_of(typical_steps(program.steps), is_branch))
    gatherer.report.notes.emplace_back("The figures cover both sides of each branch.");
  if (has_loops(program.steps))
    gatherer.report.notes.emplace_back("The figures cover one turn of each loop.");
  return std::move(gatherer.report);
}

Report explain(const std::string& path, std::string_view entry) {
  const program::Package package = program::read_package(path);
  const auto names = mapped(package.entries, [](const auto& named) { return named.first; });
  const size_t index = entry.empty() ? 0 : std::ranges::find(names, entry) - names.begin();
  if (index == names.size())
    fail("the program has no entry point '{}': it has {}", entry, join(names));
  Report report = explain(package.entries[index].second);
  report.title = path;
  if (names.size() > 1)
    report.notes.push_back(text("This is the entry point {}, of {}.", names[index], join(names)));
  return report;
}

std::vector<Group> fold(const Report& report) {
  std::map<std::string, size_t> known;
  std::vector<Group> groups;
  for (const Kernel& kernel : report.kernels) {
    const std::string key =
        text("{} {} {} {} {}", kernel.bytes, kernel.blocks, kernel.main_site().line,
             join(mapped(kernel.main_modules(), pattern_of)), report.codes[kernel.code].source);
    const auto [entry, is_new] = known.try_emplace(key, groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].push_back(&kernel);
  }
  return groups;
}

std::vector<std::string> modules_of(const Group& group) {
  std::vector<std::string> modules;
  for (const Kernel* kernel : group) {
    for (const std::string& module : kernel->main_modules()) modules.push_back(module);
  }
  return fold_paths(modules);
}

}  // namespace flyback::report

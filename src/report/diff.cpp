#include "report/diff.h"

#include <deque>
#include <set>

#include "base/text.h"
#include "base/util.h"
#include "report/words.h"

namespace flyback::report {
namespace {

using program::Package;
using program::Program;
using Lines = std::vector<std::string>;

/// Of kernels, over all entry points. The page shows the rest.
constexpr size_t kMostChangesShown = 8;
constexpr size_t kWidth = 90;

std::string became(const std::string& before, const std::string& after) {
  return before == after ? before + " (same)" : text("{} => {}", before, after);
}

std::string became(int64_t before, int64_t after, std::string_view unit) {
  const auto amount = [&](int64_t value) { return quantity(static_cast<double>(value), unit); };
  if (before == after || amount(before) != amount(after))
    return became(amount(before), amount(after));
  return text("{} ({}{})", amount(after), after > before ? '+' : '-',
              amount(std::abs(after - before)));
}

/// Equal for kernels that do the same in the same way.
std::string essence(const Report& report, const Kernel& kernel) {
  std::string source = report.codes[kernel.code].source;
  if (const size_t at = source.find(kernel.name); at != std::string::npos)
    source.erase(at, kernel.name.size());
  return text("{} {} {} {}", kernel.about.shape, kernel.about.bytes, kernel.about.tile, source);
}

std::string work_of(const Kernel& kernel) {
  return text("{} {} {} {}", kernel.about.kind, kernel.about.shape, kernel.types(),
              kernel.about.bytes);
}

/// Where each of a kernel's buffers comes from: a parameter, or the kernel that first used it.
Lines wiring_of(const Report& report) {
  std::map<std::string, size_t> numbers;
  return mapped(report.kernels, [&](const Kernel& kernel) {
    return join(mapped(kernel.buffers, [&](const Buffer& buffer) {
      return buffer.is_temporary
                 ? std::to_string(numbers.try_emplace(buffer.name, numbers.size()).first->second)
                 : buffer.name;
    }));
  });
}

std::string host_steps(const std::vector<program::Step>& steps) {
  return join(mapped(steps,
                     [](const program::Step& step) -> std::string {
                       if (const auto* read = std::get_if<program::Read>(&step))
                         return read->size.str();
                       if (const auto* require = std::get_if<program::Require>(&step))
                         return require->condition.str();
                       if (const auto* loop = std::get_if<program::Loop>(&step))
                         return text("{}*({})", loop->turns, host_steps(loop->steps));
                       const auto* branch = std::get_if<program::Branch>(&step);
                       if (branch == nullptr) return "";
                       return text("{}({}|{})", branch->condition, host_steps(branch->then),
                                   host_steps(branch->otherwise));
                     }),
              "");
}

std::string with_layout(const TensorSpec& spec) {
  const bool is_plain = spec.strides == contiguous_strides(spec.shape);
  return is_plain ? "" : text(" by strides [{}]", join(spec.strides));
}

Lines inputs_of(const Signature& signature) {
  Lines inputs;
  for (const Parameter& parameter : signature.parameters) {
    if (!parameter.is_argument()) continue;
    std::string ranges;
    for (const Expr size : parameter.spec.shape) {
      if (size.is_constant()) continue;
      ranges += text(", {} from {}", size, size->low);
      if (size->high != symbolic::kUnbounded) ranges += text(" to {}", size->high);
    }
    inputs.push_back(describe(parameter) + with_layout(parameter.spec) + ranges);
  }
  return inputs;
}

Lines results_of(const Signature& signature) {
  return mapped(signature.results, [](const Result& result) {
    if (result.kind == Result::Kind::Literal) return result.literal;
    if (result.kind == Result::Kind::Integer || result.kind == Result::Kind::Boolean)
      return result.value.str();
    return text("{}[{}]{}{}", traits(result.spec.dtype).brief, join(result.spec.shape),
                with_layout(result.spec), result.value == 0 ? "" : text(" from {}", result.value));
  });
}

/// The contents of a program's weights, by their names in the model and their types.
using Weights = std::map<std::pair<std::string, std::string>, std::multiset<std::string_view>>;

Weights weights_of(const Package& package, const Program& program) {
  Weights weights;
  for (const int index : sequence(program.signature.parameters.size())) {
    const Parameter& parameter = program.signature.parameters[index];
    if (parameter.role < Role::Constant) continue;
    const std::string type = text("{} {}", parameter.spec.dtype, join(parameter.spec.shape));
    weights[{name_in_model(program, index), type}].insert(package.weights.at(parameter.name).view);
  }
  return weights;
}

class Comparison {
 public:
  Comparison(const Program& before, const Program& after, EntryDiff& entry)
      : before_(before), after_(after), entry_(entry) {
    pair_kernels();
    find_modules();
    for (Change& change : entry_.changes) change.is_tuning = is_tuning(change);
  }

  /// All but the weights' values and the tuning.
  Lines structure(size_t most_changes) const {
    Lines lines;
    const auto note = [&](std::string_view what, const Lines& a, const Lines& b) {
      const auto only_in = [](Lines own, const Lines& other) {
        std::erase_if(own, [&](const std::string& item) { return contains(other, item); });
        return own.empty() ? "none" : within(own, kWidth / 2);
      };
      if (a == b) return;
      const bool is_reordered = std::ranges::is_permutation(a, b);
      lines.push_back(
          text("{}: {}", what,
               is_reordered ? "in another order" : only_in(a, b) + " => " + only_in(b, a)));
    };
    note("Target", {before_.target.arch()}, {after_.target.arch()});
    note("Inputs", inputs_of(before_.signature), inputs_of(after_.signature));
    note("Results", results_of(before_.signature), results_of(after_.signature));
    for (const auto& [what, paths] : modules_)
      lines.push_back(text("{} {}: {}", what, paths.size() == 1 ? "module" : "modules",
                           within(fold_paths(paths), kWidth)));
    const Lines kernels = describe_changes(false, most_changes);
    if (!kernels.empty()) lines.emplace_back("Kernels:");
    lines.insert(lines.end(), kernels.begin(), kernels.end());
    if (host_steps(typical_steps(before_.steps)) != host_steps(typical_steps(after_.steps)))
      lines.emplace_back("The host reads, checks or branches on other values.");
    if (lines.empty()) lines = rewired();
    if (lines.empty() && before_.arena_bytes == after_.arena_bytes) return lines;

    const Report &a = entry_.before, &b = entry_.after;
    lines.push_back(text("A call: launches {}, bytes {}, FLOPs {}",
                         became(std::ssize(a.kernels), std::ssize(b.kernels), ""),
                         became(a.total(&Kernel::bytes), b.total(&Kernel::bytes), "B"),
                         became(a.total(&Kernel::flops), b.total(&Kernel::flops), "")));
    lines.push_back(
        text("Memory: weights {}, state {}, arena {}", became(a.weight_bytes, b.weight_bytes, "B"),
             became(a.state_bytes, b.state_bytes, "B"), became(a.arena_bytes, b.arena_bytes, "B")));
    return lines;
  }

  /// Each kernel that was tuned otherwise.
  Lines tuning(size_t most_changes) const { return describe_changes(true, most_changes); }

 private:
  const Kernel& old(const Change& change) const { return entry_.before.kernels[change.before]; }
  const Kernel& renewed(const Change& change) const { return entry_.after.kernels[change.after]; }

  /// Equal kernels cancel, those of one module first. The others pair up by what they are for.
  void pair_kernels() {
    std::vector<int> left = sequence(entry_.before.kernels.size()),
                     right = sequence(entry_.after.kernels.size());
    const auto match = [&](bool differ,
                           const std::function<std::string(const Report&, const Kernel&)>& key) {
      std::map<std::string, std::deque<int>> waiting;
      for (const int i : right) waiting[key(entry_.after, entry_.after.kernels[i])].push_back(i);
      std::erase_if(left, [&](int i) {
        std::deque<int>& partners = waiting[key(entry_.before, entry_.before.kernels[i])];
        if (partners.empty()) return false;
        if (differ) entry_.changes.push_back({i, partners.front()});
        std::erase(right, partners.front());
        partners.pop_front();
        return true;
      });
    };
    match(false, [](const Report& in, const Kernel& k) {
      return join(k.main_modules()) + essence(in, k);
    });
    match(false, essence);
    match(true, [](const Report&, const Kernel& k) { return join(k.main_modules()) + work_of(k); });
    match(true,
          [](const Report&, const Kernel& k) { return join(k.main_modules()) + k.about.kind; });
    match(true,
          [](const Report&, const Kernel& k) { return k.main_site().module + " " + k.about.kind; });
    for (const int i : left) entry_.changes.push_back({i, -1});
    for (const int i : right) entry_.changes.push_back({-1, i});
    std::ranges::stable_sort(entry_.changes, {},
                             [](const Change& c) { return c.before >= 0 ? c.before : c.after; });
  }

  Lines modules_in(const Change& change) const {
    Lines paths;
    for (const Kernel* kernel : {change.before < 0 ? nullptr : &old(change),
                                 change.after < 0 ? nullptr : &renewed(change)}) {
      if (kernel == nullptr) continue;
      for (const program::Site& site : kernel->about.sites) push_unique(paths, site.module);
    }
    return paths;
  }

  /// A kernel may span modules, so the outline says which of them is the cause.
  void find_modules() {
    std::map<std::string, std::pair<std::string, std::string>> digests;
    for (const auto& [path, digest] : before_.outline.modules) digests[path].first = digest;
    for (const auto& [path, digest] : after_.outline.modules) digests[path].second = digest;
    std::set<std::string> touched;
    for (const Change& change : entry_.changes) {
      for (const std::string& path : modules_in(change)) touched.insert(path);
    }
    for (const auto& [path, sides] : digests) {
      const auto& [a, b] = sides;
      if (a == b || (!a.empty() && !b.empty() && !touched.contains(path))) continue;
      modules_[a.empty() ? "Added" : b.empty() ? "Removed" : "Changed"].push_back(path);
      causes_.insert(path);
    }
  }

  Lines causes_in(const Change& change) const {
    Lines paths = modules_in(change);
    std::erase_if(paths, [&](const std::string& path) { return !causes_.contains(path); });
    return paths;
  }

  bool is_tuning(const Change& change) const {
    if (change.before < 0 || change.after < 0 || before_.target.arch() != after_.target.arch())
      return false;
    const Kernel &a = old(change), &b = renewed(change);
    const bool chose = a.about.tile != b.about.tile || a.about.tuned || b.about.tuned;
    return chose && work_of(a) == work_of(b) && causes_in(change).empty();
  }

  /// A heading and the details.
  std::pair<std::string, std::string> describe_change(const Change& change) const {
    if (change.before < 0 || change.after < 0) {
      const Kernel& only = change.before < 0 ? renewed(change) : old(change);
      return {text("{} {}", change.before < 0 ? '+' : '-', only.name),
              text("dtypes {}; bytes {}", only.types(),
                   quantity(static_cast<double>(only.bytes), "B"))};
    }
    const Kernel &a = old(change), &b = renewed(change);
    const std::string tiles = "tile " + became(a.about.tile, b.about.tile);
    if (change.is_tuning) return {"~ " + b.name, tiles};
    Lines details = {"dtypes " + became(text("[{}]", a.types()), text("[{}]", b.types())),
                     "bytes " + became(a.bytes, b.bytes, "B")};
    if (a.about.shape != b.about.shape)
      details.push_back("shape " + became(a.about.shape, b.about.shape));
    if (work_of(a) == work_of(b))
      details.push_back(a.about.tile == b.about.tile ? "other code" : tiles);
    return {"~ " + (a.name == b.name ? a.name : became(a.name, b.name)), join(details, "; ")};
  }

  /// Changes that read alike are one, and those of the changed modules come first.
  Lines describe_changes(bool of_tuning, size_t most) const {
    struct Alike {
      std::pair<std::string, std::string> words;
      Lines modules = {};
      size_t count = 0;
    };
    std::vector<Alike> groups;
    for (const Change& change : entry_.changes) {
      if (change.is_tuning != of_tuning) continue;
      const auto words = describe_change(change);
      auto group = std::ranges::find(groups, words, &Alike::words);
      if (group == groups.end()) group = groups.insert(group, {words});
      const Lines paths = !causes_.empty()   ? causes_in(change)
                          : change.after < 0 ? old(change).main_modules()
                                             : renewed(change).main_modules();
      group->modules.insert(group->modules.end(), paths.begin(), paths.end());
      ++group->count;
    }
    std::ranges::stable_partition(groups,
                                  [](const Alike& group) { return !group.modules.empty(); });
    Lines lines;
    for (const auto& [words, modules, count] :
         std::span(groups).first(std::min(most, groups.size()))) {
      lines.push_back(
          text("  {}{}{}", words.first, count > 1 ? text(", {} times", count) : "",
               modules.empty() ? "" : " in " + within(fold_paths(modules), kWidth / 2)));
      lines.push_back("      " + words.second);
    }
    if (groups.size() > most) lines.push_back(text("  and {} more", groups.size() - most));
    return lines;
  }

  /// For programs of the same kernels.
  Lines rewired() const {
    const Lines a = wiring_of(entry_.before), b = wiring_of(entry_.after);
    for (size_t i = 0; i < a.size(); ++i) {
      const Kernel& kernel = entry_.after.kernels[i];
      if (a[i] == b[i] && work_of(entry_.before.kernels[i]) == work_of(kernel)) continue;
      return {text("The same kernels are connected in another way, from {} in {} on.", kernel.name,
                   within(modules_of({&kernel}), kWidth / 2))};
    }
    return {};
  }

  const Program &before_, &after_;
  EntryDiff& entry_;
  std::map<std::string_view, Lines> modules_;  ///< By what happened to them.
  std::set<std::string> causes_;
};

}  // namespace

Diff diff(const Package& before, const Package& after) {
  Diff found;
  Lines& lines = found.findings;
  const auto names = [](const Package& package) {
    return mapped(package.entries, [](const auto& entry) { return entry.first; });
  };
  if (names(before) != names(after))
    lines.push_back("Entry points: " + became(join(names(before)), join(names(after))));
  const size_t most = std::max<size_t>(kMostChangesShown / (2 * before.entries.size() - 1), 1);

  Lines tuning;
  std::set<std::string> weights, other_weights;
  for (const auto& [name, a] : before.entries) {
    const auto twin =
        std::ranges::find(after.entries, name, &std::pair<std::string, Program>::first);
    if (twin == after.entries.end()) continue;
    const Program& b = twin->second;
    const Comparison comparison(
        a, b, found.entries.emplace_back(EntryDiff{name, explain(a), explain(b)}));
    const Lines structure = comparison.structure(most), tiles = comparison.tuning(most);
    if (!structure.empty() && before.entries.size() > 1) lines.push_back(text("In {}:", name));
    lines.insert(lines.end(), structure.begin(), structure.end());
    tuning.insert(tuning.end(), tiles.begin(), tiles.end());

    const Weights others = weights_of(after, b);
    for (const auto& [key, contents] : weights_of(before, a)) {
      const auto other = others.find(key);
      if (other == others.end() || other->second.size() != contents.size()) continue;
      weights.insert(key.first);
      if (other->second != contents) other_weights.insert(key.first);
    }
  }

  // Beside a change of structure these are only counted, so that they do not bury it.
  const bool is_alike = lines.empty();
  if (is_alike && (!other_weights.empty() || !tuning.empty())) {
    lines.push_back(text("The structure is the same. Only {} differ.",
                         tuning.empty()          ? "weights"
                         : other_weights.empty() ? "tuning choices"
                                                 : "weights and tuning choices"));
  }
  if (!other_weights.empty()) {
    const Lines paths = fold_paths({other_weights.begin(), other_weights.end()});
    lines.push_back(text("Weights: other values in {} of {}{}", other_weights.size(),
                         weights.size(), is_alike ? ": " + within(paths, kWidth) : ""));
  }
  if (!tuning.empty()) {
    size_t count = 0;
    for (const EntryDiff& entry : found.entries)
      count += std::ranges::count(entry.changes, true, &Change::is_tuning);
    lines.push_back(text("Tuning: other tiles in {}", counted(count, "launch", "launches")));
    if (is_alike) lines.insert(lines.end(), tuning.begin(), tuning.end());
  }
  return found;
}

Diff diff(const std::string& before, const std::string& after) {
  const Package first = program::read_package(before);
  Diff found = diff(first, program::read_package(after));
  found.title = text("{} => {}", before, after);
  for (EntryDiff& entry : found.entries)
    std::tie(entry.before.title, entry.after.title) = std::tie(before, after);
  return found;
}

std::string to_text(const Diff& diff) {
  if (diff.findings.empty()) return "The structure, the weights and the tuning are the same.\n";
  return join(mapped(diff.findings, printable), "\n") + "\n";
}

}  // namespace flyback::report

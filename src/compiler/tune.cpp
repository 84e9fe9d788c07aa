#include "compiler/tune.h"

#include <charconv>
#include <random>

#include "base/util.h"
#include "compiler/contests.h"
#include "runtime/instance.h"

namespace flyback::compiler {
namespace {

using program::Operand;

constexpr double kStretchSeconds = 4e-4;
constexpr size_t kLongestStretch = 128;
constexpr int64_t kMostNoise = 256 << 20;

/// Reads as small finite numbers in every floating type. A chip that is short of power runs faster
/// on uniform data, and would rank candidates differently.
std::string_view noise() {
  static const std::string bytes = [] {
    std::vector<uint16_t> halves(2 << 20);
    std::ranges::generate(
        halves, [random = std::minstd_rand()]() mutable { return (random() & 0x81ff) | 0x3c00; });
    return std::string(reinterpret_cast<const char*>(halves.data()), halves.size() * 2);
  }();
  return bytes;
}

class Tuner {
 public:
  Tuner(const schedule::Schedule& plan, Choices& choices, runtime::Device& device)
      : plan_(plan), choices_(choices), device_(device) {}

  /// The kernels around the class's first, up to a step that the host must make.
  std::vector<size_t> stretch_around(const Choices::Class& group) const {
    const size_t first = group.kernels[0];
    const auto runs = [&](size_t kernel) {
      return kernel < plan_.kernels.size() && !choices_.candidates(kernel).empty();
    };
    std::vector<size_t> stretch = {first};
    if (seconds(first) > kStretchSeconds / 16) return {first, first, first, first};
    for (size_t kernel = first - 1; stretch.size() < 3 && runs(kernel); --kernel)
      stretch.insert(stretch.begin(), kernel);
    double total = 0;
    for (size_t kernel = first + 1;
         runs(kernel) && total < kStretchSeconds && stretch.size() < kLongestStretch; ++kernel) {
      if (kernel > group.kernels.back() + 2) break;
      stretch.push_back(kernel);
      total += seconds(kernel);
    }
    return stretch;
  }

  double seconds(size_t kernel) const { return choices_.candidates(kernel)[0].seconds; }

  void want(size_t kernel, size_t candidate) {
    const codegen::Generated& generated = choices_.generated(kernel, candidate);
    if (loaded_.try_emplace(generated.source).second)
      codes_.push_back({generated.name, generated.source});
  }

  void build(const Toolchain& toolchain) {
    const std::vector<std::string> warnings = toolchain.build(codes_);
    for (size_t i = 0; i < codes_.size(); ++i) {
      loaded_[codes_[i].source] = device_.load(codes_[i], choices_.target);
      if (!warnings[i].empty()) warned_.push_back(codes_[i].source);
    }
  }

  /// Whether ptxas says that it spills registers or serialises its `wgmma`s.
  bool is_warned_of(size_t kernel, size_t candidate) {
    return contains(warned_, choices_.generated(kernel, candidate).source);
  }

  /// The time of the stretch, with the choices as they now stand.
  double time(const std::vector<size_t>& stretch) {
    const auto dispatches = mapped(stretch, [&](size_t kernel) {
      const codegen::Generated& generated = choices_.generated(kernel, choices_.chosen(kernel));
      runtime::Dispatch dispatch{loaded_.at(generated.source).get()};
      runtime::prepare(
          launch_of(plan_, generated), device_, &Expr::hint,
          [&](const Operand& operand) { return address_of(operand); }, dispatch);
      return dispatch;
    });
    const std::unique_ptr<runtime::Replay> replay = device_.make_replay(choices_.target, {});
    const auto run = [&](int times) {
      return device_.time([&] {
        for (int i = 0; i < times; ++i) replay->run(dispatches, nullptr);
      }) / times;
    };
    run(1);
    const int times = std::clamp(static_cast<int>(1e-3 / run(1)), 2, 16);
    return std::min({run(times), run(times), run(times)});
  }

 private:
  uint64_t address_of(const Operand& operand) {
    const Signature& signature = plan_.module.signature;
    if (operand.kind == Operand::Kind::Parameter &&
        signature.parameters[operand.index].is_by_value())
      return 0;
    runtime::Memory& memory = memory_[{operand.kind, operand.index}];
    if (!memory) {
      const TensorSpec* spec =
          operand.kind == Operand::Kind::Parameter ? &signature.parameters[operand.index].spec
          : operand.kind == Operand::Kind::Output  ? &signature.outputs[operand.index]
                                                   : nullptr;
      const Expr bytes = spec != nullptr                        ? spec->bytes()
                         : operand.kind == Operand::Kind::Arena ? plan_.memory.arena_bytes
                                                                : operand.value + 4;
      memory = device_.allocate(bytes.hint(), 1);
      const bool is_mask = spec != nullptr && spec->dtype == DType::Bool;
      const auto filled = static_cast<size_t>(is_mask ? 0 : std::min(bytes.hint(), kMostNoise));
      for (size_t at = 0; at < filled; at += noise().size())
        device_.upload(static_cast<char*>(memory.get()) + at, noise().substr(0, filled - at));
    }
    return reinterpret_cast<uint64_t>(memory.get()) +
           (operand.kind == Operand::Kind::Arena ? operand.value.hint() : 0);
  }

  const schedule::Schedule& plan_;
  Choices& choices_;
  runtime::Device& device_;
  std::vector<program::Code> codes_;
  std::map<std::string, runtime::Memory> loaded_;
  std::vector<std::string> warned_;
  std::map<std::pair<Operand::Kind, int>, runtime::Memory> memory_;
};

/// Times the leader's candidates, and leaves it with the fastest. Returns a report.
std::string hold(const Contest& contest, Choices& choices, Tuner& tuner) {
  Choices::Class& group = *contest.leader;
  const size_t first = group.kernels[0];
  const std::vector<size_t> stretch = tuner.stretch_around(group);
  std::vector<std::pair<bool, double>> times;  // Those that ptxas warns of rank last.
  std::string report = text("{}, {} times, in a stretch of {}\n", choices.generated(first, 0).name,
                            group.kernels.size(), stretch.size());
  for (group.chosen = 0; group.chosen < contest.candidates; ++group.chosen) {
    const auto [is_warned_of, seconds] =
        times.emplace_back(tuner.is_warned_of(first, group.chosen), tuner.time(stretch));
    report +=
        text("  {:8.1f} us  (model {:.1f} each)  {}{}\n", seconds * 1e6,
             choices.candidates(first)[group.chosen].seconds * 1e6,
             choices.generated(first, group.chosen).tile, is_warned_of ? "  (ptxas warns)" : "");
  }
  group.chosen = std::ranges::min_element(times) - times.begin();
  return report;
}

}  // namespace

void tune(const schedule::Schedule& plan, Choices& choices, const Toolchain& toolchain,
          runtime::Device& device, int budget, const Log& log) {
  const Cache cache = toolchain.cache();
  const auto key_of = [&](const Contest& contest) {
    std::string key = text("tuning for {} on {} with {}", choices.target.arch(),
                           device.target().arch(), device.target().processors);
    for (size_t i = 0; i < contest.candidates; ++i) {
      const codegen::Generated& generated = choices.generated(contest.leader->kernels[0], i);
      key += text("{}{}", generated.source, generated.blocks.hint());
    }
    return key;
  };
  const std::vector<Contest> contests = plan_contests(plan, choices, budget);
  std::vector<Contest> open;
  for (const Contest& contest : contests) {
    const std::vector<Bytes> known = cache.find(key_of(contest));
    if (known.empty()) open.push_back(contest);
    for (const Bytes& number : known)
      std::from_chars(number.view.begin(), number.view.end(), contest.leader->chosen);
  }
  if (!open.empty()) {
    Tuner tuner(plan, choices, device);
    for (const Choices::Class& group : choices.classes) tuner.want(group.kernels[0], group.chosen);
    for (const Contest& contest : open) {
      for (size_t i = 0; i < contest.candidates; ++i) tuner.want(contest.leader->kernels[0], i);
    }
    tuner.build(toolchain);
    for (const Contest& contest : open) {
      const std::string report = hold(contest, choices, tuner);
      cache.store(key_of(contest), {Bytes::own(std::to_string(contest.leader->chosen))});
      if (log) log("tuning", report);
    }
  }
  if (!open.empty()) device.synchronize();  // Only that unloads the candidates.
  for (const Contest& contest : contests) {
    contest.leader->is_tuned = true;
    for (Choices::Class* follower : contest.followers)
      follower->chosen = contest.leader->chosen, follower->is_tuned = true;
  }
}

}  // namespace flyback::compiler

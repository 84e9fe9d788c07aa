#include "compiler/contests.h"

#include "base/util.h"

namespace flyback::compiler {
namespace {

constexpr size_t kMostTimed = 10;
/// Candidates that the model puts further behind than this are not timed.
constexpr double kWorstTimed = 1.6;
/// A rival must promise at least this share of what an even spread of the budget would.
constexpr double kLeastPromise = 0.15;

/// Equal for kernels whose candidates are the same, in the same order.
std::string likeness_of(const schedule::Schedule& plan, Choices& choices, size_t kernel) {
  std::string likeness = codegen::flops(plan.module, plan.kernels[kernel]).str();
  for (size_t i = 0; i < std::min(choices.candidates(kernel).size(), kMostTimed); ++i) {
    const codegen::Generated& generated = choices.generated(kernel, i);
    likeness += text(", {} in {}", generated.tile, generated.blocks);
  }
  return likeness;
}

}  // namespace

std::vector<Contest> plan_contests(const schedule::Schedule& plan, Choices& choices, int budget) {
  const auto seconds_of = [&](const Choices::Class* group) {
    return choices.candidates(group->kernels[0])[0].seconds *
           static_cast<double>(group->kernels.size());
  };
  std::vector<Choices::Class*> classes;
  double total = 0;
  for (Choices::Class& group : choices.classes) total += seconds_of(classes.emplace_back(&group));
  std::ranges::stable_sort(classes, std::greater(), seconds_of);
  const double least = kLeastPromise * total / budget;

  std::vector<Contest> contests;
  std::map<std::string, size_t> by_likeness;
  for (Choices::Class* group : classes) {
    if (seconds_of(group) < least) break;
    if (!choices.candidates(group->kernels[0])[0].can_be_timed) continue;
    const auto [known, is_new] =
        by_likeness.try_emplace(likeness_of(plan, choices, group->kernels[0]), contests.size());
    if (is_new) contests.push_back({group});
    if (!is_new) contests[known->second].followers.push_back(group);
    contests[known->second].seconds += seconds_of(group);
  }

  // The n-th rival is the best so far about once in n times, and then gains a share of the time.
  const auto promise = [&](const Contest& contest) {
    const std::vector<codegen::Candidate>& ranked = choices.candidates(contest.leader->kernels[0]);
    const bool has_more = contest.candidates < std::min(ranked.size(), kMostTimed) &&
                          ranked[contest.candidates].seconds < kWorstTimed * ranked[0].seconds;
    return has_more ? contest.seconds / static_cast<double>(contest.candidates) : 0;
  };
  for (int spent = 0; spent < budget && !contests.empty(); ++spent) {
    Contest& best = *std::ranges::max_element(contests, {}, promise);
    if (promise(best) < least) break;
    ++best.candidates;
  }
  std::erase_if(contests, [](const Contest& contest) { return contest.candidates == 1; });
  return contests;
}

}  // namespace flyback::compiler

#include "compiler/step_tree.h"

namespace flyback::compiler {

void StepTree::add(program::Step step, Expr condition) {
  std::vector<program::Step>& steps = open_.empty() ? steps_ : open_.back().loop.steps;
  if (condition == 1 || (!open_.empty() && condition == open_.back().condition))
    return steps.push_back(std::move(step));
  auto* branch = steps.empty() ? nullptr : std::get_if<program::Branch>(&steps.back());
  if (branch == nullptr || (branch->condition != condition && branch->condition != 1 - condition) ||
      (branch->condition == condition && !branch->otherwise.empty())) {
    branch = &std::get<program::Branch>(steps.emplace_back(program::Branch{condition}));
  }
  (branch->condition == condition ? branch->then : branch->otherwise).push_back(std::move(step));
}

void StepTree::open_loop(Expr counter, Expr turns, Expr condition) {
  open_.push_back({{counter, turns}, condition});
}

void StepTree::close_loop(Expr stops) {
  OpenLoop closed = std::move(open_.back());
  open_.pop_back();
  closed.loop.stops = stops;
  add(std::move(closed.loop), closed.condition);
}

}  // namespace flyback::compiler

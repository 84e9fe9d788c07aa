#include "compiler/variants.h"

#include "base/util.h"

namespace flyback::compiler {
namespace {

using program::Launch;
using program::Step;

void for_each_step(std::vector<Step>& steps, const std::function<void(Step&)>& visit) {
  for (Step& step : steps) {
    visit(step);
    if (auto* branch = std::get_if<program::Branch>(&step)) {
      for_each_step(branch->then, visit);
      for_each_step(branch->otherwise, visit);
    }
    if (auto* loop = std::get_if<program::Loop>(&step)) for_each_step(loop->steps, visit);
  }
}

std::vector<Expr*> formulas_of(Launch& launch) {
  std::vector<Expr*> found = {&launch.blocks, &launch.provenance.bytes, &launch.provenance.flops};
  for (program::Operand& operand : launch.operands) found.push_back(&operand.value);
  for (program::Access& access : launch.provenance.accesses)
    found.insert(found.end(), {&access.place.value, &access.elements});
  for (program::TensorMap& map : launch.maps) {
    found.insert(found.end(), {&map.base.value, &map.offset});
    for (Shape* formulas : {&map.sizes, &map.strides}) {
      for (Expr& formula : *formulas) found.push_back(&formula);
    }
  }
  return found;
}

}  // namespace

void restate(program::Program& program, const Signature& signature) {
  std::map<std::string, Expr> by_name;
  for (const Expr size : signature.sizes()) by_name[size->name] = size;
  const auto rename = [&](Expr& formula) {
    formula = substitute(formula, [&](Expr size) {
      return by_name.contains(size->name) ? by_name[size->name] : size;
    });
  };
  program.signature = signature;
  rename(program.arena_bytes);
  for_each_step(program.steps, [&](Step& step) {
    std::visit(Overloaded{[&](Launch& launch) {
                            for (Expr* formula : formulas_of(launch)) rename(*formula);
                          },
                          [&](program::Read& read) { rename(read.source.value); },
                          [&](program::Loop& loop) { rename(loop.turns); },
                          [&](auto& other) { rename(other.condition); }},
               step);
  });
}

program::Program add_variant(program::Program rest, Expr condition, program::Program variant) {
  const std::vector<int> places = mapped(variant.codes, [&](const program::Code& code) {
    auto known = std::ranges::find(rest.codes, code.source, &program::Code::source);
    if (known == rest.codes.end()) known = rest.codes.insert(known, code);
    return static_cast<int>(known - rest.codes.begin());
  });
  for_each_step(variant.steps, [&](Step& step) {
    if (auto* launch = std::get_if<Launch>(&step)) launch->code = places[launch->code];
  });
  rest.arena_bytes = max(rest.arena_bytes, variant.arena_bytes);
  rest.steps = {program::Branch{condition, std::move(variant.steps), std::move(rest.steps), true}};
  return rest;
}

}  // namespace flyback::compiler

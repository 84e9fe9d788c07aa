// What a program remembers of its model and of the compiler's decisions, for reports to show.
#pragma once

#include "program/program.h"
#include "rewrite/passes.h"
#include "schedule/schedule.h"

namespace flyback::compiler {

/// All that the schedule says of its `index`-th kernel.
program::Provenance provenance_of(const schedule::Schedule& plan, size_t index,
                                  const Target& target);

/// Why the `index`-th kernel is not part of the one before it. It reads the schedule's rules off
/// the finished kernels, so a new rule there needs its reason here.
std::string_view boundary_before(const schedule::Schedule& plan, size_t index,
                                 const Target& target);

/// Adds what only the graphs know: the outline, the heavy operators, and the passes' remarks.
void annotate(program::Program& program, const graph::Graph& imported,
              const rewrite::Frozen& rewritten, const std::vector<rewrite::Remark>& remarks);

}  // namespace flyback::compiler

// What a program remembers of its model and of the compiler's decisions, for reports to show.
#pragma once

#include "program/program.h"
#include "schedule/schedule.h"
#include "select/select.h"

namespace flyback::compiler {

/// All that the schedule says of its `index`-th kernel.
program::Provenance provenance_of(const schedule::Schedule& plan, size_t index);

/// Marks the heavy operators of a variant's program, and gives each remark to the launches that
/// its operator became.
void annotate(program::Program& program, const graph::Graph& selected,
              const std::vector<rewrite::Remark>& remarks);
program::Outline outline_of(const graph::Graph& imported, const Signature& main,
                            const graph::Graph& packer);

}  // namespace flyback::compiler

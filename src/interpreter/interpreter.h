// Runs a stage's result as it stands, slowly and in host memory, whatever target it is for. So
// tests check the values of a GPU's graphs and schedules without a GPU.
//
// Each makes a program whose launches are closures, so the runtime checks the arguments, chooses
// the variant, reads sizes and lays out the arena as it always does.
#pragma once

#include "compiler/compile.h"

namespace flyback::interpreter {

/// Both are for `compiler::Options::back_end`.
program::Program of_graph(const graph::Graph& graph, const compiler::Options& options);
/// Its launches also throw if they reach outside a buffer, or if two threads race.
program::Program of_schedule(const graph::Graph& graph, const compiler::Options& options);

/// The only device that runs those programs.
runtime::Device& device();

}  // namespace flyback::interpreter

// Turns each scheduled kernel into source code, and all that is needed to launch it.
#pragma once

#include "codegen/printer.h"
#include "program/program.h"
#include "schedule/schedule.h"

namespace flyback::codegen {

/// A tensor map, whose `base` is still to be found for `buffer`.
struct MappedBuffer {
  BufferId buffer;
  program::TensorMap map;
};

struct Generated {
  std::string name, source;
  std::vector<MappedBuffer> maps;
  std::vector<Argument> arguments;
  Expr blocks = 1;
  int threads = 1, scratch_bytes = 0;
  std::string tile;                  ///< The choices made, for people.
  std::vector<std::string> remarks;  ///< On the slow paths in it.
  /// It indexes with 32 bits, which is only right while these stay within `kLargestNarrowIndex`.
  std::vector<Expr> magnitudes;
  /// If it has magnitudes, the source with 64-bit indices, for the same arguments.
  std::string wide_source;
};

/// One way to run a kernel.
struct Candidate {
  double seconds;  ///< As the model estimates it, at the hints.
  std::function<Generated()> generate;
  bool can_be_timed = true;  ///< Else its work depends on data, which the tuner does not have.
};

/// The best first. They refer to the module and the kernel.
std::vector<Candidate> candidates(loops::Module& module, const schedule::Kernel& kernel,
                                  const Target& target);

/// What an emitter needs for one kernel.
struct Job {
  loops::Module& module;
  const schedule::Kernel& kernel;
  Target target;

  /// A C identifier made of the kernel's operators and sizes.
  std::string name() const;
};

/// The bytes that the kernel must move, and its multiplications and additions in heavy primitives.
Expr bytes_moved(const loops::Module& module, const schedule::Kernel& kernel);
Expr flops(const loops::Module& module, const schedule::Kernel& kernel);

/// A quantized GEMM's zero point, scale and offset, with 0, 1 and 0 for those that it lacks.
std::vector<Scalar> quant_params(loops::Pool& pool, Scalar gemm);

/// Wraps the printer's code into a whole file that includes `header`. `entry` follows the
/// namespace.
Generated assemble(const Job& job, const Printer& printer, std::string_view header,
                   const std::string& entry, int tensor_maps = 0);

}  // namespace flyback::codegen

// Turns generated source into machine code: with NVRTC for a GPU, and the system's compiler for a
// CPU.
#pragma once

#include <span>

#include "compiler/cache.h"
#include "program/program.h"

namespace flyback::compiler {

class Toolchain {
 public:
  static std::unique_ptr<Toolchain> for_target(const Target& target);
  virtual ~Toolchain() = default;

  /// For whatever depends on this compiler, its target and options, and the kernel templates.
  Cache cache() const;
  /// Fills in the binaries, in parallel, from the cache where it has them. Returns for each what
  /// the compiler warns of that makes it slow, which is mostly nothing.
  std::vector<std::string> build(std::span<program::Code> codes) const;

 protected:
  struct Built {
    std::string binary, ptx = {}, warnings = {};
  };
  /// Its version and options, which are part of each cache key.
  virtual std::string identity() const = 0;
  virtual Built compile(const std::string& source) const = 0;
};

std::unique_ptr<Toolchain> nvrtc_toolchain(const Target& target);
std::unique_ptr<Toolchain> system_toolchain(const Target& target);

/// Makes the search for NVRTC look in this Python environment's packages too.
void add_package_folder(const std::string& folder);

}  // namespace flyback::compiler

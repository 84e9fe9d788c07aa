#include "compiler/toolchain.h"

#include "base/parallel.h"
#include "base/progress.h"
#include "codegen/kernel_sources.h"

namespace flyback::compiler {

std::unique_ptr<Toolchain> Toolchain::for_target(const Target& target) {
  return target.is_cuda() ? nvrtc_toolchain(target) : system_toolchain(target);
}

Cache Toolchain::cache() const {
  std::string scope = identity();
  for (const EmbeddedFile& header : codegen::kernel_sources()) scope += header.content;
  return Cache(scope);
}

std::vector<std::string> Toolchain::build(std::span<program::Code> codes) const {
  Progress progress("compiling kernels", codes.size());
  const Cache known = cache();
  std::vector<std::string> warnings(codes.size());
  parallel_for(codes.size(), [&](size_t index) {
    program::Code& code = codes[index];
    std::vector<Bytes> parts = known.find(code.source);
    if (parts.size() < 2) {
      Built built = compile(code.source);
      parts = {Bytes::own(std::move(built.binary)), Bytes::own(std::move(built.ptx))};
      if (!built.warnings.empty()) parts.push_back(Bytes::own(std::move(built.warnings)));
      known.store(code.source, parts);
    }
    code.binary = parts[0];
    code.ptx = parts[1];
    if (parts.size() > 2) warnings[index] = parts[2].view;
    progress.advance();
  });
  return warnings;
}

}  // namespace flyback::compiler

#pragma once

#include <span>
#include <string_view>

namespace flyback {

/// A source file that the build has put into the program. Both texts end with a null character.
struct EmbeddedFile {
  std::string_view name, content;
};

using EmbeddedFiles = std::span<const EmbeddedFile>;

}  // namespace flyback

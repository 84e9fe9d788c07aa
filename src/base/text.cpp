#define FMT_HEADER_ONLY  // Here alone, so that no other file has to parse the library's
                         // definitions.
#include "base/text.h"

namespace flyback {

std::string detail::format_packed(std::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

}  // namespace flyback

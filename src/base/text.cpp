#define FMT_HEADER_ONLY  // Here alone, so that no other file has to parse the library's
                         // definitions.
#include "base/text.h"

#include <ranges>

namespace flyback {

std::string detail::format_packed(std::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

}  // namespace flyback

std::vector<std::string> flyback::words_of(std::string_view list) {
  std::vector<std::string> words;
  for (const auto word : std::views::split(list, ' ')) words.emplace_back(word.begin(), word.end());
  return words;
}

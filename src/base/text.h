// Text formatting. Anything with a `str()` member, or a free `name_of`, formats as itself.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <vector>

namespace flyback {
namespace detail {

std::string format_packed(std::string_view pattern, fmt::format_args arguments);

template <class T>
decltype(auto) printable(const T& value) {
  if constexpr (requires { value.str(); }) {
    return value.str();
  } else if constexpr (requires { name_of(value); }) {
    return name_of(value);
  } else {
    return (value);
  }
}

}  // namespace detail

/// `fmt::format`, with the formatting engine compiled once rather than in every file.
template <class... Arguments>
std::string text(std::string_view pattern, const Arguments&... arguments) {
  return [&](const auto&... plain) {
    return detail::format_packed(pattern, fmt::make_format_args(plain...));
  }(detail::printable(arguments)...);
}

/// What stands between the spaces.
std::vector<std::string> words_of(std::string_view list);

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string joined;
  bool first = true;
  for (const auto& item : items) {
    if (!first) joined += separator;
    if constexpr (std::is_convertible_v<decltype(detail::printable(item)), std::string_view>) {
      joined += detail::printable(item);
    } else {
      joined += text("{}", item);
    }
    first = false;
  }
  return joined;
}

}  // namespace flyback

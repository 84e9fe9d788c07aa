#include "base/json.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/limits.h"

namespace flyback {

Json parse_json(std::string_view source) {
  if (source.size() > limits::kJsonBytes)
    fail("its JSON is longer than the limit of {} MiB", limits::kJsonBytes >> 20);
  // The library would take this for the end of the text.
  if (source.find('\0') != std::string_view::npos) fail("its JSON is damaged");
  int depth = 0;
  size_t values = 0;
  for (size_t i = 0; i < source.size(); ++i) {
    switch (source[i]) {
      case '"':
        for (++i; i < source.size() && source[i] != '"'; ++i) {
          if (source[i] == '\\') ++i;
        }
        break;
      case ']':
      case '}': --depth; break;
      case '[':
      case '{':
        if (++depth > limits::kJsonDepth)
          fail("its JSON nests deeper than the limit of {} levels", limits::kJsonDepth);
        [[fallthrough]];
      case ',':
        if (++values > limits::kJsonValues)
          fail("its JSON has more values than the limit of {}", limits::kJsonValues);
        break;
      default: break;
    }
  }
  return Json::parse(source);
}

}  // namespace flyback

#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace flyback {

/// Refuses text that is past the limits before it builds anything. Malformed text throws the
/// library's own exception.
nlohmann::json parse_json(std::string_view source);

}  // namespace flyback

#pragma once

#include <string>
#include <string_view>

namespace flyback {

/// A 128-bit content hash in hexadecimal, for cache keys and checksums.
std::string digest(std::string_view bytes);

}  // namespace flyback

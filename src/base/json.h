#pragma once

#include <concepts>
#include <nlohmann/json_fwd.hpp>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace flyback {

template <class T, class = void>
struct CheckedConversion : nlohmann::adl_serializer<T> {};

/// The library would take 1.5 for an integer, wrap one that is too large, and do anything at all
/// with 1e300.
template <std::integral T>
  requires(!std::same_as<T, bool>)
struct CheckedConversion<T> : nlohmann::adl_serializer<T> {
  static void from_json(const auto& from, T& value) {
    const auto take = [&](const auto* held) {
      if (held == nullptr || !std::in_range<T>(*held)) return false;
      value = static_cast<T>(*held);
      return true;
    };
    if (from.is_number_unsigned() ? take(from.template get_ptr<const uint64_t*>())
                                  : take(from.template get_ptr<const int64_t*>()))
      return;
    fail("the JSON has {} in place of an integer of {} bits",
         from.is_number() ? from.dump() : from.type_name(), 8 * sizeof(T));
  }
};

/// What every file is read into.
using Json = nlohmann::basic_json<std::map, std::vector, std::string, bool, int64_t, uint64_t,
                                  double, std::allocator, CheckedConversion>;

/// Refuses text that is past the limits before it builds anything. Malformed text throws the
/// library's own exception.
Json parse_json(std::string_view source);

}  // namespace flyback

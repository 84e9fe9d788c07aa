// Errors say whose fault they are: the input's, a gap in Flyback, or a bug in it.
#pragma once

#include <stdexcept>

#include "base/text.h"

namespace flyback {

/// Bad input, or a machine that lacks something.
struct Error : std::runtime_error {
  using runtime_error::runtime_error;
};

/// A valid model that Flyback cannot compile. The backend may run it in eager PyTorch instead.
struct Unsupported : Error {
  using Error::Error;
};

/// Why something cannot be done, as a clause that may follow "since". Empty if it can.
using Refusal = std::string_view;

template <class... Arguments>
[[noreturn]] void fail(std::string_view pattern, const Arguments&... arguments) {
  throw Error(text(pattern, arguments...));
}

template <class... Arguments>
[[noreturn]] void unsupported(std::string_view pattern, const Arguments&... arguments) {
  throw Unsupported(text(pattern, arguments...));
}

/// States an invariant of Flyback's own.
template <class... Arguments>
void ensure(bool holds, std::string_view pattern, const Arguments&... arguments) {
  if (!holds) fail("internal error, please report it: {}", text(pattern, arguments...));
}

}  // namespace flyback

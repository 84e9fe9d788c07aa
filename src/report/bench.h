// Reports of real calls, which may run several programs.
#pragma once

#include "report/report.h"
#include "runtime/instance.h"

namespace flyback::report {

/// Makes one call of a model, and gives this launcher, which may be none, to every `Caller` in it.
using Call = std::function<void(const runtime::Launcher&)>;

/// What one call launches, at its real sizes.
Report trace(const Call& call);

/// The same with times. The calls take about `seconds`, and those that time each kernel as long
/// again. `reset`, if there is one, runs before each call and is not timed.
Report bench(const Call& call, double seconds, const std::function<void()>& reset = {});

/// An entry point of a file, on the inputs in a safetensors file. With none, it makes some up,
/// with the given values for dynamic sizes, and the example's for the others.
Report bench(const std::string& path, std::string_view entry, const std::string& inputs,
             double seconds, const std::map<std::string, int64_t>& sizes = {});

}  // namespace flyback::report

// Calls from Python. Tensors come in by DLPack, and a framework object makes those that go out.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/instance.h"

namespace flyback::python {

namespace nb = nanobind;

/// Keeps the object alive. Any thread may drop the result.
runtime::Memory hold(nb::object object, void* address = nullptr);

/// What this thread's calls give their launches to. Normally none.
runtime::Launcher& current_launcher();

/// Runs the instance, and returns its results in flattened order. `framework` is a
/// `flyback._frameworks.Framework`.
nb::list call(runtime::Instance& instance, const nb::sequence& arguments, nb::handle framework);
/// The same for a GPU's program, with arguments and results in host memory. It waits for the GPU.
nb::list call_from_host(runtime::Instance& instance, const nb::sequence& arguments,
                        nb::handle framework);

}  // namespace flyback::python

// Reports of calls from Python.
#pragma once

#include <nanobind/nanobind.h>

namespace flyback::python {

void define_reports(nanobind::module_& module);

}  // namespace flyback::python

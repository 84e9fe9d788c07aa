#include "reports.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "call.h"
#include "report/bench.h"

namespace flyback::python {
namespace {

using report::Report;

/// Calls `function`, and gives `launcher` the launches of every program that it runs.
nb::object watch(const nb::callable& function, const runtime::Launcher& launcher) {
  struct Restorer {
    runtime::Launcher outer;
    ~Restorer() { current_launcher() = std::move(outer); }
  } const restorer{std::exchange(current_launcher(), launcher)};
  return function();
}

report::Call watched(const nb::callable& function) {
  return [&](const runtime::Launcher& launcher) { watch(function, launcher); };
}

nb::object with_spans(const nb::callable& function, const nb::callable& span) {
  if (current_launcher()) return function();
  std::unique_ptr<runtime::Replay> replay;
  return watch(
      function, [&](const runtime::Instance& instance, std::span<const program::Step> steps,
                    std::span<const runtime::Dispatch> dispatches, runtime::Stream stream) {
        const program::Program& program = instance.executable().program;
        if (!replay)
          replay = instance.executable().device.make_replay(program.target, {false, false});
        const nb::gil_scoped_acquire python;
        for (size_t i = 0; i < steps.size(); ++i) {
          const nb::object open =
              span(program.codes[std::get<program::Launch>(steps[i]).code].name);
          open.attr("__enter__")();
          replay->run(dispatches.subspan(i, 1), stream);
          open.attr("__exit__")(nb::none(), nb::none(), nb::none());
        }
      });
}

}  // namespace

void define_reports(nb::module_& module) {
  nb::class_<Report>(module, "Report")
      .def_rw("title", &Report::title)
      .def("add_cost", &Report::add_cost)
      .def("text", [](const Report& self, bool folded) { return to_text(self, folded); })
      .def("json", [](const Report& self) { return to_json(self); })
      .def("write_html",
           [](const Report& self, const std::string& path) { write_file(path, to_html(self)); })
      .def("write_code", &report::write_code);
  module.def("trace",
             [](const nb::callable& function) { return report::trace(watched(function)); });
  module.def("bench", [](const nb::callable& function, double seconds) {
    return report::bench(watched(function), seconds);
  });
  module.def("with_spans", with_spans);
}

}  // namespace flyback::python

// `flyback._native`. Its types are documented in `_native.pyi`.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/draft.h"
#include "base/interrupt.h"
#include "base/progress.h"
#include "base/util.h"
#include "call.h"
#include "compiler/program_cache.h"
#include "compiler/toolchain.h"
#include "interpreter/interpreter.h"
#include "packaging/package.h"
#include "packaging/reweight.h"
#include "reports.h"
#include "runtime/cuda_driver.h"
#include "runtime/model.h"

namespace flyback::python {
namespace {

using namespace nb::literals;
using ExecutablePtr = std::shared_ptr<runtime::Executable>;
using Observer = std::function<void(std::string_view, const std::string&)>;

struct Settings {
  std::string device, arch;
  int ordinal = 0;
  bool tune = true, reuse_memory = true;
  import::Settings pytorch;
  Observer observe;
  decltype(compiler::Options::choose) choose;
  bool thorough = false;
  std::string interpret = {};  ///< "graph" or "schedule", for the GPU `arch`, on the CPU.

  compiler::Options options(DeviceKind model_device) const {
    const DeviceKind kind = device.empty() ? model_device : parse_device(device);
    compiler::Options chosen = interpret.empty()
                                   ? compiler::Options::for_device(kind, arch, tune, ordinal)
                                   : interpreted(kind);
    chosen.reuse_memory = reuse_memory;
    chosen.observe = observe;
    chosen.choose = choose;
    if (thorough) chosen.tuning_budget = compiler::kThoroughTuningBudget;
    return chosen;
  }

  compiler::Options interpreted(DeviceKind kind) const {
    if (kind != DeviceKind::Cpu || (interpret != "graph" && interpret != "schedule"))
      fail("the interpreter runs the 'graph' or the 'schedule', on tensors that are on the cpu");
    return {.target = Target::named(DeviceKind::Cuda, arch),
            .back_end = interpret == "graph" ? interpreter::of_graph : interpreter::of_schedule};
  }
};

/// Works without the GIL, but lets Python handle signals, and raises what a handler raises.
void interruptibly(const std::function<void()>& work) {
  std::optional<nb::python_error> raised;
  const Interruptible scope([&] {
    const nb::gil_scoped_acquire python;
    if (PyErr_CheckSignals() != 0) raised.emplace();
    return raised.has_value();
  });
  try {
    const nb::gil_scoped_release others_may_run;
    work();
  } catch (...) {
    if (!raised) throw;
  }
  if (raised) throw std::move(*raised);
}

using RangeCallback =
    std::function<std::tuple<double, double, bool, bool, bool, bool>(const std::string&)>;

std::pair<ExecutablePtr, ExecutablePtr> compile(const std::string& json, const Settings& settings,
                                                const RangeCallback& range_of) {
  const compiler::Options options = settings.options(parse_device(settings.device));
  runtime::Device& device = settings.interpret.empty()
                                ? runtime::Device::open(options.target.device, settings.ordinal)
                                : interpreter::device();
  compiler::Programs compiled =
      compiler::compile_program(json, settings.pytorch, options, [&](const std::string& name) {
        return std::make_from_tuple<rewrite::ValueRange>(range_of(name));
      });
  return {std::make_shared<runtime::Executable>(std::move(compiled.main), device),
          std::make_shared<runtime::Executable>(std::move(compiled.packer), device)};
}

/// What a `.fly` file is to be made of.
struct Package {
  explicit Package(const std::filesystem::path& output) : path(output) { require_writable(path); }
  Package(Package&&) = delete;

  std::string path;
  std::vector<packaging::EntryPoint> entries;
};

void add_entry(Package& package, const std::string& name, const std::string& json,
               const std::map<std::string, std::pair<uintptr_t, size_t>>& weights,
               const Settings& settings) {
  import::Weights held;
  for (const auto& [key, place] : weights) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    held[key].view = {reinterpret_cast<const char*>(place.first), place.second};
  }
  import::Model model = import::read_program(json, std::move(held), settings.pytorch);
  const compiler::Options options = settings.options(model.device);
  package.entries.push_back({name, std::move(model), options});
}

void define_errors(nb::module_& module) {
  static const nb::handle error =
      nb::exception<Error>(module, "Error", PyExc_RuntimeError).release();
  static const nb::handle unsupported =
      nb::exception<Unsupported>(module, "Unsupported", error).release();
  nb::exception<runtime::OutOfMemory>(module, "OutOfMemory", error).release();
  nb::exception<runtime::Overlap>(module, "Overlap", error).release();
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const import::UnsupportedNode& refused) {
      const nb::object raised = unsupported(refused.what());
      raised.attr("node") = refused.node;
      PyErr_SetObject(unsupported.ptr(), raised.ptr());
    }
  });
}

void define_compiler(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Settings>(module, "Settings")
      .def(
          "__init__",
          [](Settings* self, std::string device, std::string arch, int ordinal, bool tune,
             bool reuse_memory, std::pair<bool, bool> tf32, Observer observe) {
            new (self)
                Settings{std::move(device), std::move(arch),           ordinal,           tune,
                         reuse_memory,      {tf32.first, tf32.second}, std::move(observe)};
          },
          "device"_a, "arch"_a, "ordinal"_a, "tune"_a, "reuse_memory"_a, "tf32"_a,
          "observe"_a.none())
      .def_rw("choose", &Settings::choose)
      .def_rw("thorough", &Settings::thorough)
      .def_rw("interpret", &Settings::interpret);
  nb::class_<Package>(module, "Package")
      .def(nb::init<const std::filesystem::path&>())
      .def("add_entry", add_entry, unlocked)
      .def("write", [](Package& package) {
        interruptibly(
            [&] { write_package(package.path, packaging::compile_package(package.entries)); });
      });
  module.def("reweight", [](const std::string& input, const std::vector<std::string>& checkpoints,
                            const std::string& output) {
    interruptibly([&] { packaging::reweight(input, checkpoints, output); });
  });
  module.def("compile",
             [](const std::string& json, const Settings& settings, const RangeCallback& range_of) {
               std::pair<ExecutablePtr, ExecutablePtr> compiled;
               interruptibly([&] { compiled = compile(json, settings, range_of); });
               return compiled;
             });
  module.def(
      "check_gpu",
      [](const Settings& settings) {
        runtime::cuda_device(settings.ordinal);
        compiler::Toolchain::for_target(settings.options(DeviceKind::Cuda).target);
      },
      unlocked);
  module.def("check", compiler::check_program, unlocked);
  module.def("knows_operator", import::knows_operator);
  module.def("add_package_folder", compiler::add_package_folder);
}

void define_runtime(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  const nb::class_<runtime::Executable> executable(module, "Executable");
  nb::class_<runtime::Instance>(module, "Instance")
      .def(
          "__init__",
          [](runtime::Instance* self, const ExecutablePtr& code,
             const std::vector<uintptr_t>& constants, bool overlap, bool graphs, nb::object owner) {
            const auto addresses = mapped(constants, [](uintptr_t bits) {
              // NOLINTNEXTLINE(performance-no-int-to-ptr)
              return reinterpret_cast<void*>(bits);
            });
            new (self)
                runtime::Instance(code, addresses, {overlap, graphs}, hold(std::move(owner)));
          })
      .def("__call__", call)
      .def("call_from_host", call_from_host)
      .def_prop_ro("executable", &runtime::Instance::executable)
      .def_prop_ro("device",
                   [](const runtime::Instance& self) {
                     return name_of(self.executable().program.target.device);
                   })
      .def_prop_ro("trees", [](const runtime::Instance& self) { return self.signature().trees; })
      .def_prop_ro("written",
                   [](const runtime::Instance& self) {
                     std::map<size_t, std::string> names;
                     for (const int index : sequence(self.signature().parameters.size())) {
                       const Parameter& parameter = self.signature().parameters[index];
                       if (parameter.is_argument() && parameter.written)
                         names[self.argument_of(index)] = parameter.name;
                     }
                     return names;
                   })
      .def_prop_ro("launch_count", [](const runtime::Instance& self) {
        return launches_of(self.executable().program.steps).size();
      });
  nb::class_<runtime::Session>(module, "Session")
      .def(
          "__init__",
          [](runtime::Session* self, const std::filesystem::path& path, int ordinal) {
            new (self) runtime::Session(
                std::make_shared<runtime::Model>(program::read_package(path), ordinal));
          },
          unlocked)
      .def_prop_ro("entries",
                   [](const runtime::Session& self) {
                     return mapped(self.model().entries,
                                   [](const auto& entry) { return entry.first; });
                   })
      .def("fork", &runtime::Session::fork, unlocked)
      .def("state",
           [](const runtime::Session& self) {
             self.model().device.synchronize();
             std::map<std::string, nb::bytes> state;
             for (const auto& [name, content] : self.state())
               state.try_emplace(name, content.view.data(), content.view.size());
             return state;
           })
      .def("set_state",
           [](runtime::Session& self, const std::map<std::string, nb::bytes>& state) {
             std::map<std::string, Bytes> views;
             for (const auto& [name, content] : state)
               views[name].view = {content.c_str(), content.size()};
             self.set_state(views);
           })
      .def("entry", &runtime::Session::entry, nb::rv_policy::reference_internal)
      .def(
          "reset",
          [](runtime::Session& self) {
            self.model().device.synchronize();
            self.reset();
          },
          unlocked);
  module.def("beside_capture", [](const nb::callable& function) {
    const runtime::cuda::RelaxedCapture relaxed;
    return function();
  });
  module.def("synchronize", runtime::Device::synchronize_all, unlocked);
}

}  // namespace
}  // namespace flyback::python

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // Dynamo keeps compiled graphs until the process ends.
  flyback::Progress::enable();
  module.attr("version") = FLYBACK_VERSION;
  flyback::python::define_errors(module);
  flyback::python::define_compiler(module);
  flyback::python::define_runtime(module);
  flyback::python::define_reports(module);
}

// The `flyback` program. It needs neither Python nor libtorch.
#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>
#include <random>

#include "base/draft.h"
#include "base/interrupt.h"
#include "base/progress.h"
#include "cli/commands.h"
#include "packaging/package.h"
#include "packaging/reweight.h"
#include "runtime/host_call.h"
#include "runtime/model.h"

namespace {

using namespace flyback;
using cli::refuse_to_overwrite;

constexpr int kFailure = 2;

struct Settings {
  std::string model, input, output, device, arch, entry;
  std::vector<std::string> checkpoints;
  bool no_tune = false, thorough = false, no_arena = false, stages = false;
  uint64_t seed = std::random_device()();
};

std::atomic<int> caught_signal = 0;

/// The first signal lets the compilation clean up. A second one ends the program at once.
void catch_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    const auto note = [](int caught) {
      caught_signal = caught;
      std::signal(caught, SIG_DFL);
    };
    if (std::signal(number, note) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

void compile(const Settings& settings) {
  catch_signals();
  const Interruptible scope([] { return caught_signal != 0; });
  refuse_to_overwrite(settings.output, settings.model);
  require_writable(settings.output);
  import::Model model = import::read_archive(settings.model);
  const DeviceKind device = settings.device.empty() ? model.device : parse_device(settings.device);
  compiler::Options options =
      compiler::Options::for_device(device, settings.arch, !settings.no_tune);
  options.reuse_memory = !settings.no_arena;
  if (settings.thorough) options.tuning_budget = compiler::kThoroughTuningBudget;
  if (settings.stages) {
    options.observe = [](std::string_view stage, const std::string& printed) {
      std::cout << "== " << stage << "\n" << printed;
    };
  }
  packaging::EntryPoint entry{"forward", std::move(model), options};
  program::write_package(settings.output, packaging::compile_package({&entry, 1}));
}

void reweight(const Settings& settings) {
  catch_signals();
  const Interruptible scope([] { return caught_signal != 0; });
  for (const std::string& checkpoint : settings.checkpoints)
    refuse_to_overwrite(settings.output, checkpoint);
  packaging::reweight(settings.model, settings.checkpoints, settings.output);
}

void run(const Settings& settings) {
  refuse_to_overwrite(settings.output, settings.model);
  refuse_to_overwrite(settings.output, settings.input);
  require_writable(settings.output);
  program::Package package = program::read_package(settings.model);
  const Safetensors inputs = read_safetensors(settings.input);
  runtime::Session session(std::make_shared<runtime::Model>(std::move(package)));
  runtime::HostCall call(session.entry(settings.entry), inputs.tensors, settings.seed);
  call.run();
  write_safetensors(settings.output, {{}, call.results()});
}

int run_command_line(int count, char** words) {
  Settings settings;
  CLI::App app("Compiles PyTorch models into fused native kernels, and runs them.", "flyback");
  app.set_version_flag("--version", FLYBACK_VERSION);
  app.require_subcommand(1);

  CLI::App* command =
      app.add_subcommand("compile", "Compile a .pt2 file from torch.export.save into a .fly file");
  command->add_option("model", settings.model, "MODEL.pt2")->required();
  command->add_option("-o,--output", settings.output, "MODEL.fly")->required();
  command->add_option("--device", settings.device,
                      "cpu or cuda (default: where the exported tensors were)");
  command->add_option("--arch", settings.arch,
                      "A GPU such as sm_80, or a CPU level such as avx2 (default: this machine's)");
  command->add_flag("--no-tune", settings.no_tune,
                    "Take the model's first choice for each kernel, and time nothing");
  command->add_flag("--thorough", settings.thorough,
                    "Time many more candidates, which compiles several times as long");
  command->add_flag("--stages", settings.stages, "Print the result of each stage");
  command->add_flag("--no-arena", settings.no_arena)->group("");  // Hidden, for tests.
  command->callback([&] { compile(settings); });

  command = app.add_subcommand("reweight", "Give a .fly file other weights, without compiling");
  command->add_option("model", settings.model, "MODEL.fly")->required();
  command
      ->add_option("checkpoint", settings.checkpoints,
                   "Safetensors files, or folders of them, with each tensor under the model's name")
      ->required();
  command->add_option("-o,--output", settings.output, "NEW.fly, which may be MODEL.fly")
      ->required();
  command->callback([&] { reweight(settings); });

  command = app.add_subcommand("run", "Run a .fly file once");
  command->add_option("model", settings.model, "MODEL.fly")->required();
  command
      ->add_option("-i,--input", settings.input,
                   "A safetensors file with each input under its name")
      ->required();
  command
      ->add_option("-o,--output", settings.output,
                   "The safetensors file that gets output_0, output_1, ...")
      ->required();
  command->add_option("--entry", settings.entry, "The entry point (default: the first)");
  command->add_option("--seed", settings.seed, "For random operators (default: a new one)");
  command->callback([&] { run(settings); });

  int status = 0;
  cli::add_reports(app, status);

  try {
    app.parse(count, words);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kFailure;
  }
  return status;
}

}  // namespace

int main(int count, char** words) {
  Progress::enable();
  try {
    return run_command_line(count, words);
  } catch (const std::exception& error) {
    if (caught_signal != 0) std::raise(caught_signal);  // So that a shell sees how it ended.
    std::cerr << "flyback: " << error.what() << "\n";
    return kFailure;
  }
}

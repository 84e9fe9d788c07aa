// The commands that show what the compiler did.
#include <CLI/CLI.hpp>
#include <charconv>
#include <iostream>

#include "cli/commands.h"
#include "report/bench.h"
#include "report/diff.h"

namespace flyback::cli {
namespace {

struct Settings {
  std::string model, other, input, entry, html, code;
  bool json = false, all = false;
  double seconds = 1;
  std::vector<std::string> sizes;

  void protect_inputs() const {
    for (const std::string& read : {model, other, input}) refuse_to_overwrite(html, read);
  }
};

std::map<std::string, int64_t> parse_sizes(const std::vector<std::string>& words) {
  std::map<std::string, int64_t> sizes;
  for (const std::string& word : words) {
    const size_t sign = word.find('=');
    const char* end = word.data() + word.size();
    const auto read = std::from_chars(word.data() + sign + 1, end, sizes[word.substr(0, sign)]);
    if (sign == std::string::npos || read.ec != std::errc() || read.ptr != end)
      fail("--size takes a name and a whole number, such as batch=8, but got '{}'", word);
  }
  return sizes;
}

void show(const report::Report& report, const Settings& settings) {
  if (!settings.html.empty()) write_file(settings.html, to_html(report));
  if (!settings.code.empty()) write_code(report, settings.code);
  std::cout << (settings.json ? to_json(report) : to_text(report, !settings.all));
}

CLI::App* add_command(CLI::App& app, Settings& settings, const char* name, const char* purpose) {
  CLI::App* command = app.add_subcommand(name, purpose);
  command->add_option("model", settings.model, "MODEL.fly")->required();
  command->add_flag("--json", settings.json, "Print JSON instead of text");
  command->add_option("--html", settings.html, "Also write a self-contained page to this file");
  return command;
}

void add_kernel_options(CLI::App& command, Settings& settings) {
  command.add_option("--entry", settings.entry, "The entry point (default: the first)");
  command.add_flag("--all", settings.all, "List every launch, without folding repeated layers");
  command.add_option("--code", settings.code, "Also write each kernel's source into this folder");
}

}  // namespace

void add_reports(CLI::App& app, int& status) {
  const auto settings = std::make_shared<Settings>();

  CLI::App* command =
      add_command(app, *settings, "explain", "List a .fly file's kernels, and what costs speed");
  add_kernel_options(*command, *settings);
  command->callback([=] {
    settings->protect_inputs();
    show(report::explain(settings->model, settings->entry), *settings);
  });

  command = add_command(app, *settings, "bench", "Time a .fly file, and each of its kernels");
  add_kernel_options(*command, *settings);
  CLI::Option* input =
      command->add_option("-i,--input", settings->input,
                          "A safetensors file with each input under its name (default: made up)");
  command
      ->add_option("--size", settings->sizes,
                   "A dynamic size of the made-up inputs, such as batch=8 (default: the example's)")
      ->allow_extra_args(false)
      ->excludes(input);
  command->add_option("--seconds", settings->seconds, "How long to time calls for (default: 1)");
  command->callback([=] {
    settings->protect_inputs();
    show(report::bench(settings->model, settings->entry, settings->input, settings->seconds,
                       parse_sizes(settings->sizes)),
         *settings);
  });

  command =
      add_command(app, *settings, "diff", "Compare two .fly files; exit with 1 if they differ");
  command->add_option("other", settings->other, "OTHER.fly")->required();
  command->callback([=, &status] {
    settings->protect_inputs();
    const report::Diff diff = report::diff(settings->model, settings->other);
    if (!settings->html.empty()) write_file(settings->html, to_html(diff));
    std::cout << (settings->json ? to_json(diff) : to_text(diff));
    status = diff.findings.empty() ? 0 : 1;
  });
}

}  // namespace flyback::cli

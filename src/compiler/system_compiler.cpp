// The C++ compiler that `CXX` names, else `c++`, or a cross compiler for another machine's level.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wordexp.h>

#include <csignal>
#include <filesystem>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/processor.h"
#include "base/util.h"
#include "codegen/kernel_sources.h"
#include "compiler/toolchain.h"

namespace flyback::compiler {
namespace {

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

class ScratchFolder {
 public:
  /// In the first of the usual places that can be written.
  ScratchFolder() {
    std::vector<std::string> failures;
    for (const std::string& place :
         {variable("TMPDIR", "/tmp"), {"/tmp"}, {"/var/tmp"}, {"/dev/shm"}}) {
      path_ = place + "/flyback-XXXXXX";
      if (mkdtemp(path_.data()) != nullptr) return;
      push_unique(failures, text("{} ({})", place, std::generic_category().message(errno)));
    }
    fail("cannot make a temporary folder in {}: set TMPDIR to one that can be written",
         join(failures));
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string operator/(std::string_view name) const { return text("{}/{}", path_, name); }

 private:
  std::string path_;
};

/// `CXX` may be a command with arguments, such as `ccache g++`. It is split as a shell would.
std::vector<std::string> compiler_command(const Cpu& cpu) {
  const std::string given =
      is_this_machine(cpu)
          ? variable("CXX", "c++")
          : variable("FLYBACK_CROSS_CXX", text("{}-linux-gnu-g++", cpu.machine).c_str());
  if (given.find('/') != std::string::npos && access(given.c_str(), X_OK) == 0) return {given};
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  wordexp_t split{};
  if (wordexp(given.c_str(), &split, WRDE_NOCMD) != 0)
    fail("CXX must be a command with plain or quoted arguments, but is '{}'", given);
  std::vector<std::string> words(split.we_wordv, split.we_wordv + split.we_wordc);
  wordfree(&split);
  if (words.empty()) words = {"c++"};
  return words;
}

std::vector<char*> null_terminated(const std::vector<std::string>& words) {
  std::vector<char*> pointers =
      mapped(words, [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  pointers.push_back(nullptr);
  return pointers;
}

/// Starts a command in a process group of its own, so that all its parts can be ended at once.
/// What it prints and its temporary files go into `folder`.
pid_t start(const std::vector<std::string>& words, const ScratchFolder& folder) {
  std::vector<std::string> environment = {"TMPDIR=" + folder / ""};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with("TMPDIR=")) environment.emplace_back(*entry);
  }
  const std::string log = folder / "log";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, words[0].c_str(), &actions, &attributes, null_terminated(words).data(),
                   null_terminated(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0)
    fail(
        "CPU kernels need a C++ compiler, and '{}' cannot "
        "be run: install g++ or set CXX, or for another machine set FLYBACK_CROSS_CXX",
        words[0]);
  return child;
}

/// Runs the compiler without a shell, and returns what it printed.
std::string run_compiler(const Cpu& cpu, const std::vector<std::string>& arguments,
                         const ScratchFolder& folder) {
  std::vector<std::string> words = compiler_command(cpu);
  const std::string name = join(words, " ");
  words.insert(words.end(), arguments.begin(), arguments.end());
  const pid_t child = start(words, folder);
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (is_interrupted()) {
      killpg(child, SIGKILL);
      waitpid(child, &status, 0);
      throw Interrupted();
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  std::string printed(map_file(folder / "log").view);
  if (status != 0)
    fail("{} could not compile a kernel (it must be GCC 12 or Clang 14, or later):\n{:.4000}", name,
         printed);
  return printed;
}

class SystemToolchain : public Toolchain {
 public:
  explicit SystemToolchain(const Target& target) : cpu_(target.cpu()) {
    // Where to fuse a product and a sum is decided on the graph, once for all kernels.
    flags_ = {"-std=c++20", "-O3", "-shared", "-fPIC", "-s", "-w", "-pipe", "-fopenmp-simd",
              "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing",
              "-fno-exceptions", "-fno-stack-protector",
              // Kernels' templates have the same names, and the loader must not merge their data.
              "-fvisibility=hidden",
              // Linking the C library would tie a kernel to this machine's version of it.
              "-nostdlib"};
    std::ranges::copy(words_of(target.cpu().flags), std::back_inserter(flags_));
  }

 private:
  std::string identity() const override {
    static std::mutex mutex;
    static std::map<std::string, std::string> versions;
    const std::scoped_lock lock(mutex);
    const std::string command = join(compiler_command(cpu_));
    std::string& version = versions[command];
    if (version.empty())
      version = run_compiler(cpu_, {"--version"}, ScratchFolder()) +
                run_compiler(cpu_, {"-dumpmachine"}, ScratchFolder());
    return command + version + join(flags_);
  }

  Built compile(const std::string& source) const override {
    const ScratchFolder folder;
    std::filesystem::create_directory(folder / "cpu");
    for (const auto& [name, content] : codegen::kernel_sources()) {
      if (!name.starts_with("cuda/")) write_file(folder / name, content);
    }
    write_file(folder / "kernel.cpp", source);
    std::vector<std::string> words = flags_;
    words.insert(words.end(), {"-iquote", folder / "", folder / "kernel.cpp", "-o",
                               folder / "kernel.so", "-lgcc"});
    try {
      run_compiler(cpu_, words, folder);
    } catch (const Error& error) {
      fail("{}\n{}", error.what(), source);
    }
    return {std::string(map_file(folder / "kernel.so").view)};
  }

  const Cpu& cpu_;
  std::vector<std::string> flags_;
};

}  // namespace

std::unique_ptr<Toolchain> system_toolchain(const Target& target) {
  return std::make_unique<SystemToolchain>(target);
}

}  // namespace flyback::compiler

// The C++ compiler that `CXX` names, else `c++`.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>

#include "base/error.h"
#include "base/util.h"
#include "codegen/kernel_sources.h"
#include "compiler/toolchain.h"

namespace flyback::compiler {
namespace {

class ScratchFolder {
 public:
  ScratchFolder() : path_((std::filesystem::temp_directory_path() / "flyback-XXXXXX").string()) {
    if (mkdtemp(path_.data()) == nullptr) fail("cannot make a temporary folder like {}", path_);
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

std::string compiler_name() {
  const char* chosen = std::getenv("CXX");
  return chosen != nullptr && *chosen != '\0' ? chosen : "c++";
}

/// Runs the compiler without a shell, and returns what it printed.
std::string run_compiler(std::vector<std::string> words, const ScratchFolder& folder) {
  words.insert(words.begin(), compiler_name());
  std::vector<char*> arguments =
      mapped(words, [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  arguments.push_back(nullptr);
  const std::string log = folder / "log";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0)
    fail(
        "CPU kernels, which also pack a .fly file's weights, need a C++ compiler, and '{}' cannot "
        "be run: install g++, or set CXX",
        words[0]);
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  std::string printed(map_file(log).view);
  if (status != 0)
    fail("{} could not compile a kernel (it must be GCC 12 or Clang 14, or later):\n{:.4000}",
         words[0], printed);
  return printed;
}

class SystemToolchain : public Toolchain {
 public:
  explicit SystemToolchain(const Target& target) {
    // Where to fuse a product and a sum is decided on the graph, once for all kernels.
    flags_ = {"-std=c++20",
              "-O3",
              "-shared",
              "-fPIC",
              "-s",
              "-w",
              "-pipe",
              "-fopenmp-simd",
              "-ffp-contract=off",
              "-fno-math-errno",
              "-fno-trapping-math",
              "-fno-strict-aliasing",
              "-fno-exceptions",
              "-fno-stack-protector",
              "-nostdlib"};
    // In the red zone, GCC 12 can misalign an array that it then reads with aligned loads.
    if (target.level >= CpuLevel::Avx2)
      flags_.insert(flags_.end(), {"-march=x86-64-v3", "-mno-red-zone"});
    if (target.level >= CpuLevel::Avx512)
      flags_.insert(flags_.end(),
                    {"-march=x86-64-v4", "-mavx512vnni", "-mprefer-vector-width=512"});
    if (target.level >= CpuLevel::Avx512Bf16) flags_.emplace_back("-mavx512bf16");
  }

 private:
  std::string identity() const override {
    static const std::string version = run_compiler({"--version"}, ScratchFolder()) +
                                       run_compiler({"-dumpmachine"}, ScratchFolder());
    return compiler_name() + version + join(flags_);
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
                               folder / "kernel.so", "-lm", "-lc", "-lgcc"});
    try {
      run_compiler(words, folder);
    } catch (const Error& error) {
      fail("{}\n{}", error.what(), source);
    }
    return {std::string(map_file(folder / "kernel.so").view)};
  }

  std::vector<std::string> flags_;
};

}  // namespace

std::unique_ptr<Toolchain> system_toolchain(const Target& target) {
  return std::make_unique<SystemToolchain>(target);
}

}  // namespace flyback::compiler

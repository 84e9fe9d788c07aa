// NVRTC, loaded at run time: the toolkit's, or the one in the wheel that torch installs.
#include <dlfcn.h>
#include <glob.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/cubin.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "base/library.h"
#include "base/util.h"
#include "codegen/kernel_sources.h"
#include "compiler/toolchain.h"

namespace flyback::compiler {
namespace {

/// A pattern that matches only this path.
std::string literally(const std::string& path) {
  std::string pattern;
  for (const char letter : path) {
    if (contains(std::string_view("*?[\\"), letter)) pattern += '\\';
    pattern += letter;
  }
  return pattern;
}

/// As patterns.
std::vector<std::string>& package_folders() {
  // A program in an environment's `bin` has that environment's packages beside it.
  static const std::string prefix =
      literally(std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path());
  static std::vector<std::string> folders = {prefix + "/lib/python3*/site-packages",
                                             prefix + "/lib/python3*/dist-packages"};
  return folders;
}

std::vector<std::string> matches(const std::string& pattern) {
  glob_t found{};
  glob(pattern.c_str(), 0, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

/// The major version of CUDA that the environment's PyTorch was built for, or 0. The driver that
/// runs PyTorch can load the code of that version, but perhaps not of a later one.
int torch_cuda_major() {
  for (const std::string& packages : package_folders()) {
    for (const std::string& path : matches(packages + "/torch/version.py")) {
      std::ifstream file(path);
      for (std::string line; std::getline(file, line);) {
        if (!line.starts_with("cuda")) continue;  // As in: cuda: Optional[str] = '12.8'
        const size_t digit = line.find_first_of("123456789");
        return digit == std::string::npos ? 0 : std::stoi(line.substr(digit));
      }
    }
  }
  return 0;
}

Library find_nvrtc() {
  std::vector<std::string> folders = mapped(
      package_folders(), [](const std::string& packages) { return packages + "/nvidia/*/lib"; });
  folders.emplace_back("/usr/local/cuda/lib64");
  std::vector<std::string> paths;
  for (const std::string& folder : folders) {
    std::vector<std::string> found = matches(folder + "/libnvrtc.so.1[2-9]");
    // The oldest version's code runs on the most drivers.
    std::ranges::stable_sort(found, {}, [](const std::string& path) { return path.back(); });
    paths.insert(paths.end(), found.begin(), found.end());
  }
  paths.insert(paths.end(), {"libnvrtc.so.12", "libnvrtc.so.13"});
  const std::string preferred = text(".so.{}", torch_cuda_major());
  std::ranges::stable_partition(paths,
                                [&](const std::string& path) { return path.ends_with(preferred); });
  for (const std::string& path : paths) {
    // NVRTC asks for this by name, and would not find it outside the loader's path.
    const std::string folder = std::filesystem::path(path).parent_path();
    for (const std::string& builtins : matches(literally(folder) + "/libnvrtc-builtins.so.*"))
      Library::open(builtins);
    if (const std::optional<Library> library = Library::open(path)) return *library;
  }
  fail(
      "compiling for cuda needs NVRTC, which was not found: install PyTorch for CUDA, or the CUDA "
      "toolkit");
}

struct Nvrtc {
  using Handle = void*;
  /// A pair of functions that give a result's size and its bytes.
  struct Getter {
    int (*size)(Handle, size_t*);
    int (*bytes)(Handle, char*);

    std::string operator()(Handle program) const {
      size_t count = 0;
      size(program, &count);
      std::string content(count, '\0');
      bytes(program, content.data());
      return content;
    }
  };

  Nvrtc() : library(find_nvrtc()) {
    library.bind(version, "nvrtcVersion");
    library.bind(count_archs, "nvrtcGetNumSupportedArchs");
    library.bind(list_archs, "nvrtcGetSupportedArchs");
    if (release() >= std::pair(12, 8)) library.bind(set_flow_callback, "nvrtcSetFlowCallback");
    library.bind(create, "nvrtcCreateProgram");
    library.bind(destroy, "nvrtcDestroyProgram");
    library.bind(compile, "nvrtcCompileProgram");
    for (const auto& [getter, name] :
         {std::pair(&log, "ProgramLog"), {&cubin, "CUBIN"}, {&ptx, "PTX"}}) {
      library.bind(getter->size, text("nvrtcGet{}Size", name).c_str());
      library.bind(getter->bytes, text("nvrtcGet{}", name).c_str());
    }
  }

  std::pair<int, int> release() const {
    std::pair<int, int> number;
    version(&number.first, &number.second);
    return number;
  }

  /// The target, or else the newest architecture that this NVRTC knows and whose cubins it runs.
  std::string arch_for(const Target& target) const {
    int count = 0;
    count_archs(&count);
    std::vector<int> known(count);
    list_archs(known.data());
    std::ranges::sort(known, std::greater());
    for (const int sm : known) {
      const Target candidate{.device = DeviceKind::Cuda, .sm = sm};
      if (runs_cubin_of(target, candidate)) return candidate.arch();
    }
    unsupported(
        "NVRTC {}.{} cannot compile for {}: install PyTorch or the toolkit for a later CUDA",
        release().first, release().second, target.arch());
  }

  std::string path() const {
    Dl_info place{};
    return dladdr(reinterpret_cast<void*>(version), &place) != 0 ? place.dli_fname : "";
  }

  Library library;
  int (*version)(int*, int*) = nullptr;
  int (*create)(Handle*, const char*, const char*, int, const char* const*,
                const char* const*) = nullptr;
  int (*count_archs)(int*) = nullptr;
  int (*list_archs)(int*) = nullptr;
  int (*set_flow_callback)(Handle, int (*)(void*, void*), void*) = nullptr;
  int (*destroy)(Handle*) = nullptr;
  int (*compile)(Handle, int, const char* const*) = nullptr;
  Getter log{}, cubin{}, ptx{};
};

const Nvrtc& nvrtc() {
  static const Nvrtc loaded;
  return loaded;
}

/// The lines in which ptxas reports registers spilled to memory, or `wgmma` that cannot overlap.
std::string warnings_in(const std::string& log) {
  std::istringstream lines(log);
  std::string warnings;
  for (std::string line; std::getline(lines, line);) {
    const auto says = [&](const char* words) { return line.find(words) != std::string::npos; };
    if ((says("bytes spill stores") && !says(" 0 bytes spill stores")) || says("are serialized"))
      warnings += line + "\n";
  }
  return warnings;
}

class NvrtcToolchain : public Toolchain {
 public:
  explicit NvrtcToolchain(const Target& target)
      : is_portable_(!target.chip().has.wgmma),
        // Where to fuse a product and a sum is decided on the graph, once for all kernels.
        options_{text("--gpu-architecture={}{}", nvrtc().arch_for(target), is_portable_ ? "" : "a"),
                 "--std=c++20",
                 "--fmad=false",
                 "--device-as-default-execution-space",
                 "-w",
                 "--ptxas-options=--verbose"} {}

 private:
  std::string identity() const override {
    const auto [major, minor] = nvrtc().release();
    // NVRTC does not tell its patch level, but its size does.
    std::error_code unknown;
    const auto bytes = std::filesystem::file_size(nvrtc().path(), unknown);
    return text("nvrtc {}.{} {} {}", major, minor, bytes, join(options_));
  }

  Built compile(const std::string& source) const override {
    const auto headers = codegen::kernel_sources();
    const auto names = mapped(headers, [](const auto& header) { return header.name.data(); });
    const auto contents = mapped(headers, [](const auto& header) { return header.content.data(); });
    const auto options = mapped(options_, [](const std::string& option) { return option.c_str(); });
    Nvrtc::Handle program = nullptr;
    nvrtc().create(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()),
                   contents.data(), names.data());
    const std::shared_ptr<void> owner(program, [](void* held) { nvrtc().destroy(&held); });
    if (nvrtc().set_flow_callback != nullptr)
      nvrtc().set_flow_callback(
          program, [](void*, void*) { return is_interrupted() ? 1 : 0; }, nullptr);
    if (nvrtc().compile(program, static_cast<int>(options.size()), options.data()) != 0) {
      check_interrupt();
      fail("NVRTC could not compile a kernel:\n{:.4000}\n{}", nvrtc().log(program).c_str(), source);
    }
    return {nvrtc().cubin(program), is_portable_ ? nvrtc().ptx(program) : "",
            warnings_in(nvrtc().log(program))};
  }

  bool is_portable_;
  std::vector<std::string> options_;
};

}  // namespace

void add_package_folder(const std::string& folder) {
  package_folders().insert(package_folders().begin(), literally(folder));
}

std::unique_ptr<Toolchain> nvrtc_toolchain(const Target& target) {
  return std::make_unique<NvrtcToolchain>(target);
}

}  // namespace flyback::compiler

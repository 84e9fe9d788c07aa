// Puts the runtime under load through its public API, on whichever device the file is for.
//
//   stress threads|leaks|memory MODEL.fly
//
// The model's first entry point must take 0 to 7 for any integer in its inputs.
#include <dlfcn.h>
#include <malloc.h>

#include <algorithm>
#include <filesystem>
#include <flyback/flyback.hpp>
#include <fstream>
#include <future>
#include <iostream>
#include <map>
#include <numeric>

namespace {

constexpr int kThreads = 8, kSteps = 20;
constexpr int kCalls = 100'000, kLoads = 1'000;

void require(bool holds, const std::string& what) {
  if (!holds) throw std::logic_error(what);
}

size_t bytes_of(std::span<const int64_t> shape, DLDataType dtype) {
  return std::accumulate(shape.begin(), shape.end(), size_t{dtype.bits} / 8, std::multiplies());
}

bool is_for_gpu(const flyback::Model& model) {
  return model.entries()[0].outputs[0].device.device_type == kDLCUDA;
}

/// The CUDA driver, which the runtime has loaded, with the first GPU current on this thread.
struct Gpu {
  Gpu() {
    void* context = nullptr;
    require(call("cuDevicePrimaryCtxRetain", &context, 0) && call("cuCtxSetCurrent", context),
            "cannot open the GPU");
  }

  template <class... Arguments>
  static bool call(const char* name, Arguments... arguments) {
    static void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...) == 0;
  }
};

/// Calls the first entry point with inputs that follow from `number`, and returns all its outputs.
std::string step(const flyback::Model& model, flyback::Session& session, int number,
                 void* stream = nullptr) {
  const flyback_entry& entry = model.entries()[0];
  std::vector<std::vector<int64_t>> shapes(entry.input_count);
  std::vector<std::vector<char>> contents(entry.input_count);
  std::vector<DLTensor> inputs;
  for (const flyback_argument& input : std::span(entry.inputs, entry.input_count)) {
    auto& shape = shapes[inputs.size()] = {input.shape, input.shape + input.ndim};
    std::ranges::replace(shape, -1, 1 + number % 5);
    auto& content = contents[inputs.size()];
    content.resize(bytes_of(shape, input.dtype));
    const bool is_real = input.dtype.code == kDLFloat || input.dtype.code == kDLBfloat;
    for (size_t at = 0; at < content.size(); at += is_real ? 1 : input.dtype.bits / 8)
      content[at] = static_cast<char>(number % 8 + (is_real ? 0x38 : 0));
    inputs.push_back(flyback::host_tensor(content.data(), input.dtype, shape));
  }
  std::string all;
  for (const flyback::Output& output : session.run(entry.name, inputs, stream)) {
    const DLTensor& tensor = output->dl_tensor;
    const size_t bytes = bytes_of({tensor.shape, tensor.shape + tensor.ndim}, tensor.dtype);
    all.resize(all.size() + bytes);
    session.read(tensor, all.data() + all.size() - bytes, bytes, stream);
  }
  return all;
}

std::string history(const flyback::Model& model, int thread) {
  void* stream = nullptr;
  if (is_for_gpu(model)) require(Gpu().call("cuStreamCreate", &stream, 1U), "cannot make a stream");
  flyback::Session session(model);
  session.seed(thread);
  std::string all;
  for (int i = 0; i < kSteps; ++i) {
    if (i == kSteps / 2) session.reset(stream);
    all += step(model, session, thread + i, stream);
  }
  return all;
}

void threads(const std::string& path) {
  const flyback::Model model(path);
  std::vector<std::future<std::string>> running;
  for (int thread = 0; thread < kThreads; ++thread)
    running.push_back(std::async(std::launch::async, history, model, thread));
  std::vector<std::string> together;
  for (auto& thread : running) together.push_back(thread.get());
  require(together[0] != together[1], "the model's outputs do not depend on its inputs");
  for (int thread = 0; thread < kThreads; ++thread)
    require(together[thread] == history(model, thread), "a thread's results differ from its own");
  std::cout << kThreads << " threads got the bits that each gets alone\n";
}

std::map<std::string, int64_t> resources(bool on_gpu) {
  std::ifstream maps("/proc/self/maps");
  std::map<std::string, int64_t> held = {
      {"mappings", std::count(std::istreambuf_iterator<char>(maps), {}, '\n')},
      {"descriptors", std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {})},
      {"heap bytes", mallinfo2().uordblks + mallinfo2().hblkhd}};
  size_t free = 0, total = 0;
  if (on_gpu) require(Gpu().call("cuMemGetInfo_v2", &free, &total), "cannot ask the GPU");
  held["GPU bytes"] = static_cast<int64_t>(total - free);
  return held;
}

/// A leak of the smallest block, once in each repetition, would be twice the heap's allowance.
template <class Work>
bool grows(const char* what, int count, bool on_gpu, Work work) {
  for (int i = 0; i < 100; ++i) work(i);
  const auto before = resources(on_gpu);
  for (int i = 0; i < count; ++i) work(i);
  std::cout << count << " " << what << " added";
  bool has_leaked = false;
  for (const auto& [name, now] : resources(on_gpu)) {
    std::cout << " " << now - before.at(name) << " " << name << ";";
    has_leaked |= now - before.at(name) > (name == "heap bytes" ? 16 * count : 0);
  }
  std::cout << std::endl;
  return has_leaked;
}

void leaks(const std::string& path) {
  const flyback::Model model(path);
  flyback::Session session(model);
  const bool by_calls =
      grows("calls", kCalls, is_for_gpu(model), [&](int i) { step(model, session, i); });
  const bool by_loads = grows("loads", kLoads, is_for_gpu(model), [&](int i) {
    const flyback::Model again(path);
    flyback::Session fresh(again);
    step(again, fresh, i);
  });
  require(!by_calls && !by_loads, "that is a leak");
}

template <class Work>
void expect_out_of_memory(const char* what, Work work) {
  try {
    work();
  } catch (const flyback::OutOfMemory& error) {
    std::cout << what << ": " << error.what() << "\n";
    return;
  }
  require(false, std::string(what) + " did not run out of memory");
}

/// Takes all of the GPU's memory, and gives it back.
void memory(const std::string& path) {
  const flyback::Model model(path);
  require(is_for_gpu(model), "the model must be for cuda");
  flyback::Session waiting(model);
  const Gpu gpu;
  std::vector<void*> taken;
  for (size_t bytes = size_t{1} << 36; bytes >= 256; bytes /= 2) {
    for (void* block = nullptr; gpu.call("cuMemAlloc_v2", &block, bytes);) taken.push_back(block);
  }
  expect_out_of_memory("a load", [&] { return flyback::Model(path); });
  expect_out_of_memory("a session", [&] { return flyback::Session(model); });
  expect_out_of_memory("a call", [&] { step(model, waiting, 1); });
  for (void* block : taken) gpu.call("cuMemFree_v2", block);
  const flyback::Model again(path);
  flyback::Session fresh(again);
  fresh.seed(0);
  waiting.seed(0);
  require(step(model, waiting, 1) == step(again, fresh, 1), "the failed call left a trace");
  std::cout << "all three work once memory is free\n";
}

}  // namespace

int main(int count, char** words) try {
  const std::map<std::string, void (*)(const std::string&)> checks = {
      {"threads", threads}, {"leaks", leaks}, {"memory", memory}};
  require(count == 3 && checks.contains(words[1]), "usage: stress threads|leaks|memory MODEL.fly");
  checks.at(words[1])(words[2]);
} catch (const std::exception& error) {
  std::cerr << "stress: " << error.what() << "\n";
  return 1;
}

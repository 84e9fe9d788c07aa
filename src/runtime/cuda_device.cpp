#include <atomic>
#include <bit>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/cubin.h"
#include "base/error.h"
#include "base/hash.h"
#include "base/parallel.h"
#include "base/util.h"
#include "runtime/cuda_capture.h"
#include "runtime/cuda_replay.h"

namespace flyback::runtime {
namespace {

using namespace cuda;

/// Small downloads go through pinned memory of this size, so that they share one wait.
constexpr size_t kMailboxBytes = 4096;
/// Large uploads go through pinned buffers of this size, each filled by a thread of its own. One
/// thread cannot copy as fast as the bus. Pinning is slow, so the device keeps them.
constexpr size_t kStagingBytes = 2 << 20, kMostStagers = 16;

class CudaDevice : public Device {
 public:
  explicit CudaDevice(int ordinal) : ordinal_(ordinal) {
    int device = 0;
    check(driver().device_get(&device, ordinal), "find that GPU");
    const auto attribute = [&](int which) {
      int value = 0;
      check(driver().device_attribute(&value, which, device), "query the GPU");
      return value;
    };
    target_ = {.device = DeviceKind::Cuda,
               .sm = attribute(kCapabilityMajor) * 10 + attribute(kCapabilityMinor),
               .processors = attribute(kMultiprocessorCount),
               .shared_bytes = attribute(kMaxSharedBytes)};
    if (target_.sm < 80)
      unsupported("this GPU is {}, but Flyback needs sm_80 or later", target_.arch());
    check(driver().retain_context(&context_, device), "open the GPU");
    pinned_ = pin(kMailboxBytes + sizeof(int32_t));
    mailbox_ = static_cast<char*>(pinned_.get());
    fault_ = new (mailbox_ + kMailboxBytes) int32_t(0);
  }

  Target target() const override { return target_; }
  int ordinal() const override { return ordinal_; }
  int32_t* fault() override { return fault_; }

  std::shared_ptr<int32_t> new_fault() override {
    const Memory memory = pin(sizeof(int32_t));
    return {memory, new (memory.get()) int32_t(0)};
  }

  Memory reserve(size_t bytes) override {
    const Current current(context_);
    void* address = nullptr;
    check(driver().allocate(&address, std::max<size_t>(bytes, 1)),
          text("allocate {} bytes", bytes).c_str());
    return {address, [context = context_](void* held) {
              const Current freeing(context);
              driver().free(held);
            }};
  }

  Memory allocate(size_t bytes, uint8_t byte) override {
    const Current current(context_);
    Memory memory = reserve(bytes);
    check(driver().fill(memory.get(), byte, bytes), "fill GPU memory");
    check(driver().stream_synchronize(nullptr), "fill GPU memory");
    return memory;
  }

  void upload(void* to, std::string_view from, Stream stream) override {
    const Current current(context_);
    check(driver().upload(to, from.data(), from.size(), stream), "copy to the GPU");
    check(driver().stream_synchronize(stream), "copy to the GPU");
  }

  void upload_all(std::span<const std::pair<void*, Bytes>> copies, Stream stream) override {
    std::vector<std::pair<char*, Bytes>> pieces;
    size_t total = 0;
    for (const auto& [to, from] : copies) {
      for (size_t at = 0; at < from.view.size(); at += kStagingBytes)
        pieces.emplace_back(static_cast<char*>(to) + at, from.slice(at, kStagingBytes));
      total += from.view.size();
    }
    if (total < kMostStagers * kStagingBytes) {
      for (const auto& [to, from] : pieces) upload(to, from.view, stream);
      return;
    }
    const Current current(context_);
    check(driver().stream_synchronize(stream), "copy to the GPU");  // Before others wait for us.
    const std::scoped_lock lock(staging_mutex_);
    if (!staging_) staging_ = pin(stagers_ * kStagingBytes);
    std::atomic<size_t> next = 0;
    parallel_for(stagers_, [&](size_t stager) {
      char* staged = static_cast<char*>(staging_.get()) + stager * kStagingBytes;
      for (size_t piece = next++; piece < pieces.size(); piece = next++) {
        const auto& [to, from] = pieces[piece];
        upload(to, {staged, from.view.copy(staged, kStagingBytes)}, stream);
        release_pages(from);
      }
    });
  }

  void download(std::span<const Download> copies, Stream stream) override {
    const Current current(context_);
    const std::scoped_lock lock(mailbox_mutex_);
    std::vector<Download> posted;
    size_t used = 0;
    for (const auto& [to, from, bytes] : copies) {
      const bool fits = used + bytes <= kMailboxBytes;
      check(driver().download(fits ? mailbox_ + used : to, from, bytes, stream),
            "copy from the GPU");
      if (fits) posted.push_back({to, mailbox_ + std::exchange(used, used + bytes), bytes});
    }
    check(driver().stream_synchronize(stream), "copy from the GPU");
    cpu_device().download(posted);
  }

  Memory load(const program::Code& code, const Target& compiled_for) override {
    const bool is_native = runs_cubin_of(target_, compiled_for);
    if (!is_native && (compiled_for.sm > target_.sm || code.ptx.view.empty())) {
      fail("the program is for {}, which this GPU ({}) cannot run", compiled_for.arch(),
           target_.arch());
    }
    const Current current(context_);
    const Memory kernel = find_kernel((is_native ? code.binary : code.ptx).view, code.name);
    const Handle function = kernel.get();
    int fixed_bytes = 0;
    check(driver().function_attribute(&fixed_bytes, kStaticSharedBytes, function),
          "query a kernel");
    check(driver().set_function_attribute(function, kMaxDynamicSharedBytes,
                                          target_.shared_bytes - fixed_bytes),
          "give a kernel shared memory");
    // Kernels can only share a multiprocessor if they split its memory alike.
    check(driver().set_function_attribute(function, kSharedCarveout, 100),
          "give a kernel shared memory");
    return kernel;
  }

  std::unique_ptr<Replay> make_replay(const Target& compiled_for,
                                      const LaunchOptions& options) override {
    return cuda::make_replay(context_,
                             {options.overlap && compiled_for.chip().has.pdl, options.graphs});
  }

  void encode(const program::TensorMap& map, uint64_t address,
              const std::function<int64_t(Expr)>& value_of, uint64_t* words) const override {
    constexpr int kPromoteTo128Bytes = 2, kTf32 = 11;
    const auto numbers = [&](const Shape& formulas) {
      return mapped(formulas, [&](Expr formula) -> uint64_t {
        return std::max<int64_t>(value_of(formula), 1);
      });
    };
    const std::vector<uint64_t> sizes = numbers(map.sizes), strides = numbers(map.strides);
    const std::vector<uint32_t> box(map.box.begin(), map.box.end());
    std::vector<uint32_t> steps(sizes.size(), 1);
    std::ranges::copy(map.steps, steps.begin() + 1);
    const int type =
        map.rounds_to_tf32 ? kTf32 : std::countr_zero(static_cast<unsigned>(map.element_bytes));
    const int swizzle = map.swizzle_bytes == 0 ? 0 : std::countr_zero(map.swizzle_bytes / 16U);
    alignas(64) std::array<uint64_t, kTensorMapWords> encoded{};
    const Current current(context_);
    address += value_of(map.offset);
    check(map.is_im2col()
              ? driver().encode_im2col_map(encoded.data(), type, sizes.size(), address,
                                           sizes.data(), strides.data(), map.lower_corner.data(),
                                           map.upper_corner.data(), box[0], box[1], steps.data(), 0,
                                           swizzle, kPromoteTo128Bytes, 0)
              : driver().encode_tensor_map(encoded.data(), type, sizes.size(), address,
                                           sizes.data(), strides.data(), box.data(), steps.data(),
                                           0, swizzle, kPromoteTo128Bytes, 0),
          "describe a tensor to the GPU");
    std::ranges::copy(encoded, words);
  }

  void write_seed(void* to, uint64_t seed, Stream stream) override {
    const Current current(context_);
    std::call_once(has_seed_writer_,
                   [&] { seed_writer_ = find_kernel(kSeedWriter, "write_seed"); });
    void* replays = nullptr;
    if (cuda::is_capturing(stream)) {
      const Memory counter = pin(sizeof(uint64_t));
      replays = new (counter.get()) uint64_t(0);
      cuda::keep_for_graph(counter, stream);
    }
    const LaunchConfig config{{}, {}, 0, stream, nullptr, 0};
    std::array<void*, 3> arguments = {&to, &seed, &replays};
    check(driver().launch(&config, seed_writer_.get(), arguments.data(), nullptr),
          "launch a kernel");
  }

  void keep_for_graph(const std::shared_ptr<const void>& held, Stream stream) override {
    const Current current(context_);
    cuda::keep_for_graph(held, stream);
  }

  void release_for_dead_graphs() override { cuda::release_for_dead_graphs(); }

  bool is_capturing(Stream stream) const override {
    const Current current(context_);
    return cuda::is_capturing(stream);
  }

  double time(const std::function<void()>& enqueue, Stream stream) override {
    const Current current(context_);
    const auto record = [&] {
      Handle event = nullptr;
      check(driver().event_create(&event, 0), "time the GPU");
      Memory owner(event, driver().event_destroy);
      check(driver().event_record(event, stream), "time the GPU");
      return owner;
    };
    const Memory start = record();
    enqueue();
    const Memory end = record();
    float milliseconds = 0;
    check(driver().event_synchronize(end.get()), "run a kernel");
    check(driver().event_elapsed(&milliseconds, start.get(), end.get()), "time the GPU");
    return milliseconds * 1e-3;
  }

  void synchronize() override {
    release_for_dead_graphs();
    const Current current(context_);
    std::vector<Memory> unused;
    {
      const std::scoped_lock lock(modules_mutex_);
      for (auto& [key, module] : modules_) {
        if (module.use_count() == 1) unused.push_back(std::move(module));
      }
      std::erase_if(modules_, [](const auto& entry) { return !entry.second; });
    }
    check(driver().synchronize(), "wait for the GPU");
    for (const Memory& module : unused) driver().module_unload(module.get());
  }

 private:
  /// A module can be unloaded only after a wait for the device, which would end any capture in
  /// progress. So it outlives its programs, for others to find, until the next `synchronize`.
  Memory find_kernel(std::string_view image, const std::string& name) {
    const std::string key = digest(image);
    const std::scoped_lock lock(modules_mutex_);
    Handle module = nullptr, function = nullptr;
    if (!modules_.contains(key)) {
      check(driver().module_load(&module, std::string(image).c_str()), "load a kernel");
      modules_[key] = Memory(module, [](void*) {});
    }
    const Memory& owner = modules_[key];
    check(driver().module_function(&function, owner.get(), name.c_str()), "find a kernel");
    return {owner, function};
  }

  Memory pin(size_t bytes) const {
    const Current current(context_);
    void* address = nullptr;
    check(driver().allocate_host(&address, bytes, kPortableMappedMemory), "pin memory");
    return {address, [context = context_](void* held) {
              const Current freeing(context);
              driver().free_host(held);  // It waits for queued kernels, and spares a capture.
            }};
  }

  int ordinal_;
  Target target_;
  Handle context_ = nullptr;
  size_t stagers_ = std::min(usable_cores(), kMostStagers);
  std::mutex mailbox_mutex_, staging_mutex_, modules_mutex_;
  std::map<std::string, Memory> modules_;  ///< By the hash of their code.
  std::once_flag has_seed_writer_;
  Memory pinned_, staging_, seed_writer_;
  char* mailbox_ = nullptr;
  int32_t* fault_ = nullptr;
};

struct OpenDevices {
  std::mutex mutex;
  std::map<int, CudaDevice> by_ordinal;
};

OpenDevices& open_devices() {
  static auto& devices = *new OpenDevices;  // Outlives every program.
  return devices;
}

}  // namespace

Device& cuda_device(int ordinal) {
  const std::scoped_lock lock(open_devices().mutex);
  return open_devices().by_ordinal.try_emplace(ordinal, ordinal).first->second;
}

std::vector<Device*> open_cuda_devices() {
  const std::scoped_lock lock(open_devices().mutex);
  std::vector<Device*> devices;
  for (auto& [ordinal, device] : open_devices().by_ordinal) devices.push_back(&device);
  return devices;
}

}  // namespace flyback::runtime

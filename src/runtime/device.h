// What a program needs of a processor: memory, kernels, and a way to run them.
#pragma once

#include <functional>
#include <span>

#include "base/error.h"
#include "program/program.h"
#include "runtime/tensor.h"

namespace flyback::runtime {

using Memory = std::shared_ptr<void>;
/// A CUDA stream. Null is the default one, and all that a CPU has.
using Stream = void*;

/// The call has failed, and all else is as usable as before.
struct OutOfMemory : Error {
  using Error::Error;
};

/// A launch with all its formulas worked out.
struct Dispatch {
  void* kernel = nullptr;
  int64_t blocks = 0;
  int threads = 1, scratch_bytes = 0;
  std::vector<uint64_t> arguments = {};

  bool operator==(const Dispatch&) const = default;
};

/// Tests turn these off one by one. None changes a result.
struct LaunchOptions {
  bool overlap = true;  ///< A kernel may start before the one ahead of it has ended.
  bool graphs = true;
};

/// Runs one list of dispatches again and again. Only their arguments and block counts change.
class Replay {
 public:
  virtual ~Replay() = default;
  virtual void run(std::span<const Dispatch> dispatches, Stream stream) = 0;
};

inline constexpr size_t kTensorMapWords = 16;

class Device {
 public:
  /// Lives as long as the process. Throws if there is no such device.
  static Device& open(DeviceKind kind, int ordinal = 0);
  /// Waits for every open device, and throws any error that a kernel reported.
  static void synchronize_all();

  virtual ~Device() = default;
  virtual Target target() const = 0;
  virtual int ordinal() const { return 0; }

  /// With any content. It neither waits for the device nor disturbs a capture.
  virtual Memory reserve(size_t bytes) = 0;
  /// Filled with `byte`.
  virtual Memory allocate(size_t bytes, uint8_t byte = 0) = 0;
  /// Both wait for the stream first. `upload` also waits for the copy; `download` for all its
  /// copies.
  virtual void upload(void* to, std::string_view from, Stream stream = nullptr) = 0;
  /// As `upload`, for many large copies at once.
  virtual void upload_all(std::span<const std::pair<void*, Bytes>> copies,
                          Stream stream = nullptr) = 0;
  struct Download {
    void* to;
    const void* from;
    size_t bytes;
  };
  virtual void download(std::span<const Download> copies, Stream stream = nullptr) = 0;
  /// The elements of a tensor on this device, contiguous in host memory.
  Bytes download_dense(const Tensor& tensor, Stream stream = nullptr);

  /// The result points at what `Dispatch::kernel` takes. Throws if this device cannot run the code.
  virtual Memory load(const program::Code& code, const Target& compiled_for) = 0;
  virtual std::unique_ptr<Replay> make_replay(const Target& compiled_for,
                                              const LaunchOptions& options) = 0;
  virtual void encode(const program::TensorMap& map, uint64_t address,
                      const std::function<int64_t(Expr)>& value_of, uint64_t* words) const;
  /// In the stream's order, without waiting. Each replay of a captured graph writes another.
  virtual void write_seed(void* to, uint64_t seed, Stream stream);

  virtual bool is_capturing(Stream) const { return false; }
  /// `held` lives as long as the CUDA graph that the stream is capturing, and all made from it.
  virtual void keep_for_graph(const std::shared_ptr<const void>& /*held*/, Stream) {}
  /// Drops what was kept for graphs that have since been destroyed.
  virtual void release_for_dead_graphs() {}

  /// How long the device takes for what `enqueue` gives it, in seconds.
  virtual double time(const std::function<void()>& enqueue, Stream stream = nullptr) = 0;
  /// CUDA forbids it while any stream of the device is capturing, so no destructor may call it.
  virtual void synchronize() {}

  /// Where this thread's kernels report a `program::Fault`.
  virtual int32_t* fault() = 0;
  /// A place like `fault()`, for a caller whose faults no other is to see.
  virtual std::shared_ptr<int32_t> new_fault() = 0;
  /// Throws the fault, if there is one, and clears it. Null means `fault()`.
  void raise_fault(int32_t* reported = nullptr);
};

Device& cpu_device();
Device& cuda_device(int ordinal);
/// The CUDA devices that have been opened.
std::vector<Device*> open_cuda_devices();

}  // namespace flyback::runtime

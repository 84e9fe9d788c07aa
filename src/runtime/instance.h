// Runs a program: checks the arguments, binds the sizes, and launches.
#pragma once

#include <unordered_map>

#include "runtime/arguments.h"
#include "runtime/device.h"

namespace flyback::runtime {

/// A program whose kernels are on a device. Any number of instances and threads may share it.
struct Executable {
  Executable(program::Program program, Device& device);

  program::Program program;
  Device& device;
  std::vector<Memory> kernels;
};

class Instance;

/// Runs a straight run of launches in the instance's place, to watch or time them.
using Launcher = std::function<void(const Instance&, std::span<const program::Step>,
                                    std::span<const Dispatch>, Stream)>;

/// Whoever makes a call. Its allocator holds all that the call needs.
class Caller {
 public:
  virtual ~Caller() = default;

  /// Memory for `Signature::outputs[index]`, which has this layout.
  virtual void* allocate_output(int index, const Tensor& layout) = 0;
  virtual Memory allocate(size_t bytes) = 0;
  /// A copy of an argument with these strides, newly allocated. If it is `written`, the caller
  /// copies it back after the call.
  virtual void* restride(size_t argument, const std::vector<int64_t>& strides, bool written) = 0;
  virtual uint64_t seed() = 0;
  /// A new seed in the device's memory. By default it comes from `seed`.
  virtual Memory seed_tensor(Device& device);

  Stream stream = nullptr;
  int32_t* fault = nullptr;  ///< From `Device::new_fault`, or null for the device's own.
  Launcher launcher;         ///< Normally none.
};

/// Works out a launch's formulas. `address_of` resolves all operands but sizes.
void prepare(const program::Launch& launch, const Device& device,
             const std::function<int64_t(Expr)>& value_of,
             const std::function<uint64_t(const program::Operand&)>& address_of,
             Dispatch& dispatch);

/// An executable with its weights, its arena and its graphs. It serves one call at a time.
class Instance {
 public:
  /// `weights` has the address of each constant and state parameter, in their order.
  /// `owner` keeps that memory alive, also for a CUDA graph that outlives the instance.
  Instance(std::shared_ptr<const Executable> executable, const std::vector<void*>& weights,
           const LaunchOptions& options = {}, std::shared_ptr<const void> owner = {});

  Instance(Instance&&) = delete;

  void run(std::span<const Argument> arguments, Caller& caller);

  const Executable& executable() const { return *executable_; }
  const Signature& signature() const { return executable_->program.signature; }
  /// The position among the arguments of a parameter that is one.
  size_t argument_of(int parameter) const;
  /// Those of the last call, which give its results their shapes.
  const Sizes& sizes() const { return sizes_; }

 private:
  /// Launches that follow each other.
  struct Run {
    /// An address that a launch takes, and that can differ from call to call.
    struct Moving {
      size_t launch;
      const program::Operand* operand;
      uint64_t address = 0;
    };
    std::vector<Moving> moving;
    /// The sizes and the arena that all the dispatches were worked out for, if they were.
    std::optional<std::pair<Sizes, void*>> basis;
    std::vector<Dispatch> dispatches;
    std::unique_ptr<Replay> replay;
    bool is_settled = false;  ///< Of a loop: it has had the same number of turns twice.
  };
  using Steps = std::span<const program::Step>;

  void bind(std::span<const Argument> arguments, Caller& caller);
  void draw_seed(bool is_capturing, Caller& caller);
  void run_steps(Steps steps, Caller& caller);
  void run_loop(const program::Loop& loop, Caller& caller);
  /// `key` stands for the launches, which are repeated `turns` times.
  Run& run_of(const void* key, Steps launches, size_t turns);
  /// Brings the run's dispatches up to date. `enter` is told each turn before its sizes are needed.
  void update(Run& run, Steps launches, Caller& caller, const std::function<void(size_t)>& enter);
  void launch(Steps launches, Caller& caller);
  void read(Steps reads, Caller& caller);
  uint64_t address_of(const program::Operand& operand, Caller& caller);
  int64_t bytes_at(const program::Operand& operand) const;
  void check_views() const;

  std::shared_ptr<const Executable> executable_;
  std::shared_ptr<const void> owner_;
  LaunchOptions options_;
  ArgumentChecker checker_;
  std::unordered_map<const void*, Run> runs_;  ///< By their first launch, or their loop.
  Memory arena_;
  int64_t arena_bytes_ = 0;
  Stream arena_stream_ = nullptr;

  // Of the call in progress.
  Sizes sizes_;
  std::vector<uint64_t> parameters_;
  std::vector<std::optional<void*>> outputs_;
  std::unordered_map<int, Memory> late_;
  Memory seed_;
};

}  // namespace flyback::runtime

#include "runtime/instance.h"

#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/util.h"
#include "runtime/openmp.h"

namespace flyback::runtime {
namespace {

using program::Operand;
using program::Step;

/// The turns of a loop are launched as one run, if that has no more launches than this.
constexpr int64_t kMostUnrolled = 1 << 14;

uint64_t bits_of(const void* address) { return reinterpret_cast<uint64_t>(address); }

/// Formulas after a branch also mention the sizes that its other side would have read. Their values
/// do not matter, but they need one.
void skip_reads(std::span<const Step> skipped, Sizes& sizes) {
  for (const Step& step : skipped) {
    if (const auto* read = std::get_if<program::Read>(&step))
      sizes.define(read->size, std::clamp<int64_t>(0, read->size->low, read->size->high), {});
    if (const auto* loop = std::get_if<program::Loop>(&step))
      sizes.define(loop->counter, 0, [] { return "a loop's counter"; });
  }
}

}  // namespace

Executable::Executable(program::Program compiled, Device& on)
    : program(std::move(compiled)), device(on) {
  for (const program::Code& code : program.codes)
    kernels.push_back(device.load(code, program.target));
  const Target here = device.target();
  for (const program::Launch* launch : launches_of(program.steps)) {
    if (!here.is_cuda() || launch->scratch_bytes <= here.shared_bytes) continue;
    fail("the program is for {} and needs {} KiB of shared memory, but this GPU ({}) has {}",
         program.target.arch(), ceil_div(int64_t{launch->scratch_bytes}, 1024), here.arch(),
         here.shared_bytes / 1024);
  }
}

Memory Caller::seed_tensor(Device& device) {
  Memory memory = allocate(sizeof(uint64_t));
  device.write_seed(memory.get(), seed(), stream);
  return memory;
}

void prepare(const program::Launch& launch, const Device& device,
             const std::function<int64_t(Expr)>& value_of,
             const std::function<uint64_t(const Operand&)>& address_of, Dispatch& dispatch) {
  dispatch.blocks = value_of(launch.blocks);
  dispatch.threads = launch.threads;
  dispatch.scratch_bytes = launch.scratch_bytes;
  // The struct's size is a multiple of its alignment, which a tensor map raises to 64 bytes.
  const auto words =
      static_cast<int64_t>(launch.maps.size() * kTensorMapWords + launch.operands.size());
  dispatch.arguments.resize(round_up(words + 1, 8));
  uint64_t* next = dispatch.arguments.data();
  for (const program::TensorMap& map : launch.maps) {
    if (dispatch.blocks > 0) device.encode(map, address_of(map.base), value_of, next);
    next += kTensorMapWords;
  }
  for (const Operand& operand : launch.operands) {
    *next++ = operand.kind == Operand::Kind::Size ? value_of(operand.value) : address_of(operand);
  }
}

Instance::Instance(std::shared_ptr<const Executable> executable, const std::vector<void*>& weights,
                   const LaunchOptions& options, std::shared_ptr<const void> owner)
    : executable_(std::move(executable)),
      owner_(std::move(owner)),
      options_(options),
      checker_(signature()) {
  size_t next = 0;
  for (const Parameter& parameter : signature().parameters) {
    parameters_.push_back(parameter.role >= Role::Constant ? bits_of(weights.at(next++)) : 0);
  }
}

size_t Instance::argument_of(int parameter) const {
  return std::ranges::find(checker_.parameters(), parameter) - checker_.parameters().begin();
}

void Instance::bind(std::span<const Argument> arguments, Caller& caller) {
  const Device& device = executable_->device;
  const Target& target = executable_->program.target;
  checker_.bind(arguments, target.device, device.ordinal(), sizes_);
  if (!target.is_cuda()) {
    const Expr threads = program::cpu_threads();
    sizes_.define(threads, std::min<int64_t>(openmp::max_threads(), threads->high), {});
  }
  for (size_t position = 0; position < arguments.size(); ++position) {
    const int index = checker_.parameters()[position];
    const Parameter& parameter = signature().parameters[index];
    const auto* tensor = std::get_if<Tensor>(&arguments[position]);
    if (tensor == nullptr) continue;
    if (parameter.is_by_value()) {
      std::memcpy(&parameters_[index], tensor->data, bytes_of(tensor->dtype));
      continue;
    }
    const bool is_aligned =
        bits_of(tensor->data) % (target.is_cuda() ? kVectorBytes : bytes_of(tensor->dtype)) == 0;
    const bool has_strides = ArgumentChecker::has_strides(*tensor, parameter.spec, sizes_);
    if (is_aligned && has_strides) {
      parameters_[index] = bits_of(tensor->data);
      continue;
    }
    const std::vector<int64_t> strides = sizes_(parameter.spec.strides);
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      if (strides[axis] != 0 || tensor->shape[axis] <= 1 || tensor->strides[axis] == 0) continue;
      fail(
          "the input '{}' was broadcast along dimension {} when it was exported, and must be again",
          parameter.name, axis);
    }
    parameters_[index] = bits_of(caller.restride(position, strides, parameter.written));
  }
}

void Instance::draw_seed(bool is_capturing, Caller& caller) {
  for (size_t index = 0; index < parameters_.size(); ++index) {
    const Role role = signature().parameters[index].role;
    if (role == Role::SeedTensor) {
      seed_ = caller.seed_tensor(executable_->device);
      parameters_[index] = bits_of(seed_.get());
    } else if (role == Role::Seed) {
      if (is_capturing) {
        fail(
            "a CUDA graph would repeat this file's random numbers at each replay: compile the "
            "model again with this release");
      }
      parameters_[index] = caller.seed();
    }
  }
}

void Instance::run(std::span<const Argument> arguments, Caller& caller) {
  Device& device = executable_->device;
  device.raise_fault(caller.fault);
  bind(arguments, caller);
  const bool is_capturing = device.is_capturing(caller.stream);
  if (is_capturing) {
    device.keep_for_graph(executable_, caller.stream);
    device.keep_for_graph(owner_, caller.stream);
  } else {
    device.release_for_dead_graphs();
  }
  draw_seed(is_capturing, caller);

  // An arena is used on one stream only, so its allocator knows when it is free. A graph that the
  // caller captures gets one of its own.
  const int64_t bytes = sizes_(executable_->program.arena_bytes);
  if (bytes < 0) fail("the program's arena has a negative size");
  if (bytes > arena_bytes_ || caller.stream != arena_stream_ || is_capturing) {
    arena_ = nullptr;
    arena_bytes_ = 0;
    arena_ = caller.allocate(bytes);
    arena_bytes_ = is_capturing ? -1 : bytes;
    arena_stream_ = caller.stream;
  }
  outputs_.assign(signature().outputs.size(), std::nullopt);
  late_.clear();
  run_steps(executable_->program.steps, caller);
  for (const int index : sequence(outputs_.size()))
    address_of({Operand::Kind::Output, index}, caller);
  late_.clear();
  seed_ = nullptr;
  if (!executable_->program.target.is_cuda()) device.raise_fault(caller.fault);
  check_views();
}

void Instance::run_steps(Steps steps, Caller& caller) {
  while (!steps.empty()) {
    const Step& first = steps.front();
    size_t count = 1;
    if (const auto* require = std::get_if<program::Require>(&first)) {
      if (sizes_(require->condition) == 0) fail("{}", require->message);
    } else if (const auto* branch = std::get_if<program::Branch>(&first)) {
      const bool holds = sizes_(branch->condition) != 0;
      if (!branch->is_variant) skip_reads(holds ? branch->otherwise : branch->then, sizes_);
      run_steps(holds ? branch->then : branch->otherwise, caller);
    } else if (const auto* loop = std::get_if<program::Loop>(&first)) {
      run_loop(*loop, caller);
    } else {
      while (count < steps.size() && steps[count].index() == first.index()) ++count;
      std::holds_alternative<program::Read>(first) ? read(steps.first(count), caller)
                                                   : launch(steps.first(count), caller);
    }
    steps = steps.subspan(count);
  }
}

void Instance::run_loop(const program::Loop& loop, Caller& caller) {
  const int64_t turns = std::max<int64_t>(sizes_(loop.turns), 0);
  const auto enter = [&, outer = sizes_.count()](size_t turn) {
    sizes_.keep_first(outer);
    sizes_.define(loop.counter, static_cast<int64_t>(turn), [] { return "a loop's counter"; });
  };
  const auto launches = [](const Step& step) {
    return std::holds_alternative<program::Launch>(step);
  };
  if (loop.stops == 0 && !loop.steps.empty() && std::ranges::all_of(loop.steps, launches) &&
      !caller.launcher && turns > 0 && turns <= kMostUnrolled / std::ssize(loop.steps)) {
    Run& run = run_of(&loop, loop.steps, turns);
    enter(turns);
    update(run, loop.steps, caller, enter);
    enter(turns);
    return run.replay->run(run.dispatches, caller.stream);
  }
  int64_t turn = 0;
  for (bool stops = false; !stops && turn < turns; ++turn) {
    enter(turn);
    run_steps(loop.steps, caller);
    stops = sizes_(loop.stops) != 0;
  }
  enter(turn);
}

Instance::Run& Instance::run_of(const void* key, Steps launches, size_t turns) {
  Run& run = runs_[key];
  const auto make_replay = [&](bool is_settled) {
    LaunchOptions options = options_;
    options.graphs = options.graphs && is_settled;  // Building one costs more than launching.
    run.replay = executable_->device.make_replay(executable_->program.target, options);
    run.is_settled = is_settled;
  };
  if (run.replay && run.dispatches.size() == launches.size() * turns) {
    if (!run.is_settled) make_replay(true);
    return run;
  }
  run = {};
  while (run.dispatches.size() < launches.size() * turns) {
    const auto& launch =
        std::get<program::Launch>(launches[run.dispatches.size() % launches.size()]);
    const auto watch = [&](const Operand& operand) {
      const bool is_weight = operand.kind == Operand::Kind::Parameter &&
                             signature().parameters[operand.index].role >= Role::Constant;
      if (!is_weight && operand.kind != Operand::Kind::Arena && operand.kind != Operand::Kind::Size)
        run.moving.push_back({run.dispatches.size(), &operand});
    };
    for (const program::TensorMap& map : launch.maps) watch(map.base);
    std::ranges::for_each(launch.operands, watch);
    run.dispatches.push_back({executable_->kernels.at(launch.code).get()});
  }
  make_replay(turns == 1);
  return run;
}

void Instance::update(Run& run, Steps launches, Caller& caller,
                      const std::function<void(size_t)>& enter) {
  const std::function<int64_t(Expr)> value_of = std::cref(sizes_);
  const std::function<uint64_t(const Operand&)> address = [&](const Operand& operand) {
    return address_of(operand, caller);
  };
  // Most launches touch only the weights and the arena, and are just as they were last time.
  const bool is_alike =
      run.basis && run.basis->first == sizes_ && run.basis->second == arena_.get();
  auto basis = std::exchange(run.basis, std::nullopt);
  if (!is_alike) basis = std::pair(sizes_, arena_.get());
  auto moving = run.moving.begin();
  for (size_t i = 0; i < run.dispatches.size(); ++i) {
    bool is_stale = !is_alike;
    for (; moving != run.moving.end() && moving->launch == i; ++moving) {
      const uint64_t now = address(*moving->operand);
      is_stale |= std::exchange(moving->address, now) != now;
    }
    if (!is_stale) continue;
    if (enter) enter(i / launches.size());
    prepare(std::get<program::Launch>(launches[i % launches.size()]), executable_->device, value_of,
            address, run.dispatches[i]);
  }
  run.basis = std::move(basis);
}

void Instance::launch(Steps launches, Caller& caller) {
  Run& run = run_of(launches.data(), launches, 1);
  update(run, launches, caller, {});
  if (caller.launcher) return caller.launcher(*this, launches, run.dispatches, caller.stream);
  run.replay->run(run.dispatches, caller.stream);
}

void Instance::read(Steps reads, Caller& caller) {
  std::vector<int64_t> elements(reads.size());
  std::vector<Device::Download> copies;
  for (const Step& step : reads) {
    const auto& read = std::get<program::Read>(step);
    if (executable_->device.is_capturing(caller.stream))
      fail("a CUDA graph cannot capture this call, since the host must read {}", read.origin);
    if (bytes_at(read.source) < bytes_of(read.dtype))
      fail("the program reads an element that does not exist ({})", read.origin);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): an address on the device.
    const auto* from = reinterpret_cast<const void*>(address_of(read.source, caller));
    copies.push_back({&elements[copies.size()], from, static_cast<size_t>(bytes_of(read.dtype))});
  }
  executable_->device.download(copies, caller.stream);
  executable_->device.raise_fault(caller.fault);
  for (size_t i = 0; i < reads.size(); ++i) {
    const auto& read = std::get<program::Read>(reads[i]);
    sizes_.define(read.size, read_integer(&elements[i], read.dtype),
                  [&] { return "the value of " + read.origin; });
  }
}

uint64_t Instance::address_of(const Operand& operand, Caller& caller) {
  switch (operand.kind) {
    case Operand::Kind::Parameter: return parameters_.at(operand.index);
    case Operand::Kind::Arena: return bits_of(arena_.get()) + sizes_(operand.value);
    case Operand::Kind::Output: {
      std::optional<void*>& output = outputs_.at(operand.index);
      if (!output)
        output = caller.allocate_output(operand.index, sizes_(signature().outputs[operand.index]));
      return bits_of(*output);
    }
    case Operand::Kind::Late: {
      Memory& memory = late_[operand.index];
      if (!memory) memory = caller.allocate(sizes_(operand.value));
      return bits_of(memory.get());
    }
    default: return bits_of(caller.fault != nullptr ? caller.fault : executable_->device.fault());
  }
}

int64_t Instance::bytes_at(const Operand& operand) const {
  switch (operand.kind) {
    case Operand::Kind::Parameter:
      return sizes_(signature().parameters[operand.index].spec).bytes();
    case Operand::Kind::Output: return sizes_(signature().outputs[operand.index]).bytes();
    case Operand::Kind::Late: return sizes_(operand.value);
    default:
      const int64_t offset = sizes_(operand.value);
      return offset < 0 ? 0 : sizes_(executable_->program.arena_bytes) - offset;
  }
}

void Instance::check_views() const {
  for (const Result& result : signature().results) {
    const bool is_argument = result.kind == Result::Kind::Argument;
    if (!is_argument && result.kind != Result::Kind::Output && result.kind != Result::Kind::Real)
      continue;
    const TensorSpec& whole = is_argument ? signature().parameters[result.source].spec
                                          : signature().outputs[result.source];
    if (result.spec == whole && result.value == 0) continue;
    const int64_t bytes = sizes_(result.spec).bytes(), offset = sizes_(result.value);
    if (bytes > 0 &&
        (offset < 0 || offset > (sizes_(whole).bytes() - bytes) / bytes_of(whole.dtype)))
      fail("a result of the program lies outside the tensor that it is a view of");
  }
}

}  // namespace flyback::runtime

#include "report/bench.h"

#include <chrono>
#include <cstring>

#include "base/error.h"
#include "base/util.h"
#include "report/instruments.h"
#include "report/words.h"
#include "runtime/host_call.h"
#include "runtime/model.h"

namespace flyback::report {
namespace {

using runtime::Device;

constexpr size_t kFewestCalls = 10, kMostCalls = 20'000, kFewestPasses = 3, kMostPasses = 51;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// Repeats `work` for `seconds`, within these counts.
void repeat(double seconds, size_t fewest, size_t most, const std::function<void()>& work) {
  const double end = now() + seconds;
  for (size_t count = 0; count < fewest || (count < most && now() < end); ++count) work();
}

/// Makes real calls, but runs and times their kernels one at a time. So each finds the data, and
/// the caches, that those before it left.
class Watcher {
 public:
  Report first_pass(const Call& call) {
    pass(call);
    Report report = std::move(gatherer_->report);
    if (const size_t graphs = gatherer_->program_count(); graphs > 1)
      report.add_cost(text("the call runs {} graphs, and nothing fuses across them", graphs));
    gatherer_.reset();
    return report;
  }

  void pass(const Call& call) {
    std::map<const program::Step*, int> runs;
    call([&](const runtime::Instance& instance, std::span<const program::Step> steps,
             std::span<const runtime::Dispatch> dispatches, runtime::Stream stream) {
      Device& device = instance.executable().device;
      Instruments& instruments = instruments_.try_emplace(&device, device).first->second;
      for (size_t i = 0; i < steps.size(); ++i) {
        if (dispatches[i].blocks <= 0) continue;
        Samples& samples = samples_[{&steps[i], runs[&steps[i]]++}];
        samples.seconds.push_back(instruments.time(dispatches[i], stream));
        if (!gatherer_) continue;
        gatherer_->add(instance.executable().program, std::get<program::Launch>(steps[i]),
                       std::cref(instance.sizes()));
        samples.device = &device;
        in_order_.push_back(&samples);
      }
    });
    Device::synchronize_all();
  }

  void add_times(Report& report) {
    std::map<Device*, Timing> limits;
    for (size_t i = 0; i < report.kernels.size(); ++i) {
      Kernel& kernel = report.kernels[i];
      Device* device = in_order_[i]->device;
      Instruments& instruments = instruments_.at(device);
      Timing& limit =
          device->target().device == report.target.device ? *report.timing : limits[device];
      if (limit.bytes_per_second == 0) limit.bytes_per_second = instruments.bytes_per_second();
      kernel.seconds = median(in_order_[i]->seconds);
      kernel.memory_seconds = static_cast<double>(kernel.bytes) / limit.bytes_per_second;
      if (kernel.flops == 0) continue;
      const program::Provenance& about = kernel.about;
      double& rate =
          limit.flops_per_second[std::string(about.tf32 ? "tf32" : name_of(about.arithmetic))];
      if (rate == 0) rate = instruments.flops_per_second(about.arithmetic, about.tf32);
      kernel.compute_seconds = static_cast<double>(kernel.flops) / rate;
    }
  }

 private:
  struct Samples {
    Device* device = nullptr;
    std::vector<double> seconds;
  };

  std::optional<Gatherer> gatherer_ = Gatherer();  ///< During the first pass.
  std::map<Device*, Instruments> instruments_;
  /// For each launch, and each time that a call makes it.
  std::map<std::pair<const program::Step*, int>, Samples> samples_;
  std::vector<const Samples*> in_order_;
};

int fraction_bits(DType dtype) {
  switch (dtype) {
    case DType::F64: return 52;
    case DType::F32: return 23;
    case DType::F16: return 10;
    case DType::E4M3: return 3;
    case DType::E5M2: return 2;
    default: return 7;
  }
}

/// Floats lie in [1/4, 1) of either sign, so that none is slow to compute with. All other
/// elements are `whole`.
StoredTensor made_up(const Parameter& input, int64_t whole) {
  if (input.role == Role::Integer) whole = input.value.hint();
  const DType dtype = input.role == Role::Integer ? DType::I64 : input.spec.dtype;
  const size_t size = bytes_of(dtype);
  const bool is_broadcast = contains(input.spec.strides, 0);
  std::string content(element_count(input.spec.shape).hint() * size, '\0');
  for (size_t at = 0; at < content.size(); at += size) {
    const uint64_t noise = hash_combine(hash_combine(content.size(), is_broadcast ? 0 : at), 0);
    const int fraction = fraction_bits(dtype);
    const uint64_t sign = uint64_t{1} << (8 * size - 1), step = uint64_t{1} << fraction;
    const uint64_t quarter = sign / 2 - 3 * step;
    const uint64_t bits = is_float(dtype)        ? (noise & sign) | (quarter + noise % (2 * step))
                          : dtype == DType::Bool ? 1
                                                 : whole;
    std::memcpy(&content[at], &bits, size);
  }
  return {input.name, dtype, mapped(input.spec.shape, [](Expr length) { return length.hint(); }),
          Bytes::own(std::move(content))};
}

/// Fixes the named ones among the `known` sizes.
void resize(std::vector<Parameter>& inputs, const std::vector<Expr>& known,
            const std::map<std::string, int64_t>& values) {
  for (const auto& [name, value] : values) {
    const auto size = std::ranges::find(known, name, [](Expr each) { return each->name; });
    if (size == known.end())
      fail("the program has no size '{}': it has {}", name, known.empty() ? "none" : join(known));
    if (value < std::max<int64_t>((*size)->low, 0) || value > (*size)->high) {
      fail("the size '{}' must be at least {}{}, but is {}", name, (*size)->low,
           (*size)->high == symbolic::kUnbounded ? "" : text(" and at most {}", (*size)->high),
           value);
    }
  }
  const auto fix = [&](Expr& formula) {
    formula = substitute(formula, [&](Expr size) {
      return values.contains(size->name) ? values.at(size->name) : size;
    });
  };
  for (Parameter& input : inputs) {
    fix(input.value);
    std::ranges::for_each(input.spec.shape, fix);
  }
}

Report bench_entry(runtime::Session& session, std::string_view entry,
                   const std::vector<StoredTensor>& inputs, double seconds) {
  runtime::HostCall host(session.entry(entry), inputs);
  const Call call = [&](const runtime::Launcher& launcher) {
    host.launcher = launcher;
    host.run();
  };
  try {
    return bench(call, seconds);
  } catch (const Error&) {
    if (session.model().initial_state.empty()) throw;
  }
  // Its state may have run out, as a cache's position does. Queued calls may have failed too.
  session.model().device.synchronize();
  *session.model().device.fault() = 0;
  Report report = bench(call, seconds, [&] { session.reset(); });
  report.notes.emplace_back("Repeated calls fail, so the state was reset before each.");
  return report;
}

}  // namespace

Report trace(const Call& call) { return Watcher().first_pass(call); }

Report bench(const Call& call, double seconds, const std::function<void()>& reset) {
  if (!(seconds >= 0)) fail("the seconds to measure for must not be negative");
  const auto fresh = [&] { reset ? reset() : void(); };
  const auto burst = [&](size_t calls) {
    fresh();
    const double start = now();
    for (size_t i = 0; i < calls; ++i) call({});
    Device::synchronize_all();
    return (now() - start) / static_cast<double>(calls);
  };
  Timing timing;
  repeat(seconds / 10, 2, kMostCalls, [&] { burst(1); });
  repeat(seconds, kFewestCalls, kMostCalls, [&] { timing.latencies.push_back(burst(1)); });
  std::ranges::sort(timing.latencies);

  Watcher watcher;
  fresh();
  Report report = watcher.first_pass(call);
  repeat(seconds, kFewestPasses - 1, kMostPasses - 1, [&] { fresh(), watcher.pass(call); });
  if (report.target.is_cuda() && !reset) {
    const size_t calls = std::max<size_t>(timing.latencies.size() / 10, 3);
    timing.back_to_back = median(mapped(sequence(5), [&](int) { return burst(calls); }));
  }
  report.timing = std::move(timing);
  watcher.add_times(report);
  return report;
}

Report bench(const std::string& path, std::string_view entry, const std::string& inputs,
             double seconds, const std::map<std::string, int64_t>& sizes) {
  const auto model = std::make_shared<runtime::Model>(program::read_package(path));
  runtime::Session session(model);
  const program::Program& program = session.entry(entry).executable().program;
  std::vector<Parameter> wanted = program.signature.parameters;
  std::erase_if(wanted, [](const Parameter& parameter) { return !parameter.is_argument(); });
  if (!sizes.empty()) resize(wanted, program.signature.sizes(), sizes);
  const auto measure = [&](const std::vector<StoredTensor>& tensors) {
    Report report = bench_entry(session, entry, tensors, seconds);
    report.title = path;
    report.target = program.target;
    return report;
  };
  if (!inputs.empty() || wanted.empty())
    return measure(inputs.empty() ? std::vector<StoredTensor>() : read_safetensors(inputs).tensors);

  // 0 is a valid index into anything, and 1 a valid length or divisor.
  std::string problem;
  for (const int64_t whole : {0, 1}) {
    const auto tensors =
        mapped(wanted, [&](const Parameter& input) { return made_up(input, whole); });
    try {
      Report report = measure(tensors);
      const auto described = mapped(tensors, [&](const StoredTensor& tensor) {
        const bool is_size =
            std::ranges::find(wanted, tensor.name, &Parameter::name)->role == Role::Integer;
        return text("{}: {}[{}] {}", tensor.name, traits(tensor.dtype).brief, join(tensor.shape),
                    is_float(tensor.dtype)
                        ? "random"
                        : text("{}{}", is_size ? "= " : "all ",
                               tensor.data.view.empty()
                                   ? 0
                                   : read_integer(tensor.data.view.data(), tensor.dtype)));
      });
      report.notes.push_back(text("The inputs are made up ({}).", within(described, 100)));
      return report;
    } catch (const Error& error) {
      if (problem.empty()) problem = error.what();
      model->device.synchronize();
      *model->device.fault() = 0;
      session.reset();
    }
  }
  fail("made-up inputs do not work ({}): give a safetensors file with {}", problem,
       join(mapped(wanted, describe)));
}

}  // namespace flyback::report

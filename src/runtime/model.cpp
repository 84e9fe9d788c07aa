#include "runtime/model.h"

#include "base/error.h"
#include "base/progress.h"
#include "base/safetensors.h"
#include "base/util.h"

namespace flyback::runtime {
namespace {

/// All in one allocation, since a GPU rounds each up to a large page.
std::map<std::string, Memory> allocate_together(Device& device,
                                                const std::map<std::string, Bytes>& contents) {
  int64_t total = 0;
  for (const auto& [name, content] : contents)
    total += round_up(std::ssize(content.view), kDataAlignment);
  const Memory whole = device.reserve(total);
  char* next = static_cast<char*>(whole.get());
  std::map<std::string, Memory> parts;
  for (const auto& [name, content] : contents) {
    parts[name] = Memory(whole, next);
    next += round_up(std::ssize(content.view), kDataAlignment);
  }
  return parts;
}

void fill(Device& device, const std::map<std::string, Memory>& places,
          const std::map<std::string, Bytes>& contents, Stream stream) {
  device.upload_all(mapped(contents,
                           [&](const auto& named) {
                             return std::pair(places.at(named.first).get(), named.second);
                           }),
                    stream);
}

}  // namespace

Model::Model(program::Package package, int ordinal)
    : device(Device::open(package.entries.at(0).second.target.device, ordinal)) {
  for (auto& [name, program] : package.entries) {
    for (const Parameter& parameter : program.signature.parameters) {
      if (parameter.role == Role::State)
        initial_state.insert(package.weights.extract(parameter.name));
    }
    entries.emplace_back(name, std::make_shared<Executable>(std::move(program), device));
  }
  if (device.target().is_cuda()) {
    device.release_for_dead_graphs();
    const Progress progress("copying weights to the GPU");
    constants = allocate_together(device, package.weights);
    fill(device, constants, package.weights, nullptr);
    return;
  }
  for (const auto& [name, content] : package.weights)
    constants[name] = Memory(content.owner, const_cast<char*>(content.view.data()));
}

Session::Session(std::shared_ptr<const Model> model, const LaunchOptions& options)
    : model_(std::move(model)), state_(allocate_together(model_->device, model_->initial_state)) {
  reset();
  const auto owner =
      std::make_shared<std::pair<decltype(model_), decltype(state_)>>(model_, state_);
  for (const auto& [name, executable] : model_->entries) {
    std::vector<void*> weights;
    for (const Parameter& parameter : executable->program.signature.parameters) {
      if (parameter.role < Role::Constant) continue;
      weights.push_back(
          (state_.contains(parameter.name) ? state_ : model_->constants).at(parameter.name).get());
    }
    instances_.push_back(std::make_unique<Instance>(executable, weights, options, owner));
  }
}

Instance& Session::entry(std::string_view name) {
  const auto names = mapped(model_->entries, [](const auto& entry) { return entry.first; });
  const size_t index = name.empty() ? 0 : std::ranges::find(names, name) - names.begin();
  if (index == names.size())
    fail("the program has no entry point '{}': it has {}", name, join(names));
  return *instances_[index];
}

void Session::reset(Stream stream) { fill(model_->device, state_, model_->initial_state, stream); }

std::map<std::string, Bytes> Session::state(Stream stream) const {
  std::map<std::string, Bytes> copy;
  std::vector<Device::Download> copies;
  for (const auto& [name, initial] : model_->initial_state) {
    const Bytes& to = copy[name] = Bytes::zeros(initial.view.size());
    copies.push_back({const_cast<char*>(to.view.data()), state_.at(name).get(), to.view.size()});
  }
  model_->device.download(copies, stream);
  return copy;
}

void Session::set_state(const std::map<std::string, Bytes>& state, Stream stream) {
  const auto are_alike = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.view.size() == b.second.view.size();
  };
  if (!std::ranges::equal(state, model_->initial_state, are_alike))
    fail("the state is that of another program");
  fill(model_->device, state_, state, stream);
}

}  // namespace flyback::runtime

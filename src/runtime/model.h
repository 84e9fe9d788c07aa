// A loaded `.fly` file.
#pragma once

#include "runtime/instance.h"

namespace flyback::runtime {

/// The kernels and constants of a package, on their device. Any number of sessions may share it.
struct Model {
  explicit Model(program::Package package, int ordinal = 0);

  Device& device;
  std::vector<std::pair<std::string, std::shared_ptr<const Executable>>> entries;
  std::map<std::string, Memory> constants;
  std::map<std::string, Bytes> initial_state;
};

/// A model with a state of its own, for one thread at a time.
class Session {
 public:
  explicit Session(std::shared_ptr<const Model> model, const LaunchOptions& options = {});

  Session(Session&&) = delete;

  const Model& model() const { return *model_; }
  /// Another session of the same model, with a fresh state.
  std::unique_ptr<Session> fork() const { return std::make_unique<Session>(model_); }
  /// An empty name means the first.
  Instance& entry(std::string_view name = {});
  /// Gives the state the values that it had when the model was exported.
  void reset(Stream stream = nullptr);
  /// A copy in host memory, by name. It waits for the stream.
  std::map<std::string, Bytes> state(Stream stream = nullptr) const;
  /// Takes what `state` gave, in a session of the same file.
  void set_state(const std::map<std::string, Bytes>& state, Stream stream = nullptr);

 private:
  std::shared_ptr<const Model> model_;
  std::map<std::string, Memory> state_;
  std::vector<std::unique_ptr<Instance>> instances_;
};

}  // namespace flyback::runtime

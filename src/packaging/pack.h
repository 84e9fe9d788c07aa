// Runs a packer, and gives an entry point the weights that it makes.
#pragma once

#include "runtime/instance.h"

namespace flyback::packaging {

/// A package's weights. Tracing may give one tensor another name in each entry point, and one name
/// to different tensors, so only their memory tells which are the same.
class Store {
 public:
  explicit Store(program::Package& package) : weights_(package.weights) {}

  /// `contents` are the packer's parameters, and then the first values of the state. `names` are
  /// theirs. It renames the entry point's parameters as the package has them.
  void fill(program::Program& entry, const runtime::Executable& packer,
            const std::vector<std::string>& names, const std::vector<Bytes>& contents);

 private:
  std::string add(std::string name, const Bytes& content);

  std::map<std::string, Bytes>& weights_;
  std::map<std::pair<const void*, size_t>, std::string> names_;
};

}  // namespace flyback::packaging

#pragma once

#include <flyback/flyback.h>

#include <deque>

#include "runtime/model.h"

namespace flyback::api {

/// A model's entry points as C sees them, with all that they point at.
class Listing {
 public:
  explicit Listing(const runtime::Model& model);
  Listing(Listing&&) = delete;

  const std::vector<flyback_entry>& entries() const { return entries_; }

 private:
  flyback_argument describe(const std::string& name, const TensorSpec& spec, DLDevice device);

  std::deque<std::string> texts_;
  std::deque<std::vector<int64_t>> shapes_;
  std::deque<std::vector<flyback_argument>> arguments_;
  std::vector<flyback_entry> entries_;
};

}  // namespace flyback::api
